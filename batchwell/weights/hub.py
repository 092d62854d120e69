"""Downloads from the Hugging Face hub the files that a model needs, and no other runtime's."""

import glob
import logging
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from batchwell.system import stages

logger = logging.getLogger("batchwell")

_NAME = r"\w[\w.-]*"
ID = re.compile(rf"{_NAME}(/{_NAME})?(@{_NAME}(/{_NAME})*)?")
"""A repository, and after an @ the commit, tag or branch that it is pinned to."""
GGUF = re.compile(rf"({_NAME}/{_NAME})/((?:{_NAME}/)*{_NAME}\.(?i:gguf))(?:@([\w./-]+))?")
"""A repository, a file in it, and the revision."""

_TOKENIZERS = ["*.txt", "*.model", "*.spm", "*.codes", "*.tokenizer", "*.tiktoken"]
_TEMPLATES = "*.jinja"
_CARD = "README.md"
_FILES = ["*.json", "*.safetensors", *_TOKENIZERS]
_OLD_WEIGHTS = "*pytorch_model*.bin"
# The name of a module's weights as safetensors, and their name as a .bin file.
_OLD_NAMES = {"model": "pytorch_model", "diffusion_pytorch_model": "diffusion_pytorch_model"}
_OTHER_RUNTIMES = ["onnx/*", "openvino/*"]
_ANNOUNCE_EVERY_S = 5.0


def download(id: str, with_code: bool) -> Path:
    # Slow to import, and most sources are here.
    from huggingface_hub.errors import LocalEntryNotFoundError

    wanted = [*_FILES, *["*.py"] * with_code]
    with suppress(LocalEntryNotFoundError):
        return _download(id, [*wanted, _TEMPLATES])
    folder = _download(id, wanted)  # Release 0.1 cached no template.
    logger.warning(
        "Warning: the hub cannot be reached, and the cache lacks the chat template of %s. An "
        "embedder or reranker that uses it gives other answers until it is loaded once online.",
        id,
    )
    return folder


def download_gguf(id: str) -> Path:
    """One file of a repository, which may hold the same model at twenty sizes."""
    from huggingface_hub import snapshot_download

    repository, name, revision = next(GGUF.finditer(id)).groups()
    folder = snapshot_download(
        repository, revision=revision, allow_patterns=[shards(name)], tqdm_class=_announcer()
    )
    if not (file := Path(folder, name)).exists():
        raise FileNotFoundError(f"{repository} has no file {name}.")
    return file


def shards(name: str) -> str:
    """A pattern for a GGUF file and, if the model is split, the files that follow it."""
    return re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-?????", glob.escape(name))


def card_task(folder: Path, id: str | None) -> str | None:
    """A card is only a hint, so one that is missing, out of reach or malformed names no task."""
    from huggingface_hub import hf_hub_download, metadata_load

    with suppress(Exception):
        if id and ID.fullmatch(id) and not (folder / _CARD).exists():
            hf_hub_download(id.partition("@")[0], _CARD, revision=folder.name)
        return str((metadata_load(folder / _CARD) or {})["pipeline_tag"])
    return None


def _download(id: str, wanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = id.partition("@")
    snapshot = partial(snapshot_download, repository, tqdm_class=_announcer())
    folder = Path(
        snapshot(revision=revision or None, allow_patterns=wanted, ignore_patterns=_OTHER_RUNTIMES)
    )
    # The folder is named after the commit, which is asked for in case the branch has moved on.
    snapshot(
        revision=folder.name,
        allow_patterns=[*wanted, _OLD_WEIGHTS],
        ignore_patterns=[*_OTHER_RUNTIMES, *_superseded(folder)],
    )
    return folder


def _announcer() -> Any:
    """A progress bar that draws nothing, and announces how many bytes have come."""
    from huggingface_hub.utils.tqdm import tqdm

    class Announcer(tqdm):
        said_at = float("-inf")

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            self.counts_bytes = options.get("name") == "huggingface_hub.snapshot_download"

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.counts_bytes and time.monotonic() - self.said_at > _ANNOUNCE_EVERY_S:
                self.said_at, mb = time.monotonic(), round(self.n / 1e6)
                stages.announce(f"downloading, {mb:,} MB so far" if mb else "downloading")

    return Announcer


def _superseded(folder: Path) -> Iterator[str]:
    """Patterns for the .bin weights of each module that has safetensors, whole or in shards."""
    for file in folder.rglob("*.safetensors"):
        if name := _OLD_NAMES.get(file.stem.partition("-")[0]):
            yield glob.escape(str(file.relative_to(folder).with_name(name))) + "*.bin"
