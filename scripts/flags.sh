# shellcheck shell=bash
# For other scripts to source: sets `flags` to what compiles this project's code as the configured build does.
mapfile -t flags < <(grep -oE -- '-isystem [^ ]+' "${build:-build/release}/compile_commands.json" | sort -u | tr ' ' '\n')
flags+=(-std=c++20 "-I$PWD/include" "-I$PWD/examples" "-I$PWD/tests")
