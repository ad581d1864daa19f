#!/usr/bin/env bash
# Runs the CPU kernels' tests under AddressSanitizer and UBSan, on a copy of the package.
# Needs GCC, and `make install`. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=${VENV:-$PWD/.venv}/bin:$PATH
work=$PWD/build/sanitized

pip install --quiet cmake ninja pybind11
mkdir -p "$work"
rm -rf "$work/sparseconv" "$work/tests"
cp -RL sparseconv tests pyproject.toml "$work"
rm -f "$work"/sparseconv/backends/*.so
cmake -GNinja -S . -B "$work/objects" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" \
  -DPython_EXECUTABLE="$(command -v python)" \
  -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$work/sparseconv/backends" \
  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all"
cmake --build "$work/objects"

cd "$work"
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
  python -m pytest --capture=sys -k "not cuda and not portable" "$@" \
  tests/backends tests/blas/test_cpu.py tests/nn/test_geometry.py tests/nn/test_unit.py \
  tests/test_grid.py tests/program/test_{training,random_networks,octree}.py
