#!/usr/bin/env bash
# Cross-compiles the CPU module for 64-bit ARM, and tests it against the portable back end under
# qemu-user, with ARM's own Python and torch. Arguments replace pytest's.
#
# Needs Debian or Ubuntu, with cmake, ninja-build, g++-aarch64-linux-gnu and qemu-user, and apt
# sources that serve arm64. It installs nothing outside ARM_BUILD (by default build/arm).
# QEMU_CPU chooses the processor: by default one with every extension, and cortex-a72 has no bf16.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(realpath -m "${ARM_BUILD:-build/arm}")
root=$work/root

if [ ! -d "$root" ]; then
  mkdir -p "$work"/apt/{lists,archives}/partial
  touch "$work/apt/status"
  apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State="$work/apt"
    -oDir::State::status="$work/apt/status" -oDir::Cache="$work/apt")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root.partial"; done
  mv "$root.partial" "$root"
fi
version=$(readlink "$root/usr/bin/python3" | sed s/python//)

if [ ! -d "$work/site" ]; then
  "${PYTHON:-python3}" -m pip install --quiet --no-compile --target "$work/site.partial" \
    --python-version "$version" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps \
    "${TORCH:-torch==2.9.1}" filelock fsspec jinja2 markupsafe mpmath==1.3.0 networkx sympy \
    typing-extensions numpy scipy pybind11 pytest iniconfig packaging pluggy pygments safetensors
  mv "$work/site.partial" "$work/site"
fi

cat > "$work/python" <<PYTHON
#!/bin/sh
export PYTHONPATH="$work/site:$work/project"
exec qemu-aarch64 -L "$root" -0 "$work/python" -E PYTHONHOME="$root/usr" "$root/usr/bin/python3" "\$@"
PYTHON
chmod +x "$work/python"

cmake -GNinja -S . -B "$work/objects" --log-level=WARNING \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DCMAKE_CROSSCOMPILING_EMULATOR=env -DPython_EXECUTABLE="$work/python" \
  -DPython_INCLUDE_DIR="$root/usr/include/python$version" \
  -Dpybind11_DIR="$work/site/pybind11/share/cmake/pybind11"
cmake --build "$work/objects"

rm -rf "$work/project"
mkdir "$work/project"
cp -RL sparseconv tests pyproject.toml "$work/project"
cd "$work/project"
rm -f sparseconv/backends/*.so
cp "$work"/objects/src/cpu/_cpu*.so sparseconv/backends/_cpu.so

"$work/python" -m sparseconv info | tee info.txt
grep -q '^cpu back end  *neon ' info.txt
[ $# -gt 0 ] || set -- tests/backends/test_cpu.py tests/backends/test_cpu_norm.py \
  tests/blas/test_cpu.py -k 'not plain'
OMP_NUM_THREADS=1 "$work/python" -m pytest "$@"
