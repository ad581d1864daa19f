#!/usr/bin/env bash
# Runs the CPU tests of the last commit on the oldest and the newest versions that we support:
# torch 2.4.0 and NumPy 1.26 on Python 3.10, and the latest of both on Python 3.13.
#
#     scripts/check_versions.sh [oldest | newest | both] [arguments of pytest]
#
# OLDEST_PYTHON and NEWEST_PYTHON name the interpreters, and OLDEST_TORCH and NEWEST_TORCH what pip
# installs. The environments take about 6 GB each. They stay under WORK, for the next run.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=${WORK:-$checkout/build/versions}
ends=${1:-both}
shift || true
[ $# -gt 0 ] || set -- --numprocesses auto --maxprocesses 8 --dist worksteal
[ "$ends" != both ] || ends='oldest newest'
export SPARSECONV_CUDA=0 SPARSECONV_ROCM=0 OMP_NUM_THREADS=1
unset PYTHONPATH

status=0
for end in $ends; do
  case $end in
    oldest) python=${OLDEST_PYTHON:-python3.10} wanted=("${OLDEST_TORCH:-torch==2.4.0}" numpy==1.26.4) ;;
    newest) python=${NEWEST_PYTHON:-python3.13} wanted=("${NEWEST_TORCH:-torch}" numpy) ;;
    *) echo "expected oldest, newest or both, got $end" >&2; exit 2 ;;
  esac
  mkdir -p "$work/$end"
  home=$(cd "$work/$end" && pwd)
  [ -x "$home/env/bin/python" ] || "$python" -m venv "$home/env"
  [ -d "$home/source" ] || git init --quiet "$home/source"
  git -C "$home/source" fetch --quiet "$checkout" HEAD
  git -C "$home/source" checkout --quiet --force FETCH_HEAD

  pip=("$home/env/bin/python" -m pip install --quiet)
  "${pip[@]}" --upgrade "${wanted[@]}"
  SPARSECONV_BUILD_DIR=$home/build "${pip[@]}" "${wanted[@]}" --editable "$home/source[test]"
  (cd "$home/source" && ../env/bin/python -m sparseconv info && ../env/bin/python -m pytest "$@") ||
    status=1
done
exit $status
