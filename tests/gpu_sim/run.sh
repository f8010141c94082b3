#!/usr/bin/env bash
# Runs a command, and every process that it starts, on the simulator.
set -euo pipefail

export LD_LIBRARY_PATH=$PWD/tests/gpu_sim TEST_GPU_BACKENDS=nccl,gloo,flagcx
# Or the Python package would point its daemons at PyTorch's NCCL.
export FERRY_NCCL_LIBRARY=libnccl.so.2
unset CUDA_VISIBLE_DEVICES
exec "$@"
