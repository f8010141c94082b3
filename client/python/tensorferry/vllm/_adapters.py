"""vLLM loads a LoRA adapter only from a folder, so each node gets one for each version."""

import atexit
import json
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from tensorferry.errors import PermissionDenied
from tensorferry.vllm._staging import Request

Key = tuple[str | None, str | None]  # A namespace and a model.


class AdapterFolders:
    """The served adapter's folder stays, since vLLM reads it again after an eviction."""

    def __init__(self) -> None:
        self._folders: dict[Key, list[Path]] = {}
        atexit.register(self._remove_all)

    def write(
        self, request: Request, id: str, config: Any, tensors: dict[str, torch.Tensor]
    ) -> None:
        """The path depends only on the update's id, since vLLM gives all workers the same one."""
        folder = Path(tempfile.gettempdir(), f"ferry-adapter-{uuid.UUID(id).hex}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionDenied(f"{folder} is another user's; set TMPDIR to a private folder")
        self._folders.setdefault((request.namespace, request.model), []).append(folder)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Other workers write there too.
            Path(scratch, "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
            own = {name: tensor.clone() for name, tensor in tensors.items()}
            save_file(own, Path(scratch, "adapter_model.safetensors"))
            for file in Path(scratch).iterdir():
                file.replace(folder / file.name)

    def newest(self, request: Request) -> str:
        return str(self._folders[request.namespace, request.model][-1])

    def keys(self) -> list[Key]:
        return list(self._folders)

    def remove_older(self, request: Request) -> None:
        folders = self._folders[request.namespace, request.model]
        while len(folders) > 1:
            shutil.rmtree(folders.pop(0), ignore_errors=True)

    def remove(self, key: Key) -> None:
        for folder in self._folders.pop(key):
            shutil.rmtree(folder, ignore_errors=True)

    def _remove_all(self) -> None:
        for key in self.keys():
            self.remove(key)
