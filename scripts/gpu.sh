#!/usr/bin/env bash
# Tests and measures etude on a GPU; docs/gpu.md has the targets.
#   scripts/gpu.sh build [PROGRAM...]      on any machine: compiles the programs, and packs all that `run` needs
#   scripts/gpu.sh run [STEP...] [OPTION...]  on the GPU's machine: takes the steps, and compiles nothing
#   scripts/gpu.sh [CMAKE_OPTION...]       on a machine that has both a compiler and a GPU: builds and runs in place
# ETUDE_PYTHON names the Python to use, and ETUDE_AN4_DIR a copy of AN4. `build` and `run` take --help.
#
# `build` needs the CUDA 13 Toolkit and python3, but no GPU; a copy of AN4 that has WAV files needs flac. It installs
# PyPI's torch==2.11.0 under build/ (--torch chooses another version, and --python a Python that has it), and writes
# build/gpu-archive/etude-gpu.tar.xz: three stripped programs, the libraries that torch does not bring, FunASR,
# torchaudio, etude-export and AN4. The build fails if the archive and the sources come to over 64 MiB.
# After a change, `build etude-bench` rebuilds that program alone, and packs again.
#
# The GPU's machine needs a Python with the same torch and numpy, a glibc no older than the builder's, and a C compiler
# for torch.compile. The steps' time limits keep each of these commands under ten minutes, and all of them under thirty:
#   tar xf etude-gpu.tar.xz && cd etude-gpu   # or stay in a checkout that has the archive
#   scripts/gpu.sh run update kernels --out results
#   scripts/gpu.sh run table --out results
#   scripts/gpu.sh run tests demo ranks profile --out results
#   scripts/gpu.sh run paraformer losses --out results
#
#   update      one update of a small Conformer, compared with the CPU's
#   kernels     each kernel's own check; then its results and its time at 50 x 500, against its definition
#   table       the speed targets, with etude, etude without its kernels, and the peers timed in turn
#   tests       the tests tagged [gpu], [device], [graphs] or [simulated], but for those that count launches
#   demo        the demo's recipe with etude-asr's defaults, in bf16, fp32 and fp16; each must reach a CER of 5.9%
#   ranks       two NCCL ranks on one GPU: each parallel policy against one process, a resume, and a killed rank
#   profile     a table of kernels by time, for 50x500
#   paraformer  exports a Paraformer of full size, and times it against FunASR's trainer
#   losses      the CTC losses and the pruned transducer loss, timed beside PyTorch's and torchaudio's
#
# The limits, in scripts/gpu/steps.py, are estimates, and --limit SECONDS replaces them. Each part of a step, such as a
# test, a kernel or a row of the table, is a process with a share of the step's time, so a crash or a hang does not stop
# the next. `run table --part compile` takes only the parts with that in their names, each with all of the step's time.
# NVRTC compiles the kernels at their first use, and the results stay in build/gpu-cache.
#
# results.json and log.txt are written as results come, and a later command adds to them. The JSON has each step's
# hardware, commit, figures and status: passed, skipped, missed its target, not run, failed or timed out. Any status but
# the first two gives the exit status 1. A part that lacks its peer, AN4 or libsndfile is skipped.
#
# Rehearse after changing a program or these scripts: `run --device cpu` uses a tiny model, stops the demo early, and
# judges no target. `--programs build/release/bin` rehearses with an ordinary build in place of the archive, after
# `cmake --build build/release --target etude-bench etude-gpu-tests`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=("${ETUDE_PYTHON:-python3}" -B)

case ${1:-} in
  build | run) exec "${python[@]}" "$root/scripts/gpu/$1.py" "${@:2}" ;;
esac

cd "$root"
build=build/gpu
device=${ETUDE_TEST_DEVICE:-cuda}
cmake -S . -B $build -DCMAKE_BUILD_TYPE=Release "$@"
cmake --build $build --parallel "$(nproc)" --target all etude-bench etude-gpu-tests

status=0
"${python[@]}" scripts/gpu/run.py --device "$device" --programs $build/bin --out $build/results || status=$?
ETUDE_TEST_DEVICE=cpu ctest --test-dir $build --parallel 4 --timeout 600 --output-on-failure || status=$?
ETUDE_TEST_DEVICE=$device $build/bin/etude-tests '[ranks]' || status=$? # NCCL ranks, which share the GPU
exit $status
