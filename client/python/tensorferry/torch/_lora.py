"""A PEFT model's LoRA adapter, alone or merged into the weights."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tensorferry._strided import Box
from tensorferry.errors import InvalidArgument
from tensorferry.torch._local_weights import Block, LocalWeight, named_modules

# The other ways to start an adapter change the base weights too.
_PLAIN_STARTS = (True, False, "eva", "gaussian", "orthogonal")
_ADAPTER_PART = re.compile(r"(^|\.)lora_(embedding_)?[AB]\.|(^|\.)lora_magnitude_vector\.")


class Update(NamedTuple):
    """One adapter's addition to one weight."""

    layer: Any
    adapter: str
    target: str
    a: str
    b: str


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def adapter_alone(
    model: Any, weights: list[LocalWeight]
) -> tuple[list[LocalWeight], dict[str, Any]]:
    """The weights and the config, as PEFT saves them."""
    updates = list(_updates_of(model))
    adapters = sorted({update.adapter for update in updates})
    if len(adapters) != 1:
        raise _needs_merge(f"{len(adapters)} adapters are active and unmerged")
    config = model.peft_config[adapters[0]]
    own = {name for update in updates for name in (update.a, update.b)}
    if others := [w.name for w in weights if w.is_trained and w.name not in own]:
        raise _needs_merge(f"{others[0]!r} is trained beside the adapter")
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise _needs_merge(f"init_lora_weights={config.init_lora_weights!r} changes the base")
    for option in "alpha_pattern", "modules_to_save", "rank_pattern", "target_parameters":
        if getattr(config, option, None):
            raise _needs_merge(f"the adapter has {option}, which engines do not all honour")
    scaling = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
    if not all(math.isclose(u.layer.scaling[u.adapter], scaling) for u in updates):
        raise _needs_merge("its scale is no longer that of its config")
    renamed = [
        dataclasses.replace(w, name="base_model.model." + _without_adapter(w.name, adapters[0]))
        for w in weights
        if w.name in own
    ]
    return renamed, json.loads(json.dumps(config.to_dict(), default=sorted))


class Merger:
    """Keeps this rank's part of each adapted weight, with the adapters added, on the host."""

    def __init__(self, model: Any, weights: list[LocalWeight], group: Any) -> None:
        self._group = group
        self._updates: dict[str, list[Update]] = {}
        for update in _updates_of(model):
            self._updates.setdefault(update.target, []).append(update)
        self._given = {weight.name: weight for weight in weights}
        self._merged: dict[str, torch.Tensor] = {}
        self.weights = []
        """Under the base model's names."""
        identities = [weight.identity for weight in weights]
        saved = {p: m.active_adapters[0] for p, m in named_modules(model) if _is_saved_copy(m)}
        for weight in weights:
            if (name := _base_name(weight.name, saved)) is None:
                continue
            if weight.name in self._updates:
                if identities.count(weight.identity) > 1 or not weight.local.is_floating_point():
                    raise InvalidArgument(
                        f"{name!r} is tied or quantized, so no adapter can be merged into it; "
                        "publish the adapter alone"
                    )
                merged = torch.zeros(weight.local.shape, dtype=weight.local.dtype, device="cpu")
                self._merged[weight.name] = merged
                weight = dataclasses.replace(weight, local=merged)
            self.weights.append(dataclasses.replace(weight, name=name))

    @property
    def adapters(self) -> list[str]:
        """Those that it adds."""
        return sorted({update.adapter for own in self._updates.values() for update in own})

    @torch.no_grad()
    def merge(self) -> None:
        factors = self._whole_factors()
        for name, updates in self._updates.items():
            weight = self._given[name]
            merged = weight.local.to(
                torch.float32, memory_format=torch.contiguous_format, copy=True
            )
            for update in updates:
                a, b = (
                    factors[key].to(merged.device, merged.dtype) for key in (update.a, update.b)
                )
                scaling = update.layer.scaling[update.adapter]
                for block in weight.blocks:
                    _view(merged, block).add_(
                        _product(update.layer, a, b, block.box), alpha=scaling
                    )
            self._merged[name].copy_(merged)

    def _whole_factors(self) -> dict[str, torch.Tensor]:
        """Any part of a product needs whole rows and columns of the two small factors."""
        names = [key for own in self._updates.values() for u in own for key in (u.a, u.b)]
        factors = {name: self._given[name] for name in names}
        if self._group is None:
            return {name: weight.local.view(weight.shape) for name, weight in factors.items()}
        own = {
            name: [(b.box, _view(w.local.contiguous(), b).cpu().clone()) for b in w.blocks]
            for name, w in factors.items()
        }
        gathered: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(gathered, own, self._group)
        wholes = {name: torch.zeros(w.shape, dtype=w.local.dtype) for name, w in factors.items()}
        for parts in gathered:
            for name in wholes.keys() & parts.keys():
                for box, values in parts[name]:
                    wholes[name][box.slices()] = values
        return wholes


def state_of(model: Any) -> list[Any]:
    """Changes when adapters are switched, disabled, scaled or merged, or other weights thawed."""
    if not has_adapter(model):
        return []
    state: list[Any] = [parameter.requires_grad for parameter in model.parameters()]
    for layer in model.modules():
        if hasattr(layer, "merged_adapters"):
            adapters = list(layer.active_adapters), list(layer.merged_adapters)
            state.append((layer.disable_adapters, adapters, dict(getattr(layer, "scaling", {}))))
    return state


def _updates_of(model: Any) -> Iterator[Update]:
    for name, config in model.peft_config.items():
        if config.peft_type != "LORA" or config.lora_bias or config.trainable_token_indices:
            raise InvalidArgument(
                f"the adapter {name!r} is no plain LoRA; publish the result of merge_and_unload()"
            )
    for prefix, layer in named_modules(model):
        if not hasattr(layer, "lora_embedding_A") or "base_layer" not in layer._modules:
            continue
        target, base = prefix, layer
        while hasattr(base, "base_layer"):
            target, base = target + "base_layer.", base.base_layer
        target += getattr(layer, "parameter_name", "weight")
        for adapter in () if layer.disable_adapters else layer.active_adapters:
            if adapter in layer.merged_adapters:
                continue
            if adapter in layer.lora_variant or isinstance(base, torch.nn.modules.conv._ConvNd):
                raise InvalidArgument(
                    f"{prefix[:-1]!r} has a variant of LoRA, such as DoRA, or is a convolution; "
                    "publish the result of merge_and_unload()"
                )
            if adapter in layer.lora_A:
                factors = (f"{prefix}lora_{factor}.{adapter}.weight" for factor in "AB")
                yield Update(layer, adapter, target, *factors)
            elif adapter in layer.lora_embedding_A:
                factors = (f"{prefix}lora_embedding_{factor}.{adapter}" for factor in "AB")
                yield Update(layer, adapter, target, *factors)


def _product(layer: Any, a: torch.Tensor, b: torch.Tensor, box: Box) -> torch.Tensor:
    """A box of what PEFT's `get_delta_weight` gives, before scaling."""
    *experts, rows, columns = box.slices()
    is_transposed = getattr(layer, "fan_in_fan_out", False) or bool(layer.lora_embedding_A)
    if experts:
        count = layer.num_experts
        a = a.view(count, -1, a.shape[-1])[experts[0]]
        b = b.view(b.shape[0], -1, count).permute(2, 0, 1)[experts[0]]
        is_transposed = not layer._did_swap_in_out_features
    left, right = (a.mT, b.mT) if is_transposed else (b, a)
    return left[..., rows, :] @ right[..., columns]


def _view(dense: torch.Tensor, block: Block) -> torch.Tensor:
    return dense.as_strided(block.box.shape, block.strides, dense.storage_offset() + block.start)


def _is_saved_copy(module: Any) -> bool:
    is_wrapper = "modules_to_save" in module._modules
    return is_wrapper and bool(module.active_adapters) and not module.disable_adapters


def _base_name(name: str, saved: dict[str, str]) -> str | None:
    """None for what the merged model lacks. `saved` has the adapter of each copied module."""
    if _ADAPTER_PART.search(name):
        return None
    if match := re.search(r"(^|(?<=\.))(original_module|modules_to_save\.([^.]+))\.", name):
        if match[3] != saved.get(name[: match.start()]):
            return None
        name = name[: match.start()] + name[match.end() :]
    return ".".join(part for part in name.split(".") if part != "base_layer")


def _without_adapter(name: str, adapter: str) -> str:
    return re.sub(rf"(lora_(embedding_)?[AB])\.{re.escape(adapter)}", r"\1", name)


def _needs_merge(reason: str) -> InvalidArgument:
    return InvalidArgument(f"the adapter alone is not the model, since {reason}; give merge=True")
