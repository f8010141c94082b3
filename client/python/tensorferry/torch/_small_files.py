"""The files that a model needs beside its weights and configs: its tokenizer, and any own code."""

import fnmatch
import os
import tempfile
from pathlib import Path
from typing import Any

from tensorferry._arguments import refusal

_TOKENIZER = (
    "added_tokens*",
    "additional_chat_templates/*",
    "chat_template*",
    "merges*",
    "special_tokens*",
    "tekken*",
    "tokeniz*",
    "vocab*",
    "*.model",
    "*.tiktoken",
)
_PROCESSOR = ("*processor_config.json",)


def collect(model: Any, tokenizer: Any) -> dict[str, bytes]:
    """With no tokenizer, the one in the folder that the model was loaded from."""
    patterns: tuple[str, ...] = _PROCESSOR if tokenizer is not None else _PROCESSOR + _TOKENIZER
    if getattr(getattr(model, "config", None), "auto_map", None):
        patterns += ("*.py",)
    revision = getattr(getattr(model, "config", None), "_commit_hash", None)
    source = _folder_of(getattr(model, "name_or_path", ""), revision)
    files = {} if source is None else _read(source, patterns)
    if hasattr(tokenizer, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files |= _read(Path(folder), ("*", "*/*"))
    elif tokenizer is not None:
        is_path = isinstance(tokenizer, str | os.PathLike)
        if not is_path or not (own := _read(Path(tokenizer), _PROCESSOR + _TOKENIZER)):
            raise refusal("tokenizer", tokenizer, "give a tokenizer, or a folder that has one")
        files |= own
    return files


def _folder_of(name: str, revision: str | None) -> Path | None:
    """A local folder, or one in the hub's cache. It downloads nothing."""
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # It is no name on the hub, but a folder that has gone.
        return None
    return Path(config).parent if isinstance(config, str) else None


def _read(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(paths)
        if not fnmatch.fnmatch(path.name, "*.safetensors*")
    }
