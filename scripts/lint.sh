#!/usr/bin/env bash
# Checks the format and the lint of all code. Needs clang-format and clang-tidy 22, ruff, mypy, the headers of glog and
# gflags, and a configured build.
# Usage: [ETUDE_LINT_JOBS=N] scripts/lint.sh [BUILD_DIR]
set -euo pipefail
cd "$(dirname "$0")/.."
build=${1:-build/release}

git ls-files -z '*.hpp' '*.inc' '*.cpp' | xargs -0 clang-format --dry-run -Werror
scripts/layers.sh
scripts/include_cycles.py
ruff check .
ruff format --check .
mypy

# Parsing LibTorch takes most of clang-tidy's time, so the sources are checked in a few large files. Only the first is
# header-only, so the library's definitions are checked once.
rm -rf "$build/lint"
mkdir -p "$build/lint"
echo '#include <etude/testing.hpp>' >"$build/lint/0-library.cpp"
count=0
while read -r source; do
  case $source in
    examples/* | tests/compile_fail/* | tests/consumers/* | tests/fuzz/*) unit=0-library ;;
    tests/emulator/*) unit=2-emulator ;;
    *) unit=1-tests ;;
  esac
  entry=none # a file can have only one of each entry point
  case $source in
    examples/quickstart/*) ;; # whose main returns nothing, and so keeps its name
    tests/fuzz/*) entry=LLVMFuzzerTestOneInput ;;
    examples/* | tests/consumers/*) ! grep -q '^int main' "$source" || entry=main ;;
  esac
  [[ -f $build/lint/$unit.cpp ]] || echo '#define ETUDE_COMPILED' >"$build/lint/$unit.cpp"
  {
    [[ $entry == none ]] || echo "#define $entry entry_$((++count))"
    echo "#include \"$PWD/$source\"  // NOLINT(bugprone-suspicious-include)"
    echo "#undef $entry"
  } >>"$build/lint/$unit.cpp"
done < <(git ls-files '*.cpp' ':!tests/consumers/host' && git ls-files 'tests/consumers/host/*.cpp') # whose macros reach all that follows

source scripts/flags.sh
# conda-forge's clang-tidy does not look among the machine's headers.
protozero=$(sed -n 's/^protozero_INCLUDE_DIR:PATH=//p' "$build/CMakeCache.txt")
find "$build/lint" -name '*.cpp' -print0 | sort -z | xargs -0 -P "${ETUDE_LINT_JOBS:-$(nproc)}" -I{} clang-tidy --quiet --config-file=.clang-tidy {} -- \
  "${flags[@]}" -Wall -Wextra -idirafter "$protozero" \
  -idirafter "$(dirname "$(realpath "$(command -v clang-tidy)")")/../include" -DGLOG_USE_GLOG_EXPORT \
  -DETUDE_WITH_ARCHIVE -DETUDE_WITH_FFMPEG -DETUDE_WITH_HDF5 -DETUDE_WITH_PARQUET -DETUDE_WITH_PROTOZERO \
  '-DETUDE_SOURCE_DIR=""' '-DETUDE_PROGRAM_DIR=""' '-DETUDE_PEERS_SCRIPT=""' '-DETUDE_RCLONE=""' '-DETUDE_CMAKE=""' \
  '-DETUDE_FFMPEG=""'
