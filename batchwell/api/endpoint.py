"""A request to one of OpenAI's endpoints: the rows that it sends, and the answer made from them.

The gateway's route and a line of a batch go through the same class, and so answer alike.
"""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from batchwell.api.refusals import FieldNames, wrong
from batchwell.data.batches import Batch

ModelName = Annotated[
    Annotated[str, Meta(max_length=256)] | None, Meta(description="Default: the default model.")
]


class Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """Each method raises a `Refusal` for what is wrong."""

    path: ClassVar[str]
    field_names: ClassVar[FieldNames]

    model: ModelName = None

    @classmethod
    def params(cls, model: str, kind: str | None) -> dict[str, Any]:
        """The model's parameters. They are the same for every request, so that all run together."""
        raise NotImplementedError

    def rows(self) -> list[Any]:
        """At least one."""
        raise NotImplementedError

    def response(self, model: str, kind: str | None, outputs: Batch) -> Any:
        """The answer's body, from an output for each row. Its `usage` counts the tokens."""
        raise NotImplementedError


def texts_or_ids(given: str | list[Any], field: str) -> list[Any]:
    """OpenAI's form for one input or several, each of which is a text or a list of token ids."""
    if isinstance(given, str):
        return [given]
    if len(set(map(type, given))) > 1:
        raise wrong(field, "a list must be all texts, all token ids, or all lists of ids.")
    return [given] if isinstance(given[0], int) else given
