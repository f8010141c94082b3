#!/usr/bin/env bash
# Completes the GPU bundle in the folder `$1`, which has the Python modules already. `$2` is a Python
# environment with pytest, and `$3` is patchelf. Run it from the project's root.
set -euo pipefail

bundle=$1 venv=$2 patchelf=$3
package=client/python/tensorferry
# The tests look for each other, and for the daemon, where Bazel puts them.
programs=(server/ferryd client/cli/ferry tests/harness/trainer_main
  tests/conformance/conformance_test tests/gpu/gpu_tests)

for program in "${programs[@]}"; do install -D ".dev/bazel-bin/$program" "$bundle/$program"; done
find "$package" -name '*.py' -exec cp --parents -t "$bundle" {} +
cp --parents -t "$bundle" tests/bench/gpu_bench.py \
  tests/python/{conftest,support/harness,gpu/*}.py
install packaging/gpu_bundle/run "$bundle"

cd "$bundle"
mkdir lib pytest "$package/bin"
ln -sr server/ferryd client/cli/ferry "$package/bin"
cp -r "$venv"/lib/python3*/site-packages/{pytest,_pytest,py.py,pluggy,iniconfig,packaging,pygments} \
  "$venv"/lib/python3*/site-packages/{exceptiongroup,typing_extensions.py} pytest # These for Python 3.10.
find pytest -name __pycache__ -prune -exec rm -r {} +

# The C and C++ libraries are the host's, because its driver and its Python use them too.
binaries=("${programs[@]}" "$package"/_native.*.so)
ldd "${binaries[@]}" | awk '$2 == "=>" && $1 !~ /^lib(c|m|gcc_s|stdc\+\+)\.so/ { print $3 }' |
  sort -u | xargs cp -L -t lib
strip "${binaries[@]}"
for binary in "${binaries[@]}"; do
  # Unlike a RUNPATH, an RPATH also serves the libraries' own needs.
  "$patchelf" --force-rpath --set-rpath "\$ORIGIN/$(realpath --relative-to="$(dirname "$binary")" lib)" "$binary"
done

# The modules are nearly alike, and together take a fifteenth of the room. `run` unpacks them.
modules=("$package"/_native.*.so)
python3 -m tarfile --create modules.tar.xz "${modules[@]}"
rm "${modules[@]}"

size=$(du -sm --apparent-size . | cut -f1)
echo "$bundle: $size MiB, for Python" "${modules[@]}" | sed -E 's/[^ ]*cpython-3([0-9]+)[^ ]*/3.\1/g; s/[^ ]*abi3[^ ]*/3.12+/'
((size < 60)) || {
  echo "that is past the limit of 60 MiB; name fewer Pythons" >&2
  exit 1
}
