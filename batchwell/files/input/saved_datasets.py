"""A folder from `datasets`' `save_to_disk`. Its rows are in the shards that state.json lists."""

import posixpath
from typing import TypeVar

import msgspec

from batchwell.errors import InputError
from batchwell.storage.places import Place

_T = TypeVar("_T")
_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


class _Shard(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    shards: list[_Shard] = msgspec.field(name="_data_files")


class _Splits(msgspec.Struct):
    splits: list[str]


def with_shards(files: list[Place]) -> list[Place]:
    """The files, with each saved dataset's shards in place of all that its folder holds."""
    paths = {file.path for file in files}
    with_arrow = {posixpath.dirname(path) for path in paths if path.endswith(".arrow")}
    shards: dict[str, list[Place]] = {}
    for file in files:
        folder, name = posixpath.split(file.path)
        if name == _SPLITS:
            raise _has_splits(file)
        if name == _STATE and f"{folder}/{_INFO}" in paths:
            shards[folder] = _shards(file, paths)
    saved, found = tuple(f"{folder}/" for folder in shards), []
    for file in files:
        if file.path.startswith(saved):
            found += shards.pop(file.parent.path, [])
        # A cache of `datasets` has the description beside its shards, and no state.json.
        elif not (file.path.endswith(f"/{_INFO}") and file.parent.path in with_arrow):
            found.append(file)
    return found


def _shards(state: Place, paths: set[str]) -> list[Place]:
    shards = [state.parent / shard.filename for shard in _load(state, _State).shards]
    if not shards:
        raise InputError(f"{state.parent} is a dataset with no rows.")
    for shard in shards:
        if shard.path not in paths or not (shard.info() or {}).get("size"):
            raise InputError(f"{shard} is missing or empty, and {_STATE} lists it as a shard.")
    return shards


def _has_splits(file: Place) -> InputError:
    splits = _load(file, _Splits).splits
    example = "".join(f", as in {file.parent / split}" for split in splits[:1])
    return InputError(
        f"{file.parent} is a DatasetDict, with the splits {', '.join(splits)}. Name one{example}."
    )


def _load(file: Place, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(file.read(), type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{file} is damaged ({error}).") from None
