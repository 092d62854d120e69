"""OpenAI's lists. Ids sort by age, so a cursor still works once its own item has been deleted."""

from collections.abc import Callable
from typing import Annotated, Generic, Literal, Protocol, TypeVar

import msgspec
from msgspec import Meta

from batchwell.api.refusals import wrong
from batchwell.batch_api import records

After = Annotated[str, Meta(description="The id of the last item of the page before.")]


class _Item(Protocol):
    id: str


T = TypeVar("T", bound=_Item)


class Page(msgspec.Struct, Generic[T], kw_only=True):
    object: Literal["list"] = "list"
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool


def following(ids: list[str], after: str, prefix: str, is_newest_first: bool) -> list[str]:
    if after and not records.is_id(after, prefix):
        raise wrong("after", "it must be the id of an item of this list.")
    if is_newest_first:
        return [id for id in reversed(ids) if not after or id < after]
    return [id for id in ids if id > after]


def page(ids: list[str], limit: int, read: Callable[[list[str]], list[T]]) -> Page[T]:
    """`read` may leave items out. No more are read than the page is likely to need."""
    found: list[T] = []
    start, step = 0, limit + 1
    while start < len(ids) and len(found) <= limit:
        found += read(ids[start : start + step])
        start, step = start + step, 2 * step
    data = found[:limit]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return Page(data=data, first_id=first, last_id=last, has_more=len(found) > limit)
