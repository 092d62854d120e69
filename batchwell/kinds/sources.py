"""Turns a model's `source`, a folder or a hub id, into a folder on disk."""

import hashlib
import re
from pathlib import Path

from huggingface_hub import snapshot_download

from batchwell.errors import ModelLoadError

_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]
_WITH_OLD_WEIGHTS = [*_FILES, "*pytorch_model*.bin"]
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
            folder = _download(source, _WITH_OLD_WEIGHTS)
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise ModelLoadError(
            f"There is no folder {folder}, and fetching {source!r} from the Hugging Face hub "
            f"failed: {cause} Check the name, and HF_TOKEN if the model is private."
        ) from None
    return folder


def revision(folder: Path) -> str:
    """The hub's commit, after which its cache names the folder; or a digest of the files."""
    if folder.parent.name == "snapshots" and re.fullmatch(r"[0-9a-f]{40}", folder.name):
        return folder.name
    digest = hashlib.sha256()
    for path in sorted(path for files in _WITH_OLD_WEIGHTS for path in folder.rglob(files)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"files-{digest.hexdigest()[:24]}"


def _download(source: str, files: list[str]) -> Path:
    return Path(snapshot_download(source, allow_patterns=files, ignore_patterns=_OTHER_RUNTIMES))
