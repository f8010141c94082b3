"""vLLM plug-ins with which its CUDA wheel runs on an x86 CPU, given the kernels of kernels.mk.

They touch no model, loader, scheduler, reload or HTTP code.
"""


def platform():
    return "vllm_on_cpu.cpu.WheelOnCpu"


def mend():
    """vLLM 0.36 packs a CPU's experts for its kernel only at the first load, not at a reload."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as module

    method = module.UnquantizedFusedMoEMethod
    set_up = method._setup_kernel

    def set_up_and_pack(self, layer, *args, **kwargs):
        is_reload = getattr(self, "moe_kernel", None) is not None
        set_up(self, layer, *args, **kwargs)
        if is_reload:
            self.moe_kernel.fused_experts.process_weights_after_loading(layer)

    method._setup_kernel = set_up_and_pack
