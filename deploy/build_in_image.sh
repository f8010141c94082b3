#!/usr/bin/env bash
# The Dockerfile's first stage: leaves the programs, the wheel and NCCL under `$1`.
set -euo pipefail

cache=~/.cache/tensorferry
# For a proxy that pip would not trust. images.sh puts it there.
[[ ! -s $cache/ca.pem ]] || export PIP_CERT=$cache/ca.pem
./dev cuda
./dev build
./dev package /usr/bin/python3
install -D --strip -t "$1/bin" .dev/bin/ferryd .dev/bin/ferry
install -D -m 644 -t "$1/wheels" .dev/dist/*.whl

# Bazel's outputs would otherwise stay in the layer.
bazel clean --expunge

packages=$(echo "$cache"/cuda-"$(sha256sum <bazel/cuda-requirements.txt | cut -c1-12)"/lib/python3*/site-packages)
install -D -m 644 -t "$1/nccl" "$packages/nvidia/nccl/lib/libnccl.so.2"
find "$packages"/nvidia_nccl_*.dist-info -iname 'license*.txt' -exec install -m 644 -t "$1/nccl" {} +
