import os
import sys
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class WheelOnCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(os.path.join(sys.prefix, "kernels.so"))

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """The runner for Arm needs no Triton, which PyPI has only for GPUs."""
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # On x86 it would insist.
            super().check_and_update_config(vllm_config)
