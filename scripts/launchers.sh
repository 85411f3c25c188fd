#!/usr/bin/env bash
# Checks that a job of two ranks under each mpirun saves on SIGTERM and SIGUSR1, and exits with 75 through
# examples/cluster/preemptible.sh. Needs a built etude-asr and ETUDE_AN4_DIR. The tests do the same for torchrun.
# Usage: scripts/launchers.sh [MPIRUN...]
set -euo pipefail
cd "$(dirname "$0")/.."
(($# > 0)) || set -- mpirun
asr=$PWD/build/release/bin/etude-asr
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1 GLOO_SOCKET_IFNAME=lo
"$asr" prepare an4 "${ETUDE_AN4_DIR:?name a copy of AN4}" "$work" >/dev/null

for mpirun in "$@"; do
  for signal in TERM USR1; do
    out=$work/${mpirun##*/}-$signal
    examples/cluster/preemptible.sh "$mpirun" -np 2 "$asr" train --config examples/asr/conf/an4.yaml ++device=cpu ++ncpu=1 \
      "++train_data_set_list=$work/dev.jsonl" "++valid_data_set_list=$work/dev.jsonl" "++output_dir=$out" >"$out.log" 2>&1 &
    job=$!
    while kill -0 $job 2>/dev/null && [[ ! -f $out/model.pt ]]; do sleep 0.1; done
    kill "-$signal" $job || true
    status=0
    wait $job || status=$?
    if [[ $status -ne 75 ]] || ! grep -q '"status": "preempted"' "$out/summary.json"; then
      cat "$out.log" >&2
      echo "$mpirun: after SIG$signal the job ended with $status, or did not save" >&2
      exit 1
    fi
    echo "$mpirun: after SIG$signal the job saved, and ended with 75"
  done
done
