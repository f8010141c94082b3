"""The files that a model needs beside its weights and configs: its tokenizer, and any own code."""

import fnmatch
import tempfile
from pathlib import Path
from typing import Any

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
    source = _folder_of(getattr(model, "name_or_path", ""))
    files = {} if source is None else _read(source, patterns)
    if hasattr(tokenizer, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files |= _read(Path(folder), ("*", "*/*"))
    return files


def _folder_of(name: str) -> Path | None:
    """A local folder, or one in the hub's cache. It downloads nothing."""
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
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
