#!/usr/bin/env bash
# Cross-compiles the CPU's native code on Debian, and tests it under emulation where there is any.
#
#     scripts/check_platform.sh arm | windows | macos [ARGUMENTS FOR PYTEST]
#
# arm      The Python module, tested against the portable back end under qemu-user, with ARM's own
#          Python and torch. QEMU_CPU chooses the processor: by default one with every extension.
#          Needs g++-aarch64-linux-gnu and qemu-user.
# windows  The module, the library and its runner, tested under Wine with Windows's Python and torch.
#          MinGW compiles the branches that are written for MSVC. Needs micromamba,
#          g++-mingw-w64-x86-64-posix, libz-mingw-w64-dev, nlohmann-json3-dev and wine.
# macos    The same three, compiled for Apple silicon by Zig's clang, with libc++ and macOS's C
#          headers. Nothing is linked or run. Needs micromamba and nlohmann-json3-dev.
#
# All need cmake and ninja-build. What they fetch and build stays in PLATFORM_BUILD (by default build).
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${1:?expected arm, windows or macos}
shift
work=$(realpath -m "${PLATFORM_BUILD:-build}/$platform")
KERNEL_TESTS=(tests/backends/test_cpu.py tests/backends/test_cpu_norm.py tests/blas/test_cpu.py)
DESCRIBE="import sparseconv; print(sparseconv.backends.describe()['cpu back end'])"
# A later safetensors needs more of Windows than Wine 8 has.
TESTED_WITH=("${TORCH:-torch==2.9.1}" filelock fsspec jinja2 markupsafe mpmath==1.3.0 networkx sympy
  typing-extensions 'numpy<2' 'scipy<1.14' safetensors==0.4.3 pytest colorama iniconfig packaging pluggy pygments)

# pip would choose dependencies for this system, so the arguments name them all.
fetch_packages() {
  [ ! -d "$work/site" ] || return 0
  "${PYTHON:-python3}" -m pip install --quiet --no-compile --no-deps --only-binary :all: \
    --target "$work/site.partial" pybind11 "$@"
  mv "$work/site.partial" "$work/site"
}

fetch_python() {
  [ -d "$work/python" ] ||
    micromamba create --yes --quiet --prefix "$work/python" --channel conda-forge --platform "$@"
}

configure() {
  cmake -GNinja -S . -B "$work/objects" --log-level=WARNING -DPYTHON_IS_DEBUG=OFF \
    -DPYTHON_MODULE_DEBUG_POSTFIX= -Dpybind11_DIR="$work/site/pybind11/share/cmake/pybind11" "$@"
}

# Goes to a copy of the package that has the module `$1` in it.
enter_copy() {
  rm -rf "$work/project"
  mkdir "$work/project"
  cp -RL sparseconv tests pyproject.toml "$work/project"
  cd "$work/project"
  rm -f sparseconv/backends/*.so
  cp "$work/objects/src/cpu/$1" sparseconv/backends
  export OMP_NUM_THREADS=1
}

check_arm() {
  local root=$work/root
  if [ ! -d "$root" ]; then
    mkdir -p "$work"/apt/{lists,archives}/partial
    touch "$work/apt/status"
    local apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64
      -oDir::State="$work/apt" -oDir::State::status="$work/apt/status" -oDir::Cache="$work/apt")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
    for package in "$work"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root.partial"; done
    mv "$root.partial" "$root"
  fi
  local python
  python=$(readlink "$root/usr/bin/python3")
  fetch_packages --python-version "${python#python}" --platform manylinux_2_28_aarch64 \
    --platform manylinux2014_aarch64 "${TESTED_WITH[@]}"
  configure -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
    -DPython_INCLUDE_DIR="$root/usr/include/$python" -DPYTHON_MODULE_EXTENSION=.so
  cmake --build "$work/objects"

  enter_copy _cpu.so
  local run=(qemu-aarch64 -L "$root" -E PYTHONPATH="$work/site" "$root/usr/bin/$python")
  "${run[@]}" -c "$DESCRIBE" | tee info.txt
  grep -q '^neon .*thread$' info.txt
  # qemu-user cannot start a second ARM process.
  [ $# -gt 0 ] || set -- "${KERNEL_TESTS[@]}" -k 'not thread_that_a_kernel_started'
  "${run[@]}" -m pytest "$@"
}

check_windows() {
  fetch_python win-64 python=3.11  # later ones ask Wine 8 for something that it lacks
  fetch_packages --python-version 3.11 --platform win_amd64 "${TESTED_WITH[@]}"
  local compiler=x86_64-w64-mingw32-g++-posix
  configure -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 -DSPARSECONV_LIBRARY=ON \
    -DCMAKE_CXX_COMPILER=$compiler -DCMAKE_MODULE_LINKER_FLAGS=-static \
    -DCMAKE_CXX_FLAGS="-DSC_MSVC -include intrin.h -mxsave -fno-strict-aliasing" \
    -DCMAKE_PREFIX_PATH="/usr/x86_64-w64-mingw32;$(json_prefix)" \
    -DPython_INCLUDE_DIR="$work/python/include" -DPython_LIBRARY="$work/python/libs/python311.lib" \
    -DPYTHON_MODULE_EXTENSION=.pyd
  cmake --build "$work/objects"
  cmake --install "$work/objects" --prefix "$work/installed" > /dev/null
  for library in libstdc++-6 libgcc_s_seh-1 libwinpthread-1 libgomp-1 zlib1; do
    cp "$($compiler -print-file-name=$library.dll)" "$work/installed/bin"
  done

  enter_copy _cpu.pyd
  export WINEPREFIX=$work/prefix WINEDEBUG=-all PYTHONPATH=$work/site
  export WINEDLLOVERRIDES="msvcp140,vcruntime140,vcruntime140_1,ucrtbase=n,b;winedbg.exe=d"
  export SPARSECONV_RUN=$work/installed/bin/sparseconv-run.exe
  export KMP_AFFINITY=disabled  # Wine 8 cannot tell OpenMP where the cores are
  wine winecfg -v win10
  # Under Wine, Python cannot write to a file that it is given as a stream.
  run() { wine "$work/python/python.exe" "$@" < /dev/null 2>&1 | tr -d '\r'; }
  run -c "$DESCRIBE" | tee info.txt
  grep -q 'thread$' info.txt
  [ $# -gt 0 ] || set -- "${KERNEL_TESTS[@]}" tests/backends/test_cpu_memory.py \
    tests/deploy/test_runner.py tests/deploy/test_stored.py
  run -m pytest "$@"
}

# A prefix with Debian's nlohmann/json alone, since the rest of /usr/include is Linux's.
json_prefix() {
  mkdir -p "$work"/json/{include,share/cmake}
  cp -Rp /usr/include/nlohmann "$work/json/include"
  cp -Rp /usr/share/cmake/nlohmann_json "$work/json/share/cmake"
  echo "$work/json"
}

check_macos() {
  fetch_python osx-arm64 python=3.12 zlib
  fetch_packages ziglang
  configure -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 -DSPARSECONV_LIBRARY=ON \
    -DCMAKE_CXX_COMPILER="$work/site/ziglang/zig;c++;-target;aarch64-macos" \
    -DCMAKE_CXX_FLAGS=-c -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY -DCMAKE_AR="$(command -v ar)" \
    -DCMAKE_RANLIB="$(command -v true)" -DCMAKE_INSTALL_NAME_TOOL="$(command -v true)" \
    -DCMAKE_PREFIX_PATH="$work/python;$(json_prefix)" -DCMAKE_BUILD_TYPE=None \
    -DPython_INCLUDE_DIR="$work/python/include/python3.12" -DPYTHON_MODULE_EXTENSION=.so
  ninja -C "$work/objects" -t targets all | sed -n 's/\.o: CXX.*/.o/p' |
    xargs cmake --build "$work/objects" --target
}

"check_$platform" "$@"
