#!/usr/bin/env bash
# Checks etude against other LibTorch versions and compilers, each in a folder of build/versions. Needs micromamba, with
# which it installs them, and g++.
#   VERSION/g++, VERSION/clang++  builds everything without a warning, and runs the tests
#   cuda                          compiles and links against a CUDA LibTorch; needs the CUDA 13 Toolkit, but no GPU
#   old                           a LibTorch that is too old gives one error, from CMake and from the compiler
# Usage: scripts/versions.sh [CHECK...], by default all that the manual lists.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/versions
(($# > 0)) || set -- old cuda {2.4.1,2.9.1}/{g++,clang++} 2.14.1/clang++ # 2.14.1/g++ is the ordinary build

install() { [[ -d $1 ]] || micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"; }

# Without optimisation, which halves the time, and with LibTorch's assertions on.
build_in() {
  cmake -S . -B "$@" --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DETUDE_WERROR=ON
  cmake --build "$1" --parallel "$(nproc)"
}

check_version() {
  local version=${1%/*} compiler=${1#*/}
  local build=$work/$version-$compiler
  if [[ $compiler == clang++ ]]; then
    install "$work/clang" clangxx=22
    compiler=$work/clang/bin/clang++
  fi
  install "$work/$version" "libtorch=$version=cpu_mkl*" nlohmann_json yaml-cpp cli11 libsndfile libutf8proc catch2=3
  build_in "$build" "-DCMAKE_CXX_COMPILER=$compiler" "-DCMAKE_PREFIX_PATH=$work/$version"
  grep -q "^Torch_DIR:PATH=$work/$version/" "$build/CMakeCache.txt"
  ctest --test-dir "$build" --parallel "$(nproc)" --timeout 600 --output-on-failure --no-tests=error
}

check_cuda() {
  CONDA_OVERRIDE_CUDA=13.0 install "$work/cuda" 'libtorch=2.10.0=cuda130_mkl*' nlohmann_json yaml-cpp cli11 catch2=3
  TORCH_CUDA_ARCH_LIST=9.0 build_in "$work/cuda-g++" "-DCMAKE_PREFIX_PATH=$work/cuda" -DETUDE_WITH_AUDIO=OFF
  # Without the Toolkit's or NCCL's headers, it would have compiled too, but without that code.
  local symbols
  symbols=$(nm --demangle --undefined-only "$work/cuda-g++/bin/etude-tests")
  grep -q ProcessGroupNCCL <<<"$symbols"
  grep -q CUDAGraph <<<"$symbols"
}

check_old() {
  local torch=$work/old log=$work/old.log
  install "$torch" 'libtorch=2.3.1=cpu_mkl*' nlohmann_json
  expect_one() {
    if "${@:2}" >"$log" 2>&1 || [[ $(grep -c "$1" "$log") != 1 ]] || ! grep -q 'needs LibTorch 2.4' "$log"; then
      cat "$log"
      return 1
    fi
  }
  LC_ALL=C expect_one 'error:' g++ -std=c++20 -fsyntax-only -Iinclude "-I$torch/include" \
    "-I$torch/include/torch/csrc/api/include" examples/quickstart/quickstart.cpp
  expect_one 'CMake Error' cmake --fresh -S tests/consumers/fetch_content -B "$work/old-g++" \
    "-DCMAKE_PREFIX_PATH=$torch" "-DFETCHCONTENT_SOURCE_DIR_ETUDE=$PWD" "-DETUDE_URL=file://$PWD"
}

for check in "$@"; do
  case $check in
    cuda | old) "check_$check" ;;
    *.*/g++ | *.*/clang++) check_version "$check" ;;
    *)
      sed -n '4,7s/^# //p' "$0" >&2
      exit 2
      ;;
  esac
  echo "$check: passed"
done
