# shellcheck shell=bash disable=SC2154
# The part of ./dev that installs what a build needs, and tells Bazel where it is.

# Ubuntu has this file too, with the name of the Debian that it was made from.
check_system() {
  local release name
  [[ $root != *[[:space:]]* ]] || fail "Bazel cannot work in a path with spaces; move '$root'"
  release=$(cat /etc/debian_version 2>/dev/null || true)
  [[ ! $release =~ ^1[23](\.|$) ]] || return 0
  name=$(sed -n 's/^PRETTY_NAME="\(.*\)"/\1/p' /etc/os-release 2>/dev/null || uname -s)
  if [[ $release =~ ^(1[4-9]|trixie|forky) ]]; then
    echo "dev: the build is tested on Debian 12 and 13, and not on $name" >&2
    return
  fi
  fail "cannot build on ${name:-this system}: the build takes Bazel, gRPC and Gloo from Debian 12 or 13.
  Run ./dev in a container of either, such as: docker run -it -v \"\$PWD:/src\" -w /src debian:12
  The wheels that ./dev package makes on Debian 12 run on any Linux with glibc 2.34 or later."
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    fail "there is no sudo; run this as root, then try again: $*"
  fi
}

install_packages() {
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "dev: installing ${missing[*]}" >&2
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

environment_folder() { echo "$cache/$1-$(sha256sum <"$root/bazel/$1-requirements.txt" | cut -c1-12)"; }

# Prints the folder of a Python environment with bazel/$1-requirements.txt. All clones share it.
environment() {
  install_packages python3-dev python3-venv
  local requirements=$root/bazel/$1-requirements.txt venv
  venv=$(environment_folder "$1")
  mkdir -p "$cache"
  (
    flock 9
    [[ ! -e $venv/complete ]] || exit 0
    echo "dev: installing $(paste -sd ' ' "$requirements")" >&2
    /usr/bin/python3 -m venv --clear "$venv" &&
      "$venv/bin/pip" install --quiet --no-cache-dir --requirement "$requirements" >&2 &&
      touch "$venv/complete"
  ) 9>"$venv.lock" || fail "cannot install $requirements"
  echo "$venv"
}

# conda_environment NAME PACKAGE...: prints the folder of one from conda-forge. All clones share it.
conda_environment() {
  local folder=$cache/$1
  mkdir -p "$cache"
  (
    flock 9
    [[ ! -e $folder/complete ]] || exit 0
    echo "dev: installing ${*:2}" >&2
    rm -rf "$folder"
    micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
      "${@:2}" >&2 && touch "$folder/complete"
  ) 9>"$folder.lock" || fail "cannot get ${*:2} from conda-forge; that needs micromamba on PATH"
  echo "$folder"
}

# unpack_program PACKAGE PATH: leaves the package's program of that name at PATH. The package is only
# unpacked, since installing it would start a server.
unpack_program() {
  local scratch
  scratch=$(mktemp -d)
  chmod a+rwx "$scratch"
  (cd "$scratch" && apt-get download -qq "$1" >&2 && dpkg-deb -x ./*.deb . &&
    install -D "usr/bin/${2##*/}" "$2") || fail "cannot get Debian's package $1"
  rm -rf "$scratch"
}

fetch_promtool() {
  [[ ! -x $cache/prometheus/promtool ]] || return 0
  local package=prometheus
  as_root apt-get update -qq >&2
  ! apt-cache show promtool >/dev/null 2>&1 || package=promtool # A package of its own in Debian 13.
  unpack_program "$package" "$cache/prometheus/promtool"
}

fetch_etcd() {
  export FERRY_TEST_ETCD=$cache/etcd
  [[ ! -x $cache/etcd/etcdctl ]] || return 0
  as_root apt-get update -qq >&2
  unpack_program etcd-server "$cache/etcd/etcd"
  unpack_program etcd-client "$cache/etcd/etcdctl"
}

# Prints the CUDA toolkit's folder: the user's FERRY_CUDA_HOME, or else the one that ./dev cuda has
# fetched, or else an installed one that is new enough, or else "none".
cuda_home() {
  local fetched nvcc home=${FERRY_CUDA_HOME:-}
  fetched=$(environment_folder cuda)
  [[ -e $fetched/complete ]] || fetched=/nonexistent
  for nvcc in "$fetched"/lib/python3*/site-packages/nvidia/cu13/bin/nvcc \
    "$(command -v nvcc || true)" /usr/local/cuda/bin/nvcc; do
    [[ -z $home && -x $nvcc && $("$nvcc" --list-gpu-code) == *sm_100* ]] || continue
    home=$(dirname "$(dirname "$(realpath "$nvcc")")")
  done
  echo "${home:-none}"
}

fetch_cuda() {
  local venv packages
  venv=$(environment cuda)
  packages=$(echo "$venv"/lib/python3*/site-packages/nvidia)
  ln -sf "$packages/nccl/include/nccl.h" "$packages/cu13/include"
  unset is_configured
}

# For the tests, which compile every kernel, and whose simulator needs NCCL's header too.
require_cuda() { [[ -n ${FERRY_CUDA_HOME:-} || -e $(cuda_home)/include/nccl.h ]] || fetch_cuda; }

# rc COMMAND FLAG...: prints a bazelrc's lines.
rc() { printf '%s\n' "${@:2}" | sed -E "s/[\\\\\"]/\\\\&/g; s/.*/$1 \"&\"/"; }

print_bazelrc() {
  local cuda python flags flag
  cuda=$(cuda_home)
  python=$(readlink /usr/bin/python3 || echo python3)
  echo "# What is particular to this machine. ./dev rewrites this file."
  rc build --disk_cache="$cache/bazel"
  rc common --repo_env=CC="${CC:-gcc}" --repo_env=FERRY_CUDA_HOME="$cuda" \
    --repo_env=FERRY_CLANG_TIDY="$(environment_folder lint)/bin/clang-tidy" \
    --repo_env=FERRY_NANOBIND="$(environment_folder wheel)/lib/$python/site-packages/nanobind" \
    --repo_env=FERRY_PYTHON_HEADERS="/usr/include/$python"
  rc test --test_env=FERRY_TEST_PYTHON="$(environment_folder test)/bin/python" \
    --test_env=FERRY_TEST_ETCD="$cache/etcd" \
    --test_env=FERRY_TEST_PROMTOOL="$cache/prometheus/promtool"
  if [[ $cuda == none ]]; then
    echo "dev: building without CUDA, for the CPU only; ./dev cuda gets nvcc" >&2
    rc build --build_tag_filters=-cuda --test_tag_filters=-cuda
  fi
  # Only for Debian's GCC, and a path that a list of flags can hold.
  if [[ -z ${CC:-} && $cache =~ ^[[:alnum:]/._-]+$ ]]; then
    flags=$("$root/bazel/precompile.sh" "$cache") || fail "cannot precompile bazel/common_headers"
    while read -r flag; do rc build:linux "$flag"; done <<<"$flags"
  fi
}

# Installs the compiler and the libraries, and writes .dev/bazelrc, which .bazelrc imports.
configure_bazel() {
  [[ ! -v is_configured ]] || return 0
  local packages text
  mapfile -t packages <"$root/bazel/build-packages.txt"
  install_packages "${packages[@]}"
  text=$(print_bazelrc) || return
  mkdir -p "$root/.dev"
  echo "$text" >"$root/.dev/bazelrc.$BASHPID"
  mv "$root/.dev/bazelrc.$BASHPID" "$root/.dev/bazelrc"
  is_configured=true
}

bazel_startup=()
run_bazel() {
  configure_bazel || return
  # By full path, because a Bazelisk earlier on PATH would download another.
  (cd "$root" && "${BAZEL:-/usr/bin/bazel}" "${bazel_startup[@]}" "$@")
}

# Turns Bazel's output into a line of progress every 20 s, and its errors.
show_progress() {
  local line start=$SECONDS shown=$SECONDS
  while IFS= read -r line; do
    if [[ $line =~ ^\[([0-9,]+)\ /\ [0-9,]+\] ]]; then
      ((SECONDS - shown >= 20)) || continue
      ((shown > start)) || echo "dev: compiling; the first time takes several minutes on 2 cores"
      shown=$SECONDS
      printf 'dev: %d:%02d, %s steps done\n' $(((shown - start) / 60)) $(((shown - start) % 60)) \
        "${BASH_REMATCH[1]}"
    elif [[ ! $line =~ ^(INFO|Loading|Analyzing|Computing|Starting\ local|\ +currently\ loading) ]]; then
      printf '%s\n' "$line"
    fi
  done
}

# build_quietly ARGUMENT...: bazel build, for those who came to run something.
build_quietly() { run_bazel build --curses=no --show_result=0 "$@" 2>&1 | show_progress >&2; }

# Installs all that `bazel build //...` needs.
prepare_build() {
  environment wheel >/dev/null
  require_cuda
  configure_bazel
}

# Installs what `bazel test //...` needs besides.
prepare_tests() {
  install_packages iproute2 openssl
  fetch_promtool
  fetch_etcd
  environment test >/dev/null
}

write_compile_commands() {
  local execroot actions
  build_quietly //proto:generated
  execroot=$(run_bazel info execution_root 2>/dev/null)
  actions=$(run_bazel aquery --output=jsonproto --noshow_progress --ui_event_filters=-info \
    'mnemonic("CppCompile|Unify", //...)') || return
  /usr/bin/python3 "$root/bazel/compile_commands.py" "$root" "$execroot" <<<"$actions"
}

setup() {
  (($# == 0)) || fail "setup takes no arguments, and not $*"
  prepare_build
  prepare_tests
  write_compile_commands
  echo "dev: ready; plain bazel works now, and compile_commands.json serves editors"
}
