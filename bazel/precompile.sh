#!/usr/bin/env bash
# Precompiles the libraries' headers that most sources include, into a folder under `$1`, and prints
# the Bazel flags that use them. That saves a quarter of a first build. clang-tidy does without
# them, so it still finds a missing include.
set -euo pipefail

product=(algorithm atomic condition_variable deque functional future map memory mutex optional set
  thread variant absl/container/flat_hash_map.h absl/functional/any_invocable.h
  absl/functional/function_ref.h absl/status/statusor.h absl/strings/str_cat.h
  absl/strings/str_format.h absl/time/time.h google/protobuf/duration.pb.h)
# Those of Bazel's own flags that GCC wants to be the same.
flags=(-std=c++20 -fPIC -fstack-protector -fno-omit-frame-pointer -ffunction-sections
  -fdata-sections -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=1 -DNDEBUG)
read -ra gmock_flags < <(pkg-config --cflags gmock)

versions=$(dpkg-query --show g++-12 libc6-dev libabsl-dev libprotobuf-dev libgmock-dev)
folder=$1/headers-$(sha256sum - "${BASH_SOURCE[0]}" <<<"$versions" | cut -c1-6 | tr -d '\n')

# precompile NAME OPTIMIZATION HEADER...
precompile() {
  local output=$folder/$1.h.gch
  [[ ! -e $output ]] || return 0
  g++ "${flags[@]}" "$2" -x c++-header <(printf '#include <%s>\n' "${@:3}") -o "$output.$$"
  mv "$output.$$" "$output"
}

mkdir -p "$folder"
precompile product -O2 "${product[@]}" &
flags+=("${gmock_flags[@]}")
precompile test -O1 "${product[@]}" random gmock/gmock.h
wait $!

ours='^//(client/(cli|cpp)|core|model|plan|proto|server|tests/(conformance|faults|gpu|harness|programs))[/:]'
echo "--per_file_copt=$ours,-_test\\.cc\$@-include,$folder/product.h"
echo "--per_file_copt=_test\\.cc\$@-include,$folder/test.h"
