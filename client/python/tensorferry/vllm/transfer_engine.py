"""The weight transfer backend "ferry".

The whole reload happens within `receive_weights`, and `start` and `finish` change nothing. So if
the process that drives an update dies between two calls, the weights are all old or all new.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.distributed.weight_transfer import base
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tensorferry.errors import Error, InvalidArgument, Unavailable
from tensorferry.vllm._receiver import Receiver
from tensorferry.vllm._staging import Request


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    """There is nothing to set up."""


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    model: str | None = None
    """Default: the one that the server started from."""
    version: int | None = None
    tag: str | None = None
    ignore: list[str] = field(default_factory=list)
    namespace: str | None = None
    id: str | None = None
    """Instead of the fields above: the id of an update that `Engines` has prepared."""


def _overheard(method: str) -> Callable[..., Any]:
    """Hooks a vLLM call that replaces or discards the weights without telling the engine."""

    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        getattr(wrapper.worker.weight_transfer_engine, "on_" + method)(*args, **kwargs)
        return getattr(wrapper.worker, method)(*args, **kwargs)

    return call


class FerryTransferEngine(base.WeightTransferEngine[InitInfo, UpdateInfo]):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, config: Any, *others: Any) -> None:
        super().__init__(config, *others)
        # Before 0.25, an engine is given only the parallel config.
        self._vllm_config = getattr(self, "vllm_config", None)
        self._is_asleep = False
        for method in "reload_weights", "sleep", "wake_up":
            setattr(WorkerWrapperBase, method, _overheard(method))

    def on_reload_weights(self, *_: Any, **__: Any) -> None:
        if (receiver := Receiver.find(self.model)) is not None:
            receiver.forget_weights()

    def on_sleep(self, *_: Any, **__: Any) -> None:
        self.on_reload_weights()
        self._is_asleep = True

    def on_wake_up(self, tags: list[str] | None = None) -> None:
        self._is_asleep &= tags is not None and "weights" not in tags

    def answer(self, vllm_config: Any, text: str) -> dict[str, Any]:
        """A call of `Engines`. Errors are returned, since vLLM's HTTP errors lose their kind."""
        self._vllm_config = vllm_config
        arguments = json.loads(text)
        call = arguments.pop("call")
        with set_current_vllm_config(vllm_config):
            if call == "confirm":  # With data parallelism, only an exception reaches the caller.
                return self._receiver().confirm(**arguments)
            try:
                if call not in ("prepare", "settle", "layout"):
                    raise InvalidArgument(f"there is no call {call!r}; use one release everywhere")
                if call == "prepare":
                    self._check_awake()
                return dict(getattr(self._receiver(), call)(**arguments))
            except Error as error:
                return {"error": str(error), "kind": type(error).__name__}

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, update_info: UpdateInfo, load_weights: Any = None) -> None:
        self._check_awake()
        receiver = self._receiver()
        with set_current_vllm_config(receiver.vllm_config):
            if update_info.id is not None:
                receiver.apply(update_info.id)
                return
            receiver.update(Request(*(getattr(update_info, key) for key in Request._fields)))

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def finish_weight_update(self) -> None:
        self._receiver().check_whole()

    def shutdown(self) -> None:
        if (receiver := Receiver.find(self.model)) is not None:
            receiver.close()

    @staticmethod
    def trainer_send_weights(iterator: Any, trainer_args: Any) -> None:
        """Abstract in older releases."""
        raise InvalidArgument("nothing is sent to vLLM; publish with tensorferry.torch.Publisher")

    def _check_awake(self) -> None:
        if self._is_asleep:
            raise Unavailable("the server is asleep; wake its weights, and update again")

    def _receiver(self) -> Receiver:
        return Receiver.of(self.model, self._vllm_config or get_current_vllm_config())
