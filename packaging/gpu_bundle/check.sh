#!/usr/bin/env bash
# Runs the GPU bundle `$1` on the simulator in the folder `$2`, inside a chroot that has only a
# shell, a few commands, and the C and C++ libraries. It needs root.
set -euo pipefail

bundle=$1 simulator=$2
root=$(mktemp -d /tmp/ferry-chroot-XXXXXX)
trap 'rm -rf --one-file-system "$root"' EXIT

mkdir -p "$root"/{usr/bin,simulator,proc,dev,etc} && mkdir -m 1777 "$root/tmp"
cp -a "$bundle" "$root/bundle"
cp -L "$simulator"/lib{cuda.so.1,nccl.so.2,flagcx.so} "$root/simulator"
for command in bash cat dirname env grep mkdir sort tee timeout; do
  cp "$(command -v "$command")" "$root/usr/bin"
done
ldd "$root"/usr/bin/* "$root"/simulator/* | grep -oP '\s\K/\S+(?= \(0x)' | sort -u |
  xargs cp -L --parents -t "$root"
touch "$root"/dev/{null,urandom}

# The mounts end with their namespace.
# shellcheck disable=SC2016
unshare --mount sh -ec '
  mount --rbind /proc "$1/proc"
  for device in null urandom; do mount --bind "/dev/$device" "$1/dev/$device"; done
  exec chroot "$1" /usr/bin/env -i PATH=/usr/bin LD_LIBRARY_PATH=/simulator /bundle/run /tmp/logs
' sh "$root" || {
  tail -n 30 "$root"/tmp/logs/*.log
  grep -h -B 10 -A 15 ': Failure$' "$root"/tmp/logs/*.log
  exit 1
}
