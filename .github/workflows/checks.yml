# Each job calls a script that also runs on a developer's machine.
name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  CMAKE_GENERATOR: Ninja

jobs:
  main:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes ninja-build pkg-config libgoogle-glog-dev libgflags-dev
      - run: git clone --depth 1 https://github.com/cmusphinx/an4 build/an4
      - run: echo "ETUDE_AN4_DIR=$PWD/build/an4" >>"$GITHUB_ENV"
      - run: bash .ci/run
      - run: scripts/headers.sh
      - run: scripts/consumers.sh && scripts/consumers.sh --compiled

  versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        check: [old, 2.4.1/g++, 2.4.1/clang++, 2.9.1/g++, 2.9.1/clang++, 2.14.1/clang++]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes ninja-build
      - run: scripts/versions.sh ${{ matrix.check }}

  cuda:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install --yes cmake ninja-build git curl bzip2
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/versions.sh cuda
