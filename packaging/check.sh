#!/usr/bin/env bash
# Installs what ./dev package has left in the folder `$1` as a user would, away from the checkout,
# and runs it. Then does the same with pip's own build of the last commit.
set -euo pipefail

dist=$1
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d /tmp/ferry-package-XXXXXX)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset FERRY_ADDRESS PYTHONPATH
export FERRY_SOCKET=$scratch/ferryd.sock FERRY_EXIT_WHEN_IDLE=1s

expect() {
  local wanted=$1 got
  shift
  got=$(timeout 120 "$@")
  [[ $got == "$wanted" ]] && return
  echo "$* printed '$got', and not '$wanted'" >&2
  return 1
}

# Any Linux has these. The rest must come from the wheel, though this machine has them too.
check_libraries() {
  local foreign
  foreign=$(ldd "$1"/lib/python3*/site-packages/tensorferry/{_native.so,bin/*} | grep '=>' |
    grep -vE "=> $1/|\s(libc|libm|libz|libgcc_s|libstdc\+\+|libatomic)\.so" || true)
  [[ -z $foreign ]] && return
  echo "the wheel needs libraries that it lacks: $foreign" >&2
  return 1
}

check_wheel() {
  local venv=$scratch/$1
  echo "== pip install $2"
  /usr/bin/python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet "$2"
  check_libraries "$venv"
  timeout 300 "$venv/bin/ferry" demo
  awk '/^```/ { if (inside) exit; inside = /python/; next } inside' "$root/README.md" >readme.py
  # Each has a socket of its own, or it might find the other's daemon.
  FERRY_SOCKET=$venv.sock expect "[6. 6. 6. 6.]" "$venv/bin/python" readme.py
}

check_tarball() {
  local flags
  echo "== $dist/tensorferry-cpp.tar.gz"
  tar -xzf "$dist/tensorferry-cpp.tar.gz"
  read -ra flags < <(PKG_CONFIG_PATH=tensorferry-cpp/lib/pkgconfig pkg-config --cflags --libs tensorferry)
  cp "$root/examples/all_gather.cc" .
  g++ -std=c++20 all_gather.cc "${flags[@]}" -o all_gather
  PATH=$scratch/tensorferry-cpp/bin:$PATH expect 0 ./all_gather 0 1
}

check_wheel wheel "$(echo "$dist"/*.whl)"
check_tarball
check_wheel git "git+file://$root"
echo "the packages work"
