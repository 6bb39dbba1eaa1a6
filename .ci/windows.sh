# The stages that build the Windows wheel with MinGW and use it under Wine. Part of .ci/run.
# shellcheck shell=bash

WINDOWS="$SCRATCH/windows"
# A copy of the checkout, in a folder with a name that trips careless programs.
WINDOWS_CHECKOUT="$WINDOWS/我的 nets"

# Python under Wine dies if its output is a file, or if it has no input.
in_wine() {
  true | env -u PYTHONPATH -u CUDA_HOME -u PIP_CERT LC_ALL=C.UTF-8 WINEPREFIX="$WINDOWS/wine" WINEDEBUG=-all \
    WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=' \
    PIP_NO_INDEX=1 PIP_FIND_LINKS="Z:$WINDOWS/packages" wine "$@" 2>&1 | cat
}

python_version() { python -c 'import sysconfig; print(sysconfig.get_python_version())'; }

stage_windows_build() {
  local version tag
  version="$(python_version)"
  tag="cp${version/./}"
  [[ -f $WINDOWS/python/python${version/./}.dll ]] ||
    CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix "$WINDOWS/python" --platform win-64 \
      --channel conda-forge "python=$version"
  [[ -d $WINDOWS/openblas ]] ||
    python -m pip install --quiet --target "$WINDOWS/openblas" --platform win_amd64 --only-binary :all: \
      --no-deps scipy-openblas32
  rm -rf build/windows-wheel
  python -m pip wheel . --quiet --no-deps --no-build-isolation --wheel-dir build/windows-wheel \
    --config-settings build-dir=build/windows \
    --config-settings "wheel.tags=$tag-$tag-win_amd64" \
    --config-settings "cmake.toolchain-file=$PWD/cmake/mingw-cross.cmake" \
    --config-settings "cmake.define.CUDACONVNET_WINDOWS_PYTHON=$WINDOWS/python" \
    --config-settings "cmake.define.CUDACONVNET_OPENBLAS_DIR=$WINDOWS/openblas/scipy_openblas32"
}

# The quick start from the wheel, in a Python that has nothing else; then the tests, on Windows.
stage_windows() {
  local wheel checks=(pytest pytest-xdist hypothesis nvidia-cuda-nvrtc)
  wheel="$(realpath build/windows-wheel/*.whl)"
  # pip reads markers for this system, so it must be told of colorama.
  python -m pip download --quiet --dest "$WINDOWS/packages" --platform win_amd64 --only-binary :all: \
    "${wheel}[plots]" colorama "${checks[@]}"
  [[ -d $WINDOWS/wine ]] || in_wine wineboot --init
  rm -rf "$WINDOWS_CHECKOUT"
  mkdir "$WINDOWS_CHECKOUT"
  git ls-files -z | xargs -0 cp --parents --target-directory "$WINDOWS_CHECKOUT"
  cd "$WINDOWS_CHECKOUT"
  in_wine "$WINDOWS/python/python.exe" quickstart.py --offline --wheel "Z:$wheel"
  in_wine .venv/Scripts/python.exe -m pip install --quiet "${checks[@]}"
}
