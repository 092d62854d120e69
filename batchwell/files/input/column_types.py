"""The types that --dtype and --infer-types give to the input's columns."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import cells, parsing, selection, tables
from batchwell.files.arrow.inference import Inference
from batchwell.files.input.source import RowSource
from batchwell.files.plan import DTYPES, Plan

_NAMES = {pa.type_for_alias(alias): name for name, alias in DTYPES.items()}
_SHOWN_CHARACTERS = 200
_SHOWN_COLUMNS = 30


class ColumnTypes:
    def __init__(self, plan: Plan, sample: pa.Table, is_used: Callable[[str], bool]) -> None:
        self._plan, self._is_used = plan, is_used
        self._given: dict[str, pa.DataType] = {}
        for text in plan.dtype:
            asked, _, name = text.rpartition("=")
            chosen = [column for _, column in selection.expand([asked], sample) if is_used(column)]
            self._given |= dict.fromkeys(chosen, pa.type_for_alias(DTYPES[name]))
        self._inferred: dict[str, pa.DataType] = {}
        self._with_gaps: set[str] = set()

    def infer(self, fragments: Iterable[pa.Table], source: RowSource) -> None:
        """From all of the job's rows, so that no later row and no later run can disagree."""
        found: dict[str, Inference] = defaultdict(Inference)
        for fragment in _limited(fragments, self._plan.limit):
            source.check()
            for name in filter(self._is_used, tables.users_columns(fragment)):
                if name not in self._given:
                    found[name].see(fragment[name])
        self._inferred = {name: each.kind for name, each in found.items() if each.kind is not None}
        self._with_gaps = {name for name, each in found.items() if each.has_gaps}
        by_kind = defaultdict(list)
        for name, kind in self._inferred.items():
            odd = found[name].obstacle
            by_kind[kind].append(f"{name} (it has {_shown(odd)})" if odd else name)
        chosen = [f"{_NAMES[kind]} for {listed(names)}" for kind, names in by_kind.items()]
        source.note(
            f"Inferred types: {'; '.join(chosen) or 'none, as no column is left with text'}."
        )

    def apply(self, fragment: pa.Table) -> pa.Table:
        """A row with a cell that does not fit gets a fault, which quotes the cell."""
        misfits: dict[int, list[str]] = defaultdict(list)
        for at, field in enumerate(fragment.schema if self._given or self._inferred else ()):
            is_inferred = cells.is_text(field.type) and field.name not in self._given
            kind = (self._inferred if is_inferred else self._given).get(field.name, field.type)
            if kind == field.type or (is_inferred and kind == pa.string()):
                continue
            try:
                texts = parsing.as_text(fragment[at], kind)
                values, places = parsing.parse(texts, kind)
            except pa.ArrowException as error:
                raise InputError(
                    f"Column {field.name!r} is {field.type}, and cannot be {_NAMES[kind]}: {error}."
                ) from None
            fragment = fragment.set_column(at, field.with_type(kind), values)
            for row, text in zip(places.tolist(), texts.take(places).to_pylist(), strict=True):
                misfits[row].append(
                    f"Column {field.name!r} has {_shown(text)}, which does not fit {_NAMES[kind]}."
                )
        return tables.with_faults(fragment, {row: " ".join(each) for row, each in misfits.items()})

    def for_model(self, name: str, column: pa.Array, is_alone: bool) -> pa.Array:
        """Numbers with NaN for a missing one, as with a null they would be sent as a list."""
        is_typed = self._plan.infer_types or name in self._given
        has_gaps = column.null_count or (name in self._with_gaps and not is_alone)
        if is_typed and has_gaps and (cells.is_number(column.type) or column.type == pa.bool_()):
            with suppress(pa.ArrowInvalid):  # A float would round one of its integers.
                floats = column if pa.types.is_floating(column.type) else column.cast(pa.float64())
                return floats.fill_null(float("nan"))
        return column

    def require_same(self, committed: pa.Schema) -> None:
        """Standard input may have more rows than an earlier run saw, and so other types."""
        for name in self._inferred.keys() & set(committed.names):
            then, now = committed.field(name).type, self._inferred[name]
            if then != now and then in _NAMES:
                raise InputError(
                    f"The rows that are done have column {name!r} as {_NAMES[then]}, and it is "
                    f"now {_NAMES[now]}. To start again, give --restart."
                )


def listed(names: Sequence[str]) -> str:
    more = len(names) - _SHOWN_COLUMNS
    return ", ".join(names[:_SHOWN_COLUMNS]) + (f" and {more:,} more" if more > 0 else "")


def _limited(fragments: Iterable[pa.Table], rows: int | None) -> Iterator[pa.Table]:
    for fragment in fragments:
        yield fragment[:rows]
        if rows is not None and (rows := rows - len(fragment)) <= 0:
            return


def _shown(text: str) -> str:
    return repr(text[:_SHOWN_CHARACTERS])
