"""Publishes a model as its trainer holds it. docs/trainers.md is the manual."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from tensorferry import _arguments
from tensorferry._arguments import DTypeLike, Seconds, refusal
from tensorferry._state_dict import BoundState
from tensorferry.client import Client, connect
from tensorferry.errors import InvalidArgument
from tensorferry.task import Task
from tensorferry.torch import _checkpoint_names, _local_weights, _lora, _small_files
from tensorferry.torch._stream import Stream, StreamShare
from tensorferry.versions import Version


class Publisher:
    """Publishes each rank's own shards, under the names of the model's checkpoint.

    Making one is a collective call of torch.distributed's default group, if there is one.

    Attributes:
        client: Its connection, for calls such as `tag` and `wait_for_readers`.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        name: str,
        dtype: DTypeLike = None,
        *,
        client: Client | None = None,
        keep: int = 2,
        tokenizer: Any = None,
        merge: bool = False,
        per_rank: Iterable[str] = (),
        device: str = "cpu",
        timeout: Seconds = 600.0,
        alone: bool = False,
    ) -> None:
        """
        Args:
            model: Plain, or under DDP, FSDP1, FSDP2, tensor parallelism, ZeRO-3, torch.compile or
                PEFT. None if `publish` is always given its tensors.
            name: What readers fetch it by.
            dtype: As in `Client.publish`, except for what the model keeps in float32.
            client: Default: a connection of its own.
            tokenizer: Or a processor, or a folder with one. Each version carries its files, as they
                are now, for `ferry export`. Default: the folder that the model came from.
            merge: Publish a PEFT model's weights with its adapters added, and not the adapter.
            alone: This process publishes the whole model, with no other rank.

        `keep`, `per_rank`, `device` and `timeout` are those of `Client.publish`.
        """
        if not isinstance(model, torch.nn.Module | None):
            raise refusal(
                "model", model, "give a module, or None and a stream to publish(tensors=)"
            )
        self._model, self._name, self._dtype = model, _arguments.text("name", name), dtype
        self._tokenizer, self._merge = tokenizer, merge
        self._group = dist.group.WORLD if dist.is_initialized() and not alone else None
        self._rank, self._size, run = 0, 1, [f"run-{uuid.uuid4().hex}"]
        if self._group is not None:
            self._rank, self._size = dist.get_rank(), dist.get_world_size()
            dist.broadcast_object_list(run, src=0)
        per_rank = per_rank if isinstance(per_rank, str) else list(per_rank)
        self._options: dict[str, Any] = dict(
            run=run[0], keep=keep, per_rank=per_rank, device=device, timeout=timeout
        )
        if self._rank == 0:
            inner = None if model is None else _local_weights.unwrap(model).model
            self._options["files"] = _small_files.collect(inner, tokenizer)
        self._binding: _Binding | None = None
        self._stream = StreamShare(self._rank, self._size)
        self._owns_client = client is None
        self.client = connect() if client is None else client

    def publish(
        self,
        version: int,
        tensors: Stream | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Task[Version]:
        """Copies this rank's shards, and returns. The task gives the `Version` once it commits.

        Args:
            version: A label, such as the step.
            tensors: In place of the model's weights, (name, tensor) under the checkpoint's names.
                Of a whole tensor, which all ranks must then be given, each keeps only its share.
            metadata: Further entries for the version's metadata.
        """
        options = dict(self._options, rank=self._rank, size=self._size, dtype=self._dtype)
        model = None if self._model is None else _local_weights.unwrap(self._model).model
        state: Mapping[str, Any]
        if tensors is not None:
            state, attached = self._stream.collect(tensors), self._describe(model)
            kept = _checkpoint_names.float32_patterns(model, [])
        else:
            binding = self._bind()
            state, kept, options["layout"] = binding.state, binding.float32, binding.layout
            attached = binding.metadata
            if "adapter_config" not in attached:
                attached = attached | self._describe(model)
        if self._dtype is not None:
            own = self._dtype if isinstance(self._dtype, Mapping) else {"*": self._dtype}
            options["dtype"] = dict.fromkeys(kept) | dict(own)
        options["metadata"] = attached | dict(metadata or {}) if self._rank == 0 else None
        return self.client.publish(self._name, state, version, **options)

    def close(self) -> None:
        """Closes its own client. The versions stay."""
        self._binding = None
        if self._owns_client:
            self.client.close()

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _bind(self) -> _Binding:
        if self._model is None:
            raise InvalidArgument("this Publisher has no model; give publish its tensors")
        binding, self._binding = self._binding, None
        if binding is None or binding.is_stale():
            binding = _Binding(self._model, self._merge, self._group, self._rank, self._size)
        if binding.merger is not None:
            binding.merger.merge()
        self._binding = binding
        return binding

    def _describe(self, model: Any) -> dict[str, Any]:
        """Each time, since a trainer may change a config, as it does for a new EOS token."""
        if self._rank != 0:
            return {}
        attached = {}
        for key in "config", "generation_config":
            config: Any = getattr(model, key, None)
            if hasattr(config, "to_json_string"):
                attached[key] = json.loads(config.to_json_string(use_diff=key != "config"))
        if "config" in attached:
            attached["config"]["architectures"] = _architectures(model)
        dtype = self._dtype.get("*") if isinstance(self._dtype, Mapping) else self._dtype
        if "config" in attached and dtype is not None:
            attached["config"]["dtype"] = _arguments.dtype(dtype).name
        if self._tokenizer is not None:
            keys = "name_or_path", "chat_template"
            attached["tokenizer"] = {key: getattr(self._tokenizer, key, None) for key in keys}
        return attached


class _Binding:
    """All that can be worked out once, for as long as the model's tensors stay where they are."""

    def __init__(self, wrapped: Any, merge: bool, group: Any, rank: int, size: int) -> None:
        model, is_replicated = _local_weights.unwrap(wrapped)
        self._found = _local_weights.ModelWeights(wrapped)
        # Held here, they would keep a model's old memory when the trainer offloads it.
        weights, self._found.weights = self._found.weights, []
        self._model, self._adapters = model, _lora.state_of(model)
        self.merger = None
        self.metadata: dict[str, Any] = {}
        if _lora.has_adapter(model) and not merge:
            weights, self.metadata["adapter_config"] = _lora.adapter_alone(model, weights)
            model = None
        elif _lora.has_adapter(model):
            self.merger = _lora.Merger(model, weights, group)
            weights, self.metadata["merged_adapters"] = self.merger.weights, self.merger.adapters
        weights = _checkpoint_names.saved_weights(model, weights)
        for weight in weights:
            _check_has_values(weight)
        if is_replicated and group is not None:
            weights = [
                _local_weights.own_rows(w, rank, size) if w.is_trained else w for w in weights
            ]
        self.float32 = _checkpoint_names.float32_patterns(model, weights)
        self.layout = _checkpoint_names.checkpoint_layout(model, weights, rank, size)
        needed = self.layout.buffers(rank)
        self.state = BoundState({w.name: w.local for w in weights if w.name in needed})

    def is_stale(self) -> bool:
        return self._found.have_moved() or _lora.state_of(self._model) != self._adapters


def _architectures(model: Any) -> list[str]:
    """vLLM finds a model by them. The config has those of the checkpoint that it started from."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    classes = [kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP")]
    for kind in classes:
        if kind.__module__.startswith(("transformers.models.", "transformers_modules.")):
            return [kind.__name__] if "PreTrained" not in kind.__name__ else [classes[0].__name__]
    return list(getattr(model.config, "architectures", None) or [classes[0].__name__])


def _check_has_values(weight: _local_weights.LocalWeight) -> None:
    if weight.local.is_meta:
        raise InvalidArgument(f"{weight.name!r} is on the meta device; load it before publishing")
    if hasattr(weight.local, "quant_state") or hasattr(weight.local, "SCB"):
        raise InvalidArgument(
            f"{weight.name!r} is quantized by bitsandbytes, which engines cannot take from here; "
            "publish its LoRA adapter, or an unquantized model"
        )
