#!/usr/bin/env bash
# Runs the checks that need a sanitizer, on the dependencies of a configured build/release.
#   scripts/sanitize.sh threads              the writer's and the loader's tests under ThreadSanitizer
#   scripts/sanitize.sh service [JOBS]       examples/service under ThreadSanitizer, with 100 jobs by default
#   scripts/sanitize.sh kernels              the GPU's kernels, emulated, under AddressSanitizer
#   scripts/sanitize.sh fuzz NAME [SECONDS]  tests/fuzz/NAME_fuzz.cpp under AddressSanitizer, in 2 GB; needs clang++
set -euo pipefail
cd "$(dirname "$0")/.."
out=build/sanitize
mkdir -p $out
source scripts/flags.sh
lib=$(dirname "$(sed -n 's/^c10_LIBRARY:FILEPATH=//p' build/release/CMakeCache.txt)")
flags+=(-g1)
libraries=("-L$lib" "-Wl,-rpath,$lib" -ltorch_cpu -lc10)

case ${1:-} in
  threads)
    printf '#include "%s"\n' main.cpp checkpoint/faults_test.cpp checkpoint/keeping_test.cpp data/batching_test.cpp >$out/threads.cpp
    "${CXX:-g++}" "${flags[@]}" -fsanitize=thread $out/threads.cpp -o $out/threads "${libraries[@]}" -lCatch2
    TSAN_OPTIONS=halt_on_error=1 setarch -R $out/threads
    ;;
  service)
    "${CXX:-g++}" "${flags[@]}" -fsanitize=thread -w examples/service/service.cpp -o $out/service "${libraries[@]}" -lsndfile -lutf8proc
    # LibTorch is not instrumented, so the sanitizer misses the atomics by which oneDNN guards its own cache.
    echo 'race:^dnnl' >$out/service.supp
    OMP_NUM_THREADS=1 TSAN_OPTIONS="suppressions=$out/service.supp history_size=7" \
      setarch -R $out/service tests/exported/fixtures/wav2vec2.pt2 "${2:-100}"
    ;;
  kernels)
    cmake --build build/release --target etude-sanitized-tests
    # The emulator's threads have stacks of their own, and LibTorch frees little at the end.
    export ASAN_OPTIONS=detect_stack_use_after_return=0:detect_leaks=0 ETUDE_TEST_DEVICE=simulated
    build/release/bin/etude-sanitized-tests '[emulated]'
    build/release/bin/etude-sanitized-tests 'a kernel writes past its row' >$out/past-row.log 2>&1 || true
    grep -A2 'AddressSanitizer: heap-buffer-overflow' $out/past-row.log || {
      echo "AddressSanitizer has missed the kernel that writes past its row on purpose: see $out/past-row.log" >&2
      exit 1
    }
    ;;
  fuzz)
    "${CLANGXX:-clang++}" "${flags[@]}" -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize=vptr,function \
      -fno-sanitize-recover=all "-DETUDE_SOURCE_DIR=\"$PWD\"" "tests/fuzz/$2_fuzz.cpp" -o "$out/$2" "${libraries[@]}" -lyaml-cpp \
      -Wl,--as-needed -larchive -lsndfile
    mkdir -p "$out/$2-corpus"
    find tests -path "*/fixtures/*.$2" -exec cp {} "$out/$2-corpus" \;
    [[ ! -f tests/fuzz/$2_seeds.py ]] || python3 "tests/fuzz/$2_seeds.py" "$out/$2-corpus"
    "$out/$2" "-max_total_time=${3:-600}" -rss_limit_mb=2048 -malloc_limit_mb=256 -timeout=10 "-artifact_prefix=$out/" "$out/$2-corpus"
    ;;
  *)
    sed -n '2,6s/^# //p' "$0" >&2
    exit 2
    ;;
esac
