"""The columns that a model's outputs make."""

from collections.abc import Collection, Iterable, Mapping
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from batchwell.errors import InputError
from batchwell.files.arrow import cells, columns
from batchwell.files.arrow.tables import ANSWER, OUTPUT, TRUNCATED, users_columns
from batchwell.files.plan import Plan


def laid_out(table: pa.Table, plan: Plan) -> pa.Table:
    """A job's rows as its output has them."""
    kept = {name: table[name] for name in users_columns(table)}
    return pa.table(kept | added(table, plan, kept))


def added(table: pa.Table, plan: Plan, kept: Collection[str]) -> dict[str, pa.Array]:
    """The columns that follow the input's. None may clash with one in `kept`."""
    found = outputs(table, plan.output_column, kept)
    if name := plan.truncated_column:
        if columns.key(name) in map(columns.key, [*kept, *found]):
            raise InputError(
                f"There is a column {name!r} already. Name another --truncated-column."
            )
        found[name] = cells.plain(table[TRUNCATED])
    return found


def outputs(table: pa.Table, name: str, kept: Iterable[str] = ()) -> dict[str, pa.Array]:
    """The model's output, or a column for each of its names."""
    output, details = split(table)
    fields = _fields(output)
    for field in fields.keys() & details.keys():
        raise InputError(f"The answer has a field {field!r}, and so have its details. Rename it.")
    found = {} if pa.types.is_struct(output.type) else {name: output}
    found |= {f"{name}_{field}": column for field, column in (fields | details).items()}
    taken = set(map(columns.key, kept))
    for name in found:
        if columns.key(name) in taken:
            raise InputError(
                f"The input has a column {name!r} too. Name the model's with --output-column."
            )
    return found


def split(table: pa.Table) -> tuple[pa.Array, dict[str, pa.Array]]:
    """The model's output, and the details that were asked for beside a language model's answer."""
    output = cells.plain(table[OUTPUT])
    fields = _fields(output)
    return (fields.pop(ANSWER), fields) if ANSWER in fields else (output, {})


def joined(found: Mapping[str, pa.Array], name: str, expected: pa.DataType) -> pa.Array:
    """The reverse of `outputs`. `expected` is the type of `OUTPUT`, as far as that is known."""
    fields = {
        each.removeprefix(f"{name}_"): cells.plain(found[each]) for each in found if each != name
    }
    has_details = pa.types.is_struct(expected) and ANSWER in expected.names
    details = {each: fields.pop(each) for each in expected.names[1:]} if has_details else {}
    output = cells.plain(found[name]) if name in found else _struct(fields)
    return _struct({ANSWER: output} | details) if details else output


def _struct(fields: dict[str, pa.Array]) -> pa.Array:
    """A row in which every field is null has no output."""
    is_null = reduce(pc.and_, (field.is_null() for field in fields.values()))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=is_null)


def _fields(column: pa.Array) -> dict[str, pa.Array]:
    if not pa.types.is_struct(column.type):
        return {}
    return dict(zip(column.type.names, column.flatten(), strict=True))
