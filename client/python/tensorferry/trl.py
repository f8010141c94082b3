"""TRL's GRPOTrainer, with Tensorferry in place of its NCCL weight sync. See docs/trainers.md."""

import logging
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import requests
import trl
from accelerate.utils import gather_object
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import grpo_trainer

from tensorferry._arguments import DTypeLike
from tensorferry.errors import InvalidArgument, NotFound, Timeout, Unavailable
from tensorferry.torch import Publisher
from tensorferry.vllm import Engines

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class GRPOTrainer(trl.GRPOTrainer):
    """Give it `use_vllm=True` and `vllm_mode="server"`. It outlives a restart of the server."""

    def __init__(
        self,
        *args: Any,
        ferry_model: str = "policy",
        ferry_dtype: DTypeLike = None,
        ferry_merge: bool = True,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            ferry_model: The name to publish under.
            ferry_dtype: As in `Publisher`.
            ferry_merge: With False, only a PEFT model's adapter travels, and vLLM serves that.
        """

        def generation(**settings: Any) -> _Generation:
            options = {"name": ferry_model, "dtype": ferry_dtype, "merge": ferry_merge}
            return _Generation(self, options, **settings)

        # TRL has no registry, and its own class would open NCCL as it is made.
        with mock.patch.object(grpo_trainer, "VLLMGeneration", generation):
            super().__init__(*args, **kwargs)
        if not self.use_vllm:
            raise InvalidArgument('use_vllm is False; give use_vllm=True and vllm_mode="server"')


class _Generation(VLLMGeneration):
    def __init__(self, trainer: Any, options: dict[str, Any], **settings: Any) -> None:
        self._trainer, self._options = trainer, options
        self._publisher: Publisher | None = None
        self._step = 0
        super().__init__(**settings)

    def _init_vllm(self) -> None:
        if self.mode != "server":
            raise InvalidArgument(f'vllm_mode is {self.mode!r}; give "server"')
        is_adapter = hasattr(self.model, "peft_config") and not self._options["merge"]
        if not is_adapter:
            self._publish_first_version()
        if self.accelerator.is_main_process:
            url = self.server_base_url or f"http://{self.server_host}:{self.server_port}"
            self.vllm_client = VLLMClient(base_url=url, connection_timeout=self.server_timeout)
            if is_adapter:
                self.vllm_client.model = self._options["name"]
            self._engines = Engines([url], self._options["name"])
            generate = self.vllm_client.generate
            self.vllm_client.generate = lambda **request: self._with_weights(generate, request)
        self.accelerator.wait_for_everyone()

    def _publish_first_version(self) -> None:
        """Publishes now: a server with `--load-format ferry` answers only once it has a version.

        The trainer has not spread the model yet, so only the main process is sure to have values.
        """
        is_sharded = any(
            hasattr(parameter, "ds_tensor") or hasattr(parameter, "_local_tensor")
            for parameter in self.model.parameters()
        )
        if is_sharded or self.accelerator.is_main_process:
            with Publisher(self.model, alone=not is_sharded, **self._options) as publisher:
                is_new = not publisher.client.versions(self._options["name"])
                if is_sharded:
                    is_new = all(gather_object([is_new]))
                if is_new:
                    publisher.publish(0).wait()

    def sync_weights(self) -> None:
        if self._publisher is None:
            self._publisher = Publisher(
                self._trainer.model_wrapped, tokenizer=self.processing_class, **self._options
            )
        self._step = self._trainer.state.global_step
        self._publisher.publish(self._step).wait()

    def _with_weights(self, generate: Callable[..., Any], request: dict[str, Any]) -> Any:
        """Generates from this step's weights, waiting for a server that has died to come back."""
        deadline = None
        while True:
            try:
                self._engines.update(self._step)
                result = generate(**request)
                # TRL's client retries by itself, and may have reached a server that had restarted.
                (served,) = self._engines.update(self._step).served.values()
                if served.paused_seconds == 0:
                    return result
            except (NotFound, Timeout, Unavailable, requests.RequestException) as error:
                if deadline is None:
                    logger.warning("waiting up to %g s for vLLM: %s", self.server_timeout, error)
                deadline = deadline or time.monotonic() + self.server_timeout
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_SECONDS)
