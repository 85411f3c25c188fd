#!/usr/bin/env bash
# Builds and runs the projects in tests/consumers outside the checkout, one for each way of getting etude, and runs an
# installed etude-asr. Needs a built build/release, pkg-config, glog and gflags. FetchContent takes the last commit.
# Usage: scripts/consumers.sh [--compiled] [find_package|bare_names|fetch_content|host|pkg_config|mixed|program...]
set -euo pipefail
cd "$(dirname "$0")/.."
package=etude target=etude::etude
if [[ ${1:-} == --compiled ]]; then
  package=etude-compiled target=etude::compiled
  shift
fi
checkout=$PWD build=$PWD/build/release
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cached() { sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"; }
torch=$(realpath "$(cached Torch_DIR)/../../..") json=$(realpath "$(cached nlohmann_json_DIR)/../../..")

cp -r tests/consumers tests/exported/fixtures/ctc.pt2 "$work"
cpack --config "$build/CPackConfig.cmake" -D CPACK_COMPONENTS_ALL=library -B "$work/package" >/dev/null
mkdir "$work/unpacked"
tar -xzf "$work"/package/etude-*.tar.gz -C "$work/unpacked" --strip-components=1
cmake --install "$build" --prefix "$work/installed" >/dev/null
mv "$work/installed" "$work/moved"

# A project that finds conda-forge's LibTorch by itself also has to link the C++ runtime that lies beside it.
runtime="-DCMAKE_EXE_LINKER_FLAGS=-L$torch/lib -Wl,-rpath,$torch/lib"

with_cmake() {
  cmake -S . -B . --no-warn-unused-cli --log-level=WARNING "-DCMAKE_PREFIX_PATH=$work/unpacked;$torch;$json" "-DTARGET_OF_ETUDE=$target" "$@"
  cmake --build . --parallel "$(nproc)"
}

(($# > 0)) || set -- find_package bare_names fetch_content host pkg_config mixed program
for route in "$@"; do
  mkdir -p "$work/consumers/$route"
  cd "$work/consumers/$route"
  case $route in
    find_package | mixed) with_cmake ;;
    bare_names) with_cmake "$runtime" "-DTORCH=$torch" "-DJSON=$json/include" ;;
    fetch_content) with_cmake "-DETUDE_URL=file://$checkout" "-DETUDE_COMMIT=$(git -C "$checkout" rev-parse HEAD)" ;;
    host) with_cmake "$runtime" "-DETUDE_DIR=$checkout" ;;
    pkg_config) PKG_CONFIG_PATH=$work/moved/share/pkgconfig make -j "$(nproc)" "PACKAGE=$package" "TORCH=$torch" "JSON=$json/include" ;;
    program) ln -s "$work/moved/bin/etude-asr" consumer ;;
  esac
  if [[ $route == program ]]; then
    ./consumer prepare an4 "${ETUDE_AN4_DIR:?name a copy of AN4}" data
    ./consumer train --config "$work/moved/share/etude/an4.yaml" ++train_data_set_list=data/train.jsonl \
      ++valid_data_set_list=data/dev.jsonl ++train_conf.max_epoch=1
  else
    ./consumer "$work/ctc.pt2"
  fi
  echo "$route: passed"
done
