#!/bin/bash
# Runs torchrun or mpirun so that SIGTERM and SIGUSR1 make the ranks save, and exits with 75 after that.
# Usage: preemptible.sh LAUNCHER [ARGUMENT...]
#
# mpirun kills its ranks a second after a SIGTERM, but passes SIGUSR1 on. torchrun passes on only the signals that it is
# told to, and exits with 1 after any. So the launcher gets SIGUSR1, in a session of its own that other signals miss.
set -u
if [[ ${1##*/} == torchrun ]]; then
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600} # the ranks' time to save
  set -- "$1" --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 "${@:2}"
fi

signalled=
launcher=
trap 'signalled=1; [[ -z $launcher ]] || kill -USR1 "$launcher" 2>/dev/null' TERM USR1 INT
setsid "$@" &
launcher=$!
[[ -z $signalled ]] || kill -USR1 "$launcher"
while
  wait "$launcher"
  status=$?
  kill -0 "$launcher" 2>/dev/null # a signal ends the wait, and not the launcher
do :; done
if [[ -n $signalled && $status -ne 0 ]]; then
  exit 75
fi
exit "$status"
