# shellcheck shell=bash disable=SC2154
# The commands of ./dev that build wheels, the tarball and the GPU bundle.

# The last one's module has the stable ABI, and serves every later release.
wheel_pythons=(3.10 3.11 3.12)

# Prints the folder of the headers of the Python `$1`, and fails if it has none.
python_headers() {
  local folder
  folder=$("$1" -c 'import sysconfig; print(sysconfig.get_path("include"))' 2>/dev/null) &&
    [[ -e $folder/Python.h ]] && echo "$folder"
}

# Prints the path of a Python of release `$1`: an installed one, or else conda-forge's.
find_python() {
  local python pyenv=${PYENV_ROOT:-~/.pyenv}
  for python in "/usr/bin/python$1" "$(command -v "python$1" || true)" \
    "$pyenv/versions/$1".*/bin/python; do
    python_headers "$python" >/dev/null && echo "$python" && return
  done
  python=$(conda_environment "python-$1" "python=$1" pip) && echo "$python/bin/python"
}

# choose_pythons PYTHON...: sets `pythons` to those, or by default to one for each wheel.
choose_pythons() {
  local python release
  install_packages python3-dev python3-venv
  pythons=("$@")
  for python in "$@"; do
    [[ $(python_headers "$python") == */python3.[1-9][0-9] ]] ||
      fail "$python is no Python 3.10 or later with headers"
  done
  (($# == 0)) || return 0
  for release in "${wheel_pythons[@]}"; do
    if python=$(find_python "$release"); then
      pythons+=("$python")
    else
      echo "dev: LEAVING OUT Python $release, which is not installed" >&2
    fi
  done
  ((${#pythons[@]} > 0)) || pythons=(/usr/bin/python3)
}

# wheel_files FOLDER NANOBIND HEADERS: for packaging/wheel_hook.py. Puts the package's compiled files,
# for the Python with these headers, in the new folder.
wheel_files() {
  local scratch status=0
  scratch=$(mktemp -d)
  # pip, which brings its own nanobind, may build in a clone that it then deletes. No Bazel server or
  # output folder may stay behind.
  # shellcheck disable=SC2034
  [[ $2 == "$(environment_folder wheel)"/* ]] || bazel_startup=(--batch --output_base="$scratch/output")
  build_quietly --symlink_prefix="$scratch/" --repo_env=FERRY_NANOBIND="$2" \
    --repo_env=FERRY_PYTHON_HEADERS="$3" //client/python:binaries &&
    cp -rL --no-preserve=ownership "$scratch/bin/client/python/tensorferry" "$1" || status=$?
  chmod -R u+w "$scratch"
  rm -rf "$scratch"
  ((status != 0)) || chmod -R u+w "$1"
  return "$status"
}

# Leaves a wheel of the working tree, for Debian's Python, in .dev/wheel.
build_wheel() {
  local venv
  venv=$(environment wheel)
  rm -rf "$root/.dev/wheel"
  (cd "$root" && PYTHONPATH=packaging "$venv/bin/python" -B -c \
    'import wheel_backend; wheel_backend.build_wheel(".dev/wheel")')
}

# pip_wheel PYTHON SOURCE FOLDER: builds the wheel as that Python's `pip install SOURCE` would.
pip_wheel() {
  echo "dev: building the wheel for $("$1" --version) from $2" >&2
  "$1" -m venv --clear "$3.venv"
  "$3.venv/bin/pip" wheel --quiet --no-deps --no-cache-dir --wheel-dir "$3" "$2"
}

# package SOURCE PYTHON...: the first wheel is built from SOURCE, and the others from the working tree.
package() {
  local pythons python source=$1 work=$root/.dev/packaging
  choose_pythons "${@:2}"
  build_quietly //packaging:tensorferry-cpp
  rm -rf "$work"
  install -D -m 644 -t "$work/dist" "$root/.dev/bazel-bin/packaging/tensorferry-cpp.tar.gz"
  for python in "${pythons[@]}"; do
    pip_wheel "$python" "$source" "$work/dist"
    source=$root
  done
  rm -rf "$root/.dev/dist"
  mv "$work/dist" "$root/.dev/dist"
  rm -rf "$work"
  ls "$root"/.dev/dist/*
}

check_packages() {
  local release changes folders=()
  changes=$(git -C "$root" status --porcelain) || fail "package --check needs a git clone"
  install_packages bubblewrap python3-dev python3-venv
  folders+=("$(conda_environment glibc-2.34 sysroot_linux-64=2.34 libstdcxx-ng=11 libgcc-ng=11)")
  for release in "${wheel_pythons[@]}" 3.13; do
    folders+=("$(conda_environment "python-$release" "python=$release" pip)")
  done
  # The last commit must build from its URL. If nothing has changed since, that is one of the wheels.
  if [[ -z $changes ]]; then
    package "git+file://$root"
  else
    pip_wheel /usr/bin/python3 "git+file://$root" "$root/.dev/packaging/committed"
    package "$root"
  fi
  "$root/packaging/check.sh" "$root/.dev/dist" "${folders[@]}"
}

gpu_bundle() {
  local bundle=$root/.dev/gpu-bundle check=false pythons python suffix
  if [[ ${1:-} == --check ]]; then
    check=true
    shift
  fi
  cd "$root" || return
  prepare_build
  [[ $(cuda_home) != none ]] || fail "the bundle needs CUDA; unset FERRY_CUDA_HOME"
  choose_pythons "$@"
  rm -rf "$bundle"
  for python in "${pythons[@]}"; do
    suffix=$("$python" -c 'import sys, sysconfig
print(".abi3.so" if sys.version_info >= (3, 12) else sysconfig.get_config_var("EXT_SUFFIX"))')
    build_quietly --repo_env=FERRY_PYTHON_HEADERS="$(python_headers "$python")" \
      //client/python/native:_native.so
    install -D .dev/bazel-bin/client/python/native/_native.so \
      "$bundle/client/python/tensorferry/_native$suffix"
  done
  build_quietly //server:ferryd //client/cli:ferry //tests/harness:trainer_main \
    //tests/conformance:conformance_test //tests/gpu:gpu_tests //tests/gpu_sim
  packaging/gpu_bundle/assemble.sh "$bundle" "$(environment test)" "$(environment wheel)/bin/patchelf"
  ! $check || as_root packaging/gpu_bundle/check.sh "$bundle" .dev/bazel-bin/tests/gpu_sim
}
