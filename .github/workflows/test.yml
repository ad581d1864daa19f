name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  # The linters, every test, the library and the manual. The CUDA code is compiled for Hopper.
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the CPU's torch, where make looks for it
        run: |
          python -m venv .venv
          .venv/bin/pip install "$(sed -n 's/^TORCH ?= //p' Makefile)" --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
        env:
          SPARSECONV_CUDA: wheels

  platforms:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-22.04, python: "3.10", torch: torch==2.4.1 }
          - { os: ubuntu-24.04, python: "3.13", torch: torch }
          - { os: ubuntu-24.04-arm, python: "3.12", torch: torch }
          - { os: macos-15, python: "3.12", torch: torch }
          - { os: windows-2022, python: "3.12", torch: torch }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      SPARSECONV_CUDA: "0"
      OMP_NUM_THREADS: "1"
    steps:
      - name: Keep the links to models and datasets, and the line ends
        run: git config --global core.symlinks true && git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install '${{ matrix.torch }}' --index-url https://download.pytorch.org/whl/cpu
      - run: pip install --verbose --editable '.[test]'
      - run: sparseconv info
      - run: pytest --numprocesses auto --dist worksteal

  windows-cuda:
    runs-on: windows-2022
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip wheel --verbose --no-deps .
        env:
          SPARSECONV_CUDA: wheels
          SPARSECONV_CUDA_ARCHS: "89"
