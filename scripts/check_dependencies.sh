#!/usr/bin/env bash
# Checks that a plain install needs no compiler for its dependencies, on each platform and Python.
# It needs uv: pip would read the requirements' markers as for this machine.
set -euo pipefail
cd "$(dirname "$0")/.."
export MACOSX_DEPLOYMENT_TARGET=14.0

status=0
for platform in {x86_64,aarch64}-manylinux_2_28 x86_64-pc-windows-msvc aarch64-apple-darwin; do
  for python in 3.10 3.11 3.12 3.13; do
    resolve=(uv pip compile --quiet --no-header --no-annotate pyproject.toml
      --python-platform "$platform" --python-version "$python")
    # pip prefers a newer source archive to an older wheel, so both ways must agree.
    if wheels=$("${resolve[@]}" --only-binary :all:) && diff <(echo "$wheels") <("${resolve[@]}"); then
      echo "$platform, Python $python: $(wc -l <<< "$wheels") wheels"
    else
      echo "$platform, Python $python: FAILED"
      status=1
    fi
  done
done
exit $status
