"""Turns a model's `source` (a folder, a file, a sealed file or a hub id) into a path to load."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from batchwell.config import servers
from batchwell.errors import ModelLoadError
from batchwell.weights import hub, sealing


class Fetched(NamedTuple):
    path: Path
    revision: str


def load(source: str, base: Path, with_code: bool = False) -> Fetched:
    path = fetch(source, base, with_code)
    if not sealing.is_sealed(path):
        return Fetched(path, revision(path))
    if with_code:
        raise ModelLoadError("A sealed model cannot trust_remote_code, which is copied to disk.")
    return Fetched(sealing.unseal(path, sealing.key()), revision(path))


def fetch(source: str, base: Path, with_code: bool = False) -> Path:
    path = local(source, base)
    if path.exists():
        return path
    what = "file" if (is_gguf := servers.is_gguf(source)) else "folder"
    if not (hub.GGUF if is_gguf else hub.ID).fullmatch(source):
        raise ModelLoadError(f"There is no {what} {path}, and {source!r} is not a hub id.")
    try:
        return hub.download_gguf(source) if is_gguf else hub.download(source, with_code)
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise ModelLoadError(
            f"There is no {what} {path}, and fetching {source!r} from the Hugging Face hub "
            f"failed: {cause} Check the name, and HF_TOKEN if the model is private."
        ) from None


def task(source: str, fetched: Fetched) -> str | None:
    """The task that the model's card names."""
    is_from_hub = fetched.revision == fetched.path.name
    return hub.card_task(fetched.path, source if is_from_hub else None)


def local(source: str, base: Path) -> Path:
    return base / Path(source).expanduser()


def files(path: Path) -> list[Path]:
    """A model's files, without what git, Python and the hub keep beside them."""
    if path.suffix == ".gguf":
        return sorted(path.parent.glob(hub.shards(path.name)))
    return [
        file
        for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        if file.is_file()
        and not any(part.startswith((".", "__pycache__")) for part in file.relative_to(path).parts)
    ]


def revision(path: Path) -> str:
    """The hub's commit, after which its cache names the folder; or a digest of the files."""
    if path.parent.name == "snapshots" and re.fullmatch(r"[0-9a-f]{40}", path.name):
        return path.name
    if found := re.search(r"/snapshots/([0-9a-f]{40}/.+\.gguf)$", str(path)):
        return found[1]
    digest = hashlib.sha256()
    for each in files(path):
        with each.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"files-{digest.hexdigest()[:24]}"
