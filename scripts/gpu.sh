#!/usr/bin/env bash
# Tests and measures etude on a GPU; docs/gpu.md has the details.
#   scripts/gpu.sh build [PROGRAM...]      on any machine: compiles the programs, and packs all that `run` needs
#   scripts/gpu.sh run [STEP...] [OPTION...]  on the GPU's machine: takes the steps, and compiles nothing
#   scripts/gpu.sh [CMAKE_OPTION...]       on a machine that has both a compiler and a GPU: builds and runs in place
# ETUDE_PYTHON names the Python to use, and ETUDE_AN4_DIR a copy of AN4. `build` and `run` take --help.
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
cmake --build $build --parallel "$(nproc)" --target all etude-gpu-tests

status=0
"${python[@]}" scripts/gpu/run.py --device "$device" --programs $build/bin --out $build/results || status=$?
ETUDE_TEST_DEVICE=cpu ctest --test-dir $build --parallel 4 --timeout 600 --output-on-failure || status=$?
ETUDE_TEST_DEVICE=$device $build/bin/etude-tests '[ranks]' || status=$? # NCCL ranks, which share the GPU
exit $status
