"""`--load-format ferry`: starts a model from its node's daemon, with no checkpoint."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader import BaseModelLoader

from tensorferry.errors import InvalidArgument

_SETTINGS = {"model", "version", "tag", "ignore", "namespace", "timeout"}


class FerryLoader(BaseModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._settings = load_config.model_loader_extra_config or {}
        if "model" not in self._settings or self._settings.keys() - _SETTINGS:
            raise InvalidArgument(
                f"--model-loader-extra-config is {self._settings}; give the published name, as in "
                '{"model": "policy"}, and any of version, tag, ignore, namespace and timeout'
            )

    def download_model(self, model_config: Any) -> None:
        """Does nothing, since the weights come from the daemon."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        from tensorferry.vllm._receiver import Receiver  # Only where it is switched on.

        Receiver.of(model, get_current_vllm_config()).start(**self._settings)

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **_: Any) -> None:
        """vLLM's `reload_weights`, as after a sleep that has discarded them."""
        from tensorferry.vllm._receiver import Receiver

        Receiver.of(model, vllm_config).reload()
