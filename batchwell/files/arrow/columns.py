"""Which of the input's columns a name means, and which one feeds the model if none is named."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from batchwell.errors import InputError, suggest
from batchwell.files.arrow import cells, tables

_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 200
# Two words in a row, or a script that puts no spaces between them.
_PROSE = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]{2}")
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/+%$€£eETZ-]*\d[\d\s.,:/+%$€£Z-]*")


def key(name: str) -> str:
    """Equal for names that differ only in letter case or spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Spellings:
    """Names with one `key` are one column, unless a row has had both."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        """Each column so far, in its first spelling."""
        self._first: dict[str, str] = {}

    def changes(
        self, names: Iterable[str], share_a_row: Callable[[str, str], bool] = lambda *_: True
    ) -> dict[str, str]:
        """The column to which each of these names belongs, where that is spelled otherwise."""
        names, changes = dict.fromkeys(names), {}
        merged: dict[str, list[str]] = {}
        for name in names:
            if name in self.names:
                continue
            first = self._first.setdefault(key(name), name)
            rivals = merged.setdefault(first, [first] if first in names else [])
            if first == name or any(share_a_row(name, rival) for rival in rivals):
                self.names[name] = None
            else:
                changes[name] = first
                rivals.append(name)
        return changes


def is_number_or_date(cell: str) -> bool:
    return len(cell) < 40 and bool(_NUMBER_OR_DATE.fullmatch(cell))


def is_asked(asked: str, names: Sequence[str]) -> bool:
    """Whether COLUMN or NAME=COLUMN means one of the names."""
    return not {key(asked), key(asked.partition("=")[2] or asked)}.isdisjoint(map(key, names))


def find(asked: str, names: Sequence[str]) -> str:
    found = [asked] if asked in names else [name for name in names if key(name) == key(asked)]
    if not found:
        raise InputError(f"There is no column {asked!r}. {suggest(asked, names[:100])}")
    if len(found) > 1:
        raise InputError(f"{asked!r} could be any of {found}. Spell it exactly.")
    return found[0]


def named(asked: str, names: Sequence[str]) -> tuple[str, str]:
    """The input's name and its column, for COLUMN or NAME=COLUMN."""
    name, _, column = asked.partition("=")
    if not column or key(asked) in map(key, names):
        name = column = asked
    return name, find(column, names)


def only_plausible(sample: pa.Table, names: list[str]) -> str:
    ranks = {name: _rank(cells.plain(sample[name][:_SAMPLE_ROWS])) for name in names}
    ranks |= {name: 2 for name in names if key(name) == "text"}  # Even if its first rows are empty.
    ranks |= {field.name: -1 for field in sample.schema if field.metadata == tables.INDEX}
    best = [name for name in names if ranks[name] == max(ranks.values())]
    if len(best) > 1:
        raise InputError(
            f"More than one column could feed the model: {', '.join(map(repr, best[:50]))}. "
            f"Name one with --column. The input has: {', '.join(names[:100])}."
        )
    return best[0]


def _rank(sample: pa.Array) -> int:
    """2 for prose, 1 for other words, lists and bytes, and 0 for numbers, dates and nothing."""
    if not (cells.is_text(sample.type) or sample.type == cells.JSON):
        return int(sample.type.num_fields > 0 or cells.is_bytes(sample.type))
    texts = [v[:_SAMPLE_CHARACTERS] for v in cells.values(sample) if isinstance(v, str)]
    words = [text for text in texts if text.strip() and not is_number_or_date(text)]
    if not words:
        return 0
    return 2 if 5 * len(list(filter(_PROSE.search, words))) >= len(words) else 1
