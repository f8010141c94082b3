#!/usr/bin/env bash
# Precompiles common_headers/ into a folder under `$1`, and prints the Bazel flags that use them. That
# saves a quarter of a first build. The builds with sanitizers do without, and find a missing include.
set -euo pipefail

headers=$(dirname "${BASH_SOURCE[0]}")/common_headers
# Those of Bazel's own flags that GCC wants to be the same.
flags=(-std=c++20 -fPIC -fstack-protector -fno-omit-frame-pointer -ffunction-sections
  -fdata-sections -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=1 -DNDEBUG)
read -ra gmock_flags < <(pkg-config --cflags gmock)

versions=$(dpkg-query --show g++-12 libc6-dev libabsl-dev libprotobuf-dev libgmock-dev)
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

ours='^//(client/(cli|cpp)|core|model|plan|proto|server|tests/(conformance|faults|fuzz|gpu|harness|programs|simulation))[/:]'
echo "--per_file_copt=$ours,-_test\\.cc\$@-include,$folder/product.h"
echo "--per_file_copt=_test\\.cc\$@-include,$folder/test.h"
