#!/usr/bin/env bash
# Installs the last commit into fresh environments outside the checkout, and runs the demo in each.
#
#     scripts/check_install.sh [wheel] [sdist] [git] [no-compiler] [broken-nvcc] [FILE.whl]
#
# By default, all but the last: a built wheel, which is installed and run with no compiler in reach.
# PYTHON and TORCH choose the versions, as for make.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
start=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$checkout" source
[ $# -gt 0 ] || set -- wheel sdist git no-compiler broken-nvcc

for way in "$@"; do
  echo "== $way"
  rm -rf env dist demo
  "${PYTHON:-python3}" -m venv env
  pip=(env/bin/pip install --quiet --no-compile)
  "${pip[@]}" "${TORCH:-torch==2.13.0}"
  expected='^cpu back end .*threads\?$' path=$PATH
  case $way in
    wheel | sdist)
      "${pip[@]}" build
      env/bin/python -m build "--$way" --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }
      "${pip[@]}" dist/*
      ;;
    git) "${pip[@]}" "git+file://$checkout" ;;
    no-compiler)
      CXX=/no/such/compiler "${pip[@]}" --no-cache-dir "git+file://$checkout"
      expected='^cpu back end .*not available'
      ;;
    broken-nvcc)
      printf '#!/bin/sh\necho "Cuda compilation tools, release 11.4, V11.4.120"\n' > nvcc
      chmod +x nvcc
      env -u SPARSECONV_CUDA -u SPARSECONV_CUDA_ARCHS CUDACXX="$work/nvcc" \
        "${pip[@]}" --no-cache-dir "git+file://$checkout"
      env/bin/sparseconv info > info.txt
      grep -q '^cuda module .*build failed.*need nvcc 12.0 or later' info.txt
      ;;
    *.whl)
      path=$work/env/bin
      file=$(cd "$start" && realpath "$way")
      PATH=$path "${pip[@]}" --only-binary :all: "$file"
      ;;
    *) echo "no such way to install: $way" >&2; exit 2 ;;
  esac
  PATH=$path env/bin/sparseconv info | tee info.txt
  grep -q "$expected" info.txt
  PATH=$path env/bin/sparseconv demo --out demo
done
