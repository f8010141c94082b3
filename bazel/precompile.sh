#!/usr/bin/env bash
# Precompiles common_headers/ into a folder under `$1`, and prints the Bazel flags that use them. That
# saves a quarter of a first build. The builds with sanitizers do without, and find a missing include.
set -euo pipefail

headers=$(dirname "${BASH_SOURCE[0]}")/common_headers
# Those of Bazel's own flags that GCC wants to be the same.
flags=(-std=c++20 -fPIC -fstack-protector -fno-omit-frame-pointer -ffunction-sections
  -fdata-sections -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=1 -DNDEBUG)
read -ra gmock_flags < <(pkg-config --cflags gmock)

versions=$(g++ --version && dpkg-query --show libc6-dev libabsl-dev libprotobuf-dev libgmock-dev)
folder=$1/headers-$(cat - "$headers"/*.h <<<"$versions ${flags[*]}" | sha256sum | cut -c1-12)

# precompile NAME OPTIMIZATION
precompile() {
  local output=$folder/$1.h.gch
  [[ ! -e $output ]] || return 0
  g++ "${flags[@]}" "$2" -x c++-header "$headers/$1.h" -o "$output.$$"
  mv "$output.$$" "$output"
}

mkdir -p "$folder"
precompile product -O2 &
flags+=("${gmock_flags[@]}")
precompile test -O1
wait $!

ours='^//(client/(cli|cpp)|core|model|plan|proto|server|tests/(conformance|faults|gpu|harness|programs|simulation))[/:]'
# GCC 14 takes a precompiled header only at the level of optimization that it was made with.
at_o1='(_test|\.grpc\.pb|in_process_cluster)\.cc$'
# With 1 GiB to fill first, GCC seldom stops to collect its garbage.
echo "--cxxopt=--param=ggc-min-heapsize=1048576"
echo "--per_file_copt=$ours,-$at_o1@-include,$folder/product.h"
echo "--per_file_copt=_test\\.cc\$@-include,$folder/test.h"
