#!/usr/bin/env bash
# Builds the last commit into a manylinux wheel with CUDA, as the release workflow does, but with no
# container: conda-forge's compiler and glibc 2.28 stand in for the manylinux image's.
#
#     scripts/build_wheel.sh [OUT]    (by default, dist)
#
# Needs micromamba. PYTHON chooses the interpreter, and SPARSECONV_CUDA_ARCHS the targets. The tools
# and objects stay in WHEEL_BUILD (by default build/wheel), so a second run compiles what has changed.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
out=$(realpath -m "${1:-dist}")
work=$(realpath -m "${WHEEL_BUILD:-$checkout/build/wheel}")
machine=$(uname -m)
platform=linux-${machine/x86_64/64}

[ -d "$work/compiler" ] || micromamba create --yes --quiet --prefix "$work/compiler" \
  --channel conda-forge "gxx_$platform=13" "sysroot_$platform=2.28"
[ -d "$work/env" ] || "${PYTHON:-python3}" -m venv "$work/env"
[ -d "$work/source" ] || git init --quiet "$work/source"
cd "$work/source"
git fetch --quiet "$checkout" HEAD
git checkout --quiet --force FETCH_HEAD
git clean --quiet -dfx

export PATH=$work/env/bin:$PATH SPARSECONV_BUILD_DIR=$work/objects
export SPARSECONV_CUDA=wheels SPARSECONV_ROCM=0
export CXX=$work/compiler/bin/$machine-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX
# The image's compiler links in what its C++ library has beyond the platform's. Here that is all of it.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL"

# pip's own build environment has a new path each time, for which everything would compile again.
pip install --quiet build auditwheel patchelf wheel
for stage in system wheel; do
  python - $stage <<'PYTHON'
import subprocess, sys, build

project = build.ProjectBuilder(".")
stage = sys.argv[1]
needs = project.build_system_requires if stage == "system" else project.get_requires_for_build(stage)
subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *needs], check=True)
PYTHON
done
python -m build --wheel --no-isolation --skip-dependency-check

# This compiler gives all that it links a search path to its own folder.
wheel unpack --dest unpacked dist/*.whl
patchelf --remove-rpath unpacked/*/sparseconv/backends/*.so
wheel pack --dest-dir dist unpacked/*
auditwheel repair --strip --plat "manylinux_2_28_$machine" --only-plat --wheel-dir "$out" dist/*.whl
