#!/usr/bin/env bash
# check.sh DIST OLD_SYSTEM PYTHON...
#
# Installs what ./dev package has left in DIST as a user would, away from the checkout, and runs it.
# OLD_SYSTEM is a conda prefix with glibc 2.34 and GCC 11's libraries, and each PYTHON one with a Python.
set -euo pipefail

dist=$1 old_system=$2 pythons=("${@:3}")
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d /tmp/ferry-package-XXXXXX)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset FERRY_ADDRESS PYTHONPATH

fail() {
  echo "$*" >&2
  exit 1
}

expect() {
  local got
  got=$("${@:2}")
  [[ $got == "$1" ]] || fail "${*:2} printed '$got', and not '$1'"
}

# Any Linux has these libraries, so the wheels may rely on them, and on nothing else of this machine's.
# copy_libraries SYSTEM FOLDER...: makes the root folder SYSTEM, from the first folder that has each.
copy_libraries() {
  local name
  mkdir -p "$1/lib64"
  for name in ld-linux-x86-64.so.2 lib{c,m}.so.6 lib{dl,resolv}.so.2 libpthread.so.0 \
    lib{rt,util,z,gcc_s}.so.1 libstdc++.so.6; do
    cp -L "$(find "${@:2}" -maxdepth 1 -name "$name" -print -quit)" "$1/lib64"
  done
}

# in_system SYSTEM PYTHON COMMAND...: runs the command, never as root, where there is only SYSTEM, the
# Python and its environment.
in_system() {
  local as_user=() venv=$scratch/${2##*/}
  ((EUID != 0)) || as_user=(python -c 'import os, sys
os.setgroups([]); os.setgid(65534); os.setuid(65534); os.execvp(sys.argv[1], sys.argv[1:])')
  timeout 300 bwrap --die-with-parent --unshare-pid --clearenv --setenv LD_LIBRARY_PATH /lib64 \
    --setenv HOME /tmp --setenv PATH "$venv/bin" --proc /proc --dev /dev --perms 1777 --tmpfs /tmp \
    --perms 1777 --tmpfs /dev/shm --ro-bind "$1/lib64" /lib64 --dir /etc --ro-bind /etc/hosts /etc/hosts \
    --dir "$2" --ro-bind "$2" "$2" --dir "$venv" --ro-bind "$venv" "$venv" --chdir "$venv" \
    "${as_user[@]}" "${@:3}"
}

# check_wheel SYSTEM PYTHON ITS_C_LIBRARY
check_wheel() {
  local venv=$scratch/${2##*/}
  echo "== $("$2/bin/python" --version), with the libraries of $1"
  "$2/bin/python" -m venv --without-pip "$venv"
  "$2/bin/pip" --python "$venv/bin/python" install --quiet numpy
  "$2/bin/pip" --python "$venv/bin/python" install --quiet --no-index --find-links "$dist" tensorferry
  ! grep -qaP '\x00IBVERBS_' "$venv"/lib/*/site-packages/tensorferry.libs/* ||
    fail "the wheel's libibverbs would hide the host's from UCX and NCCL; see wheel_hook.py"
  awk '/^## From Python/ { found = 1 } found && /^```/ { if (inside) exit; inside = 1; next } inside' \
    "$root/README.md" >"$venv/readme.py"
  expect "True $3" in_system "$scratch/$1" "$2" python -c \
    'import os; print(os.getuid() != 0, os.confstr("CS_GNU_LIBC_VERSION"))'
  in_system "$scratch/$1" "$2" ferry demo | tail -n 1
  expect "[6. 6. 6. 6.]" in_system "$scratch/$1" "$2" python readme.py
}

check_tarball() {
  local flags
  echo "== $dist/tensorferry-cpp.tar.gz"
  tar -xzf "$dist/tensorferry-cpp.tar.gz"
  read -ra flags < <(PKG_CONFIG_PATH=tensorferry-cpp/lib/pkgconfig pkg-config --cflags --libs tensorferry)
  cp "$root/examples/all_gather.cc" .
  g++ -std=c++20 all_gather.cc "${flags[@]}" -o all_gather
  PATH=$scratch/tensorferry-cpp/bin:$PATH FERRY_SOCKET=$scratch/ferryd.sock FERRY_EXIT_WHEN_IDLE=1s \
    expect 0 timeout 120 ./all_gather 0 1
}

for wheel in "$dist"/*.whl; do
  [[ $wheel =~ manylinux_2_([0-9]+) && ${BASH_REMATCH[1]} -le 34 ]] ||
    fail "$wheel needs more than glibc 2.34; build it on Debian 12, and see auditwheel show"
done
copy_libraries this-system /usr/lib/x86_64-linux-gnu
copy_libraries glibc-2.34 "$old_system"/{x86_64-conda-linux-gnu/sysroot/lib64,lib} /usr/lib/x86_64-linux-gnu
check_wheel glibc-2.34 "${pythons[0]}" "glibc 2.34"
for python in "${pythons[@]:1}"; do check_wheel this-system "$python" "$(getconf GNU_LIBC_VERSION)"; done
check_tarball
echo "the packages work"
