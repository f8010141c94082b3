"""Finds the part of each weight that this rank holds, under any of the usual wrappers."""

import math
import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tensorferry import _dtensor, _strided
from tensorferry._strided import Box, Shape
from tensorferry.errors import InvalidArgument
from tensorferry.torch._watch import Slot, Watch, places

# Under these names, wrappers keep the module that they stand for.
_WRAPPED = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"}


class Block(NamedTuple):
    """A box of a weight, and where it lies among the elements of the local tensor."""

    box: Box
    start: int
    strides: Shape


@dataclass(frozen=True)
class LocalWeight:
    name: str  # In the model, without wrappers.
    shape: Shape  # Global.
    local: torch.Tensor
    blocks: list[Block]
    identity: Any  # Equal for tied weights.
    is_trained: bool


class Unwrapped(NamedTuple):
    model: torch.nn.Module
    is_replicated: bool  # DDP keeps the parameters equal on all ranks.


def unwrap(model: torch.nn.Module) -> Unwrapped:
    """The model within DDP, DeepSpeed, FSDP1, torch.compile and PEFT."""
    is_replicated = False
    while True:
        kinds = {kind.__name__ for kind in type(model).__mro__}
        if kinds & {"DataParallel", "DeepSpeedEngine", "DistributedDataParallel"}:
            is_replicated |= "DistributedDataParallel" in kinds and _spans_world(model)
            model = model.module
        elif "PeftMixedModel" in kinds or (
            "PeftModel" in kinds and not model.active_peft_config.is_prompt_learning
        ):
            model = model.base_model.model
        elif inner := _WRAPPED & model._modules.keys():
            model = model._modules[inner.pop()]
        else:
            return Unwrapped(model, is_replicated)


def _spans_world(ddp: Any) -> bool:
    return not ddp.parameters_to_ignore and ddp.process_group.size() == dist.get_world_size()


def named_modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """With the prefix of their weights' names. A wrapper and its module have the same."""
    for path, module in model.named_modules(remove_duplicate=False):
        yield (
            "".join(f"{part}." for part in path.split(".") if part and part not in _WRAPPED),
            module,
        )


class ModelWeights:
    """The weights of a model as it is now, and a quick way to see that it is still so."""

    def __init__(self, wrapped: torch.nn.Module) -> None:
        modules = list(wrapped.modules())
        self._fsdp2 = [module for module in modules if _is_a(module, "FSDPModule")]
        self._reshard()
        handles = [m._handle for m in modules if _is_a(m, "FullyShardedDataParallel") and m._handle]
        self._flat_params = [handle.flat_param for handle in handles]
        self._slots: list[Slot] = []
        self.weights = list(self._find(unwrap(wrapped).model))
        self._watch = Watch(modules, self._slots)
        self._flat_places = self._places_of_flat_params()

    def have_moved(self) -> bool:
        """Whether a module or a tensor has been replaced, added, cast, or given other memory."""
        self._reshard()
        try:
            return self._places_of_flat_params() != self._flat_places or self._watch.has_changed()
        except (AttributeError, KeyError, RuntimeError, TypeError):
            return True

    def _reshard(self) -> None:
        # After a forward pass with no backward, FSDP2 may have left gathered copies in place.
        for module in self._fsdp2:
            module.reshard()

    def _places_of_flat_params(self) -> list[Any]:
        return places([_flat_shard(flat) for flat in self._flat_params])

    def _find(self, model: torch.nn.Module) -> Iterator[LocalWeight]:
        flattened = dict(self._in_flat_params())
        for prefix, module in named_modules(model):
            own = flattened.get(id(module), {})
            yield from (replace(weight, name=prefix + key) for key, weight in own.items())
            for table in module._parameters, module._buffers:
                for key, tensor in dict.items(table):
                    is_state = tensor is not None and key not in module._non_persistent_buffers_set
                    if is_state and key not in own and key != "_flat_param":
                        yield self._weight(prefix + key, table, key, tensor)

    def _weight(self, name: str, table: Any, key: str, tensor: Any) -> LocalWeight:
        shape, local_of = tuple(tensor.shape), None
        if hasattr(tensor, "ds_tensor"):
            shape, local_of = tuple(tensor.ds_shape), _DS_TENSOR
            blocks = _zero3_blocks(name, tensor)
        elif hasattr(tensor, "_local_tensor"):
            local_of, blocks = _LOCAL_TENSOR, _dtensor_blocks(name, tensor)
        else:
            blocks = [Block(Box((0,) * len(shape), shape), 0, _strided.dense_strides(shape))]
        local = tensor if local_of is None else local_of(tensor)
        self._slots.append(Slot(table, key, local_of))
        return LocalWeight(name, shape, local, blocks, id(tensor), tensor.requires_grad)

    def _in_flat_params(self) -> Iterator[tuple[int, dict[str, LocalWeight]]]:
        """FSDP1 keeps a range of the concatenation of a unit's parameters. By their modules."""
        found: dict[int, dict[str, LocalWeight]] = {}
        for flat in self._flat_params:
            shard = _flat_shard(flat).detach()
            trained = [p.requires_grad for p in flat._params or [flat] * len(flat._shapes)]
            for index, (owner, part) in enumerate(
                zip(flat._param_infos, flat._shard_param_infos, strict=True)
            ):
                shape, count = tuple(flat._shapes[index]), part.numel_in_shard or 0
                local = shard.narrow(0, part.offset_in_shard or 0, count)
                blocks = _range_blocks(shape, part.intra_param_start_idx or 0, count)
                weight = LocalWeight("", shape, local, blocks, (id(flat), index), trained[index])
                found.setdefault(id(owner.module), {})[owner.param_name] = weight
            for tie in flat._shared_param_infos:
                first = found[id(tie.prim_module)][tie.prim_param_name]
                found.setdefault(id(tie.module), {})[tie.param_name] = first
        return iter(found.items())


def own_rows(weight: LocalWeight, rank: int, size: int) -> LocalWeight:
    """This rank's share of a weight that all ranks have whole."""
    if not weight.shape or weight.shape[0] < size or weight.local.shape != weight.shape:
        return weight
    start, end = (weight.shape[0] * r // size for r in (rank, rank + 1))
    box = Box((start,) + (0,) * (len(weight.shape) - 1), (end - start, *weight.shape[1:]))
    block = Block(box, 0, _strided.dense_strides(box.shape))
    return replace(weight, local=weight.local.detach()[start:end], blocks=[block])


_DS_TENSOR, _LOCAL_TENSOR = map(operator.attrgetter, ["ds_tensor", "_local_tensor"])


def _is_a(module: torch.nn.Module, name: str) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(fsdp, name, ()))


def _flat_shard(flat: Any) -> Any:
    return getattr(flat, "_local_shard", flat)  # It has that from the first forward pass on.


def _range_blocks(shape: Shape, start: int, count: int) -> list[Block]:
    strides = _strided.dense_strides(shape)
    boxes = _strided.boxes_of_range(shape, start, min(start + count, math.prod(shape)))
    return [Block(box, _strided.flat_index(box.offset, strides) - start, strides) for box in boxes]


def _zero3_blocks(name: str, parameter: Any) -> list[Block]:
    count = parameter.ds_tensor.ds_numel
    if parameter.ds_tensor.numel() != count:
        raise InvalidArgument(f"{name!r} is offloaded to NVMe; offload parameters to the CPU")
    rank = dist.get_rank(parameter.ds_process_group)
    return _range_blocks(tuple(parameter.ds_shape), rank * count, count)


def _dtensor_blocks(name: str, tensor: Any) -> list[Block]:
    try:
        boxes = _dtensor.local_boxes(tensor._spec, tensor._local_tensor)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name!r}: {error}") from None
    strides = _strided.dense_strides(tensor._local_tensor.shape)
    return [Block(box, _strided.flat_index(position, strides), strides) for box, position in boxes]
