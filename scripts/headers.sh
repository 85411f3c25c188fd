#!/usr/bin/env bash
# Checks that each header compiles alone, without a warning. Needs a configured build/release; CXX names the compiler.
# Usage: scripts/headers.sh [--compiled] [HEADER...]
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/flags.sh
if [[ ${1:-} == --compiled ]]; then
  flags+=(-DETUDE_COMPILED)
  shift
fi
compile=("${CXX:-g++}" "${flags[@]}" -Wall -Wextra -Werror -x)
out=build/headers
mkdir -p $out

# A header that includes one of these lists whole gets it precompiled, which saves time and lends it nothing.
lists=("torch/types.h nlohmann/json.hpp torch/nn/module.h torch/csrc/jit/api/module.h" "torch/types.h")
for n in "${!lists[@]}"; do
  tr ' ' '\n' <<<"${lists[n]}" | sed 's/.*/#include <&>/' >"$out/$n.hpp"
  "${compile[@]}" c++-header "$out/$n.hpp" -o "$out/$n.hpp.gch"
done

check() {
  local line="#include \"$PWD/$1\"" included n part
  included=$("${compile[@]}" c++ -M - <<<"$line")
  for n in "${!lists[@]}"; do
    for part in ${lists[n]}; do [[ $included == */$part* ]] || continue 2; done
    "${compile[@]}" c++ -fsyntax-only -include "$out/$n.hpp" - <<<"$line"
    return
  done
  "${compile[@]}" c++ -fsyntax-only - <<<"$line"
}

shopt -s globstar
(($# > 0)) || set -- include/etude/**/*.hpp
: >$out/failed
for header in "$@"; do
  while (($(jobs -pr | wc -l) >= $(nproc))); do wait -n; done
  { check "$header" || echo "$header does not compile alone" >>$out/failed; } &
done
wait
if [[ -s $out/failed ]]; then
  cat $out/failed >&2
  exit 1
fi
echo "$# headers compile alone"
