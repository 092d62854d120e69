"""Turns a model's `source`, a folder or a hub id, into a folder on disk."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download

from batchwell.errors import ModelLoadError

_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*"]


def fetch(source: str, base: Path) -> Path:
    folder = base / Path(source).expanduser()
    if folder.is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise ModelLoadError(f"There is no folder {folder}, and {source!r} is not a hub id.")
    try:
        folder = _download(source, _FILES)
        if not any(folder.rglob("model*.safetensors")):
            folder = _download(source, [*_FILES, "*pytorch_model*.bin"])
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise ModelLoadError(
            f"There is no folder {folder}, and fetching {source!r} from the Hugging Face hub "
            f"failed: {cause} Check the name, and HF_TOKEN if the model is private."
        ) from None
    return folder


def _download(source: str, files: list[str]) -> Path:
    return Path(snapshot_download(source, allow_patterns=files, ignore_patterns=_OTHER_RUNTIMES))
