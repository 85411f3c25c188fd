#!/usr/bin/env bash
# Times the compiler on LibTorch alone, and on the quickstart in compiled mode and header-only, in turn.
# Prints the processor's seconds for each round. Needs a configured build/release; CXX names the compiler.
# Usage: scripts/compile_time.sh [ROUNDS [FLAG...]], by default 3 -O2.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/flags.sh
rounds=${1:-3}
if (($# > 1)); then shift; else set -- -O2; fi

mkdir -p build/compile_time

TIMEFORMAT='%U %S'
seconds() { { time "${CXX:-g++}" "${flags[@]}" "$@" -c -o build/compile_time/out.o 2>&3; } 3>&2 2>&1 | awk '{ print $1 + $2 }'; }
printf '%9s %9s %6s %9s %6s\n' LibTorch compiled ratio headers ratio
for ((round = 0; round < rounds; ++round)); do
  plain=$(seconds "$@" examples/bench/compile/plain.cpp)
  compiled=$(seconds "$@" -DETUDE_COMPILED examples/quickstart/quickstart.cpp)
  headers=$(seconds "$@" examples/quickstart/quickstart.cpp)
  awk "BEGIN { printf \"%9.1f %9.1f %6.2f %9.1f %6.2f\n\", $plain, $compiled, $compiled / $plain, $headers, $headers / $plain }"
done
