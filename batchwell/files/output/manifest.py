"""What made an output, and how much of it there is. While a job runs, this is its checkpoint."""

import operator
from typing import Any, Literal, Self

import msgspec
from msgspec.structs import astuple

from batchwell.data.formats import Format
from batchwell.errors import WireError
from batchwell.storage.places import Place

VERSION = 2
"""Only a checkpoint has 2, if its parts have columns that release 0.1 would take for the user's."""


class Input(msgspec.Struct):
    paths: list[str]
    fingerprint: str


class ModelVersion(msgspec.Struct, omit_defaults=True):
    name: str
    revision: str | None
    precisions: list[str]
    """There are several if the workers' devices differ."""
    kind: str | None = None

    def __str__(self) -> str:
        precision = f", {' and '.join(self.precisions)}" if self.precisions else ""
        return f"{self.name} (revision {self.revision}{precision})"


class Counts(msgspec.Struct):
    rows: int = 0
    failed: int = 0
    empty: int = 0
    truncated: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused: int = 0
    documents: int = 0
    """The input's rows, if they were split and so are fewer than `rows`."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(operator.add, astuple(self), astuple(other)))


class Manifest(msgspec.Struct, kw_only=True):
    version: int = 1
    batchwell: str
    job: str
    state: Literal["running", "written", "complete"] = "running"
    """In the state "written", the output is whole but has not been moved to its name."""
    input: Input
    model: ModelVersion
    options: dict[str, Any]
    counts: Counts
    inputs: list[str] = []
    """The columns that the model got, as --column takes them, once the output is whole."""
    outputs: list[str] = []
    """The columns that the model made, once the output is whole. Release 0.1 lists none."""
    position: list[str] | None = None
    """The key of the last committed row, if the input is Postgres."""

    def save(self, place: Place) -> None:
        place.put(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


_FORMAT = Format("manifest", VERSION, Manifest)


def load(place: Place) -> Manifest | None:
    if place.info() is None:
        return None
    advice = "To start again, give --restart."
    return _FORMAT.load(
        place.read(), lambda why: WireError(f"{place} is damaged ({why}). {advice}")
    )
