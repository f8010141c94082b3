"""A worker's model: how it loads a checkpoint, and how it is reloaded. All that differs between
vLLM's releases is here."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from vllm.lora.layers import BaseLayerWithLoRA, LogitsProcessorWithLoRA
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.models.utils import PPMissingLayer

from tensorferry._layout_builder import Tensors
from tensorferry.errors import InvalidArgument
from tensorferry.torch.tracing import Trace, trace

# A direct reload lets us write into the parameters. A layerwise one needs load_weights.
_direct: Any = None
if hasattr(reload, "start_reload"):
    _direct = importlib.import_module(f"{reload.__name__}.direct")


class Model:
    def __init__(self, module: Any, vllm_config: Any) -> None:
        self._module, self._config = module, vllm_config

    def trace(self, tensors: Tensors, direct: bool) -> tuple[Trace, list[str]]:
        """Also returns the parameters that these tensors would leave wholly or partly unloaded."""
        whole = None
        if self._config.parallel_config.enable_eplb:
            whole = "the load balancer moves experts between workers"
        with self._as_constructed():
            traced = trace(self._load_weights, tensors, self._module, direct=direct, whole=whole)
            return traced, self._needed(traced.unfilled)

    def takes_direct_writes(self, is_starting: bool) -> bool:
        """False where vLLM makes each layer's parameters only within `load_weights`."""
        if is_starting:  # With online quantization, they are on the meta device.
            return not any(parameter.is_meta for parameter in self._module.parameters())
        return _direct is not None and bool(_direct.reloads_directly(self._module))

    def load(self, traced: Trace, buffers: Mapping[str, Any]) -> None:
        """Requires parameters as they are before vLLM's processing: at a start, or in a reload."""
        traced.load(buffers)
        for name in traced.result or () if _direct is not None else ():
            _direct.mark_loaded(self._module, name)

    def reload(self, traced: Trace, buffers: Mapping[str, Any]) -> None:
        device = torch.device(self._config.device_config.device)
        if _direct is not None:
            reload.start_reload(self._module)
            self.load(traced, buffers)
            reload.finish_reload(self._module, self._config.model_config, device)
            return
        with device:
            reload.initialize_layerwise_reload(self._module)
            self.load(traced, buffers)
            reload.finalize_layerwise_reload(self._module, self._config.model_config)

    def check_takes_adapter(self, names: list[str]) -> None:
        if self._config.lora_config is None:
            raise InvalidArgument(
                "the version is a LoRA adapter; start the server from its base model with "
                "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or publish with merge=True"
            )
        if (ignored := next(self._without_lora(names), None)) is not None:
            raise InvalidArgument(
                f"the server would ignore the adapter's {ignored!r}; start it with LoRA for that "
                "module, as by --enable-lora-embedding-modules, or publish with merge=True"
            )

    def _without_lora(self, names: list[str]) -> Iterator[str]:
        """The adapter's tensors whose modules are on this worker but have no LoRA support."""
        modules = dict(self._module.named_modules(remove_duplicate=False))
        fused_in = {
            part: whole
            for module in modules.values()
            for whole, parts in (getattr(module, "packed_modules_mapping", None) or {}).items()
            for part in parts
        }
        # A head's adapter is applied where the logits are made.
        adapts_head = any(
            isinstance(module, LogitsProcessorWithLoRA) for module in modules.values()
        )
        mapper = getattr(self._module, "hf_to_vllm_mapper", None)
        for name in names:
            path = parse_fine_tuned_lora_name(name, mapper)[0]
            last = path.rpartition(".")[2]
            fused = path.removesuffix(last) + fused_in.get(last, last)
            module = modules.get(path, modules.get(fused))
            if module is None or isinstance(module, PPMissingLayer):
                continue
            if not (adapts_head if last == "lm_head" else isinstance(module, BaseLayerWithLoRA)):
                yield name

    def _load_weights(self, weights: Any) -> Any:
        return self._module.load_weights(weights)  # vLLM replaces the method, to track the loads.

    @contextlib.contextmanager
    def _as_constructed(self) -> Iterator[None]:
        """Stands meta tensors in for the parameters, which vLLM may have repacked for its kernels.

        They are the ones that vLLM recorded for its own reloads, with the checkpoint's layout.
        """
        with contextlib.ExitStack() as undo:
            twins: dict[int, Any] = {}
            for module in self._module.modules():
                live = dict(module._parameters)
                for table in (
                    module._parameters,
                    module._buffers,
                    module._non_persistent_buffers_set,
                ):
                    undo.callback(_restore, table, table.copy())
                meta.restore_layer_on_meta(module, layerwise.get_layerwise_info(module))
                for name, twin in list(module._parameters.items()):
                    if twin is not None and live.get(name) is not None:
                        module._parameters[name] = twins.setdefault(id(live[name]), twin)  # Ties.
                    # For online quantization, vLLM defers each load until its layer has all.
                    while _is_deferring(getattr(twin, "weight_loader", None)):
                        undo.callback(setattr, twin, "weight_loader", twin.weight_loader)
                        twin.weight_loader = twin.weight_loader.__wrapped__
            yield

    def _needed(self, unfilled: list[str]) -> list[str]:
        """Filters out buffers, padded parameters, and scales that a checkpoint may omit."""
        needed = []
        for name in unfilled:
            path, _, key = name.rpartition(".")
            module = self._module.get_submodule(path)
            parameter = module._parameters.get(key)
            method = getattr(module, "quant_method", None)
            is_optional = isinstance(method, BaseKVCacheMethod) or key in _MADE_BY_VLLM
            if parameter is not None and not is_optional and not _is_padded(module, parameter):
                needed.append(name)
        return needed


# From the quantization config, or a default.
_MADE_BY_VLLM = {"g_idx", "g_idx_sort_indices", "weight_shape"}


def _is_padded(module: Any, parameter: Any) -> bool:
    return bool(getattr(parameter, "fill_on_reload", False))


def _is_deferring(loader: Any) -> bool:
    return getattr(loader, "__name__", "") == "online_process_loader"


def _restore(table: Any, contents: Any) -> None:
    table.clear()
    table.update(contents)
