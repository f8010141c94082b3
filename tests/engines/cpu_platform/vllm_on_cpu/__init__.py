"""vLLM plug-ins with which its CUDA wheel runs on an x86 CPU, given the kernels of kernels.mk.

They touch no model, loader, scheduler, reload or HTTP code.
"""

from importlib.metadata import version


def platform():
    return "vllm_on_cpu.cpu.WheelOnCpu"


def mend():
    if version("vllm").startswith("0.36."):
        pack_experts_at_reloads()
        multiply_block_fp8_without_amx()
    if version("vllm").startswith("0.22."):
        give_the_worker_its_device()


def give_the_worker_its_device():
    """vLLM leaves it None on a CPU, and its update of weights then fails with any backend."""
    import torch
    from vllm.v1.worker.cpu_worker import CPUWorker

    init_device = CPUWorker.init_device

    def init_and_name_device(self):
        init_device(self)
        self.device = torch.device("cpu")

    CPUWorker.init_device = init_and_name_device


def pack_experts_at_reloads():
    """vLLM packs a CPU's experts for its kernel only at the first load."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as module

    method = module.UnquantizedFusedMoEMethod
    set_up = method._setup_kernel

    def set_up_and_pack(self, layer, *args, **kwargs):
        is_reload = self.moe_kernel is not None
        set_up(self, layer, *args, **kwargs)
        if is_reload:
            self.moe_kernel.fused_experts.process_weights_after_loading(layer)

    method._setup_kernel = set_up_and_pack


def multiply_block_fp8_without_amx():
    import torch
    from vllm.model_executor.kernels.linear.fp8.cpu import CPUFp8BlockLinearKernel as Kernel

    def apply_weights(self, layer, x, bias=None, **_):
        parameters = self._get_layer_params(layer)
        scales = parameters.weight_scale_inv
        scales = parameters.weight_scale if scales is None else scales
        for axis, side in enumerate(self.weight_group_shape):
            scales = scales.repeat_interleave(side, axis)
        return torch.nn.functional.linear(x, (parameters.weight.float() * scales).to(x.dtype), bias)

    Kernel.is_supported = classmethod(lambda *_: (True, None))
    Kernel.process_weights_after_loading = lambda self, layer: None
    Kernel.apply_weights = apply_weights
