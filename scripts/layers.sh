#!/usr/bin/env bash
# Checks that includes point one way: a folder includes only those of a lower level, and no policy includes another. Also
# that the examples keep to the public names.
set -euo pipefail
cd "$(dirname "$0")/../include/etude"

declare -A level=([core]=0 [formats]=1 [kernels]=1 [amp]=2 [checkpoint]=2 [data]=2 [loop]=2 [loss]=2 [optim]=2 [parallel]=2
  [report]=2 [segment]=2 [config]=3 [exported]=3 [serving]=5 [speech]=4 [trainer.hpp]=3 [check_kernels.hpp]=4 [etude.hpp]=4
  [testing]=4 [testing.hpp]=5)
folder_of() {
  folder=${1%%/*}
  [[ $folder != policy ]] || folder=core
}
status=0
while IFS=' ' read -r file included; do
  folder_of "$file" && from=$folder
  folder_of "$included" && to=$folder
  if [[ $from != "$to" && ${level[$from]} -le ${level[$to]} ]] || [[ $from == trainer.hpp && $to != loop && $to != core ]] ||
    [[ $file == *_policy.hpp && $included == *_policy.hpp && $included != parallel/rank_policy.hpp ]]; then
    echo "include/etude/$file may not include etude/$included: move what they share to core/ or policy/" >&2
    status=1
  fi
done < <(grep -rE '^#include "etude/' -- * | sed -E 's|:#include "etude/([^"]+)".*| \1|')
if grep -rnE 'detail(::|/)|etude/loop/' ../../examples >&2; then
  echo "an example may not use etude::detail: make that name public, or do without it" >&2
  status=1
fi
if grep -rn 'remove_all(' . ../../examples ../../tests >&2; then
  echo "std::filesystem::remove_all crashes beside PyPI's LibTorch: call etude::detail::remove_path" >&2
  status=1
fi
exit $status
