"""One option's value for many columns: `a,b` is a list, `*` is the rest, and `-a` leaves one out.

A value that is a column's name, or NAME=COLUMN, always means that column.
"""

from collections.abc import Sequence

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import columns, tables
from batchwell.files.arrow.columns import find, is_asked, key

ALL, WITHOUT = "*", "-"


def items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()] or [text]


def is_list(text: str, names: Sequence[str]) -> bool:
    is_plain = "," not in text and text != ALL and not text.startswith(WITHOUT)
    return not (is_plain or is_asked(text, names))


def mentioned(text: str) -> list[str]:
    """The names that a header must have, if this is a list. No input is renamed in one."""
    if "=" in text:
        return [text]
    return [item.removeprefix(WITHOUT) for item in items(text) if item != ALL]


def reach(asked: Sequence[str], names: Sequence[str]) -> list[str]:
    """The columns that `asked` may mean, among some of the input's."""
    listed = [item for text in asked if is_list(text, names) for item in items(text)]
    if any(item == ALL or item.startswith(WITHOUT) for item in listed):
        return list(names)
    keys = {key(part) for text in (*asked, *listed) for part in (text, text.split("=", 1)[-1])}
    return [name for name in names if key(name) in keys]


def expand(asked: Sequence[str], sample: pa.Table) -> list[tuple[str, str]]:
    """Each input's name and column, in the order asked. `*` keeps the order of the input."""
    names = tables.users_columns(sample)
    chosen: list[tuple[str, str] | None] = []
    dropped: set[str] = set()
    for text in asked:
        if not is_list(text, names):
            chosen.append(columns.named(text, names))
            continue
        for item in items(text):
            if item == ALL:
                chosen.append(None)
            elif item.startswith(WITHOUT) and not is_asked(item, names):
                dropped.add(find(item.removeprefix(WITHOUT), names))
            else:
                chosen.append((item, find(item, names)))
    taken = {pair[1] for pair in chosen if pair}
    taken |= {field.name for field in sample.schema if field.metadata == tables.INDEX}
    rest = [(name, name) for name in names if name not in taken]
    found = [pair for each in chosen or [None] for pair in ([each] if each else rest)]
    if not (found := [pair for pair in found if pair[1] not in dropped]):
        raise InputError(f"{','.join(asked)!r} leaves none of the columns {names[:100]}.")
    return found


def inputs(asked: Sequence[str], sample: pa.Table) -> dict[str | None, str]:
    """The column for each of the model's inputs. A lone column need have no name."""
    names = tables.users_columns(sample)
    if not asked:
        return {None: columns.only_plausible(sample, names)}
    pairs = expand(asked, sample)
    if len(asked) == 1 and pairs[0][0] == asked[0] and not is_list(asked[0], names):
        return {None: pairs[0][1]}
    found: dict[str | None, str] = {}
    for name, column in pairs:
        if name in found:
            raise InputError(f"--column gives the input {name!r} twice.")
        found[name] = column
    return found
