#!/usr/bin/env bash
# Fuzzes libsparseconv's loader, and the programs that it takes, under AddressSanitizer and UBSan.
#
#     scripts/fuzz_loader.sh [SEED [FILES [SECONDS]]]
#
# A seed always gives the same files. After a finding, the file is build/fuzz/last.safetensors.
# For a long run, CXXFLAGS=-O1 repays its slower build.
set -euo pipefail
cd "$(dirname "$0")/.."
work=${FUZZ_BUILD:-build/fuzz} seeds=$PWD/tests/deploy/data

checks="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
cmake -GNinja -S tests/deploy/fuzz -B "$work" -DCMAKE_BUILD_TYPE=Sanitized --log-level=WARNING \
  -DCMAKE_CXX_FLAGS="-g1 $checks ${CXXFLAGS:-}"
cmake --build "$work"
cd "$work"
./fuzz "${1:-0}" "${2:-300}" "${3:-600}" "$seeds"/*.safetensors
