"""Cuts a job's input into sections, and picks out the model's inputs from each."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import casting, cells, columns, inference, selection, tables
from batchwell.files.input import sendable
from batchwell.files.input.column_types import ColumnTypes, listed
from batchwell.files.input.file_rows import FileRows
from batchwell.files.input.prompt import Prompt
from batchwell.files.input.section import Inputs, Section
from batchwell.files.input.source import RowSource
from batchwell.files.input.spool import Spool
from batchwell.files.plan import STDIN, Plan

_ROWS_TO_JUDGE = 200


class Feed:
    def __init__(self, source: RowSource, plan: Plan, fills_prompt: bool = True) -> None:
        """Unless it `fills_prompt`, a prompt's one column is the lone input, as it stands."""
        self._source, self._plan = source, plan
        has_paths = plan.paths or plan.by_reference or source.has_file_rows
        self._reads_files = has_paths and not plan.by_reference
        self._files = FileRows(source.folder, plan, source.roots)
        self._open = ExitStack()
        self._fragments: Iterator[pa.Table] = self._open.enter_context(closing(source.fragments()))
        self._held = pa.table({})
        self._left_out: set[str] = set()
        self.next_row = 0
        try:
            sample = self._sample()
            names = tables.users_columns(sample)
            self._prompt = Prompt(plan, names, source.has_file_rows) if plan.prompt else None
            if self._prompt:
                self.inputs, self._paths = self._prompt.inputs, self._prompt.path_columns
                if not fills_prompt:
                    (column,) = self.inputs.values()
                    self.inputs, self._prompt = {None: column}, None
            else:
                self.inputs = selection.inputs(plan.column, sample)
                self._paths = set(self.inputs.values() if has_paths else ())
            self._kept = plan.keep and [columns.find(name, names) for name in plan.keep]
            self._types = ColumnTypes(plan, sample, self._may_be_typed)
            if plan.infer_types:
                self._infer_types()
            sample, self._held = self._types.apply(sample), self._types.apply(self._held)
        except BaseException:
            self.close()
            raise
        self.schema = tables.schema_of(self._keep(sample))
        self._texts = {name for name in self.inputs.values() if cells.is_text(sample[name].type)}
        self._media = {field.name for field in sample.schema if field.metadata == tables.MEDIA}
        self._lists = [text for text in plan.column if selection.is_list(text, names)]
        self._first_rows = sample[:_ROWS_TO_JUDGE]
        if self._lists and not plan.prompt:
            source.note(f"The model gets the columns {listed(list(map(str, self.inputs)))}.")
        if not plan.asked_columns and len(names) > 1:
            chosen = self.inputs[None]
            source.note(f"The model gets the column {chosen!r}. For another, give --column.")

    @property
    def total(self) -> int | None:
        counts = [count for count in (self._source.estimate, self._plan.limit) if count is not None]
        return max(min(counts), self.next_row) if counts else None

    def advice_on_types(self) -> str | None:
        """For a model that has failed, and that gets numbers as text."""
        if self._paths or self._prompt or self._plan.infer_types or self._source.is_in_memory:
            return None
        names = [n for n in sorted(self._texts) if inference.is_numeric(self._first_rows[n])]
        advice = "For numbers, give --infer-types or --dtype."
        return f"The model gets the cells of {listed(names)} as text. {advice}" if names else None

    def skip(self, rows: int, committed: pa.Schema, check: Callable[[], None]) -> None:
        """Pass over the rows that an earlier run has committed, with the schema `committed`."""
        if rows and self._plan.input == [STDIN]:
            self._types.require_same(committed)
        for text in self._lists:  # Release 0.1 took the header a,b for the name of one column.
            if columns.is_asked(text, committed.names):
                raise InputError(
                    f"The rows that are done have one column {text!r}, and that is now a list of "
                    "columns. To start again, give --restart. For one column, add --delimiter tab."
                )
        if rest := self._source.fragments_after(rows):
            self._fragments = self._open.enter_context(closing(rest))
            self._held, self.next_row = self._held[:0], rows
        while self.next_row < rows and (fragment := self._next_fragment(rows - self.next_row)):
            kept = self._keep(fragment)
            _require_intact(kept, committed)
            for field in kept.schema:
                # Release 0.1 did not read a range index, so its rows would have nulls there.
                if field.metadata == tables.INDEX and field.name not in committed.names:
                    self._left_out.add(field.name)
                    self._source.note(
                        f"The index {field.name!r} is left out, as the rows that are done lack "
                        "it. To keep it, give --restart."
                    )
            self.next_row += len(fragment)
            check()

    def take(self, rows: int, nbytes: int) -> Section | None:
        """The next section, of at least one row, or None once the input has ended."""
        if self._plan.limit is not None:
            rows = min(rows, self._plan.limit - self.next_row)
        fragments: list[pa.Table] = []
        files: dict[str, list[Any]] = {name: [] for name in self._paths}
        room, around = nbytes, self._prompt.nbytes if self._prompt else 0
        rows = min(rows, 1 + nbytes // around) if around else rows
        while rows > 0 and room > 0:
            most = min(rows, self._files.at_once) if self._reads_files else rows
            if not (fragment := self._next_fragment(most, room)):
                break
            fragments.append(self._with_inputs(fragment))
            rows, room = rows - len(fragment), room - fragment.nbytes - around * len(fragment)
            for name in files:
                found = self._files.load(cells.values(cells.plain(fragments[-1][name])))
                files[name] += found
                room -= sum(len(each) for each in found if isinstance(each, str | bytes))
        if not fragments:
            return None
        section = self._section(fragments, files, nbytes - room)
        self.next_row += section.rows
        return section

    def close(self) -> None:
        self._open.close()

    def _may_be_typed(self, name: str) -> bool:
        """A column that is neither sent nor kept fails no row, and a path stays text."""
        if name in self.inputs.values():
            return name not in self._paths
        return self._kept is None or name in self._kept

    def _infer_types(self) -> None:
        """Read the input through, and then go back to its first row."""
        first_pass, self._held = chain([self._held], self._fragments), self._held[:0]
        if self._plan.input == [STDIN]:
            spool = self._open.enter_context(closing(Spool()))
            self._types.infer(spool.fill(first_pass), self._source)
            self._fragments = spool.replay()
        else:
            self._types.infer(first_pass, self._source)
            self._open.close()
            self._fragments = self._open.enter_context(closing(self._source.fragments()))

    def _sample(self) -> pa.Table:
        """Peek at the first rows, without consuming them."""
        for fragment in self._fragments:
            self._held = fragment
            if len(fragment):
                break
        if tables.users_columns(self._held):
            return self._held
        if len(self._held):
            cause = self._held[tables.FAULT].drop_null().to_pylist() or ["Its rows are empty."]
            raise InputError(f"The input begins with no row that can be read. {cause[0]}")
        names = [asked.rpartition("=")[2] for asked in self._plan.asked_columns] or ["text"]
        return pa.schema(dict.fromkeys(names, pa.string())).empty_table()

    def _next_fragment(self, rows: int, nbytes: int | None = None) -> pa.Table | None:
        while not len(self._held):
            if (fragment := next(self._fragments, None)) is None:
                return None
            self._held = self._types.apply(fragment)
        if nbytes is not None:
            rows = min(rows, 1 + nbytes * len(self._held) // (1 + self._held.nbytes))
        fragment, self._held = self._held[:rows], self._held[rows:]
        return fragment

    def _with_inputs(self, fragment: pa.Table) -> pa.Table:
        """Only the columns that are used, so that no other can stop the job.

        An input column that this fragment's file lacks is added, and its rows get a fault.
        """
        for name in set(self.inputs.values()) - set(fragment.column_names):
            fault = pa.repeat(f"Its file has no column {name!r}.", len(fragment))
            if tables.FAULT in fragment.column_names:
                fragment = fragment.drop_columns(tables.FAULT)
            fragment = fragment.append_column(tables.FAULT, fault)
            fragment = fragment.append_column(name, pa.nulls(len(fragment)))
        fragment = tables.only(
            fragment, [*self.inputs.values(), *self._keep(fragment).column_names]
        )
        for name in self._texts:
            if casting.is_missing(fragment[name]):  # A NaN is a missing text.
                at, nulls = fragment.column_names.index(name), pa.nulls(len(fragment), pa.string())
                fragment = fragment.set_column(at, name, nulls)
        return fragment

    def _keep(self, table: pa.Table) -> pa.Table:
        names = [name for name in tables.users_columns(table) if name not in self._left_out]
        return table.select(names if self._kept is None else [n for n in self._kept if n in names])

    def _section(
        self, fragments: list[pa.Table], files: dict[str, list[Any]], nbytes: int
    ) -> Section:
        table = tables.join(fragments)
        faults = tables.faults_of(table)
        for found in files.values():
            faults |= {at: str(e) for at, e in enumerate(found) if isinstance(e, InputError)}
        if self._prompt:
            prompts, unfit = self._prompt.fill(fragments, files)
            faults = unfit | faults
            sent = np.flatnonzero([bool(p) and at not in faults for at, p in enumerate(prompts)])
            quoted = {name: cells.plain(table[column]) for name, column in self.inputs.items()}
            texts: Inputs = {None: [prompts[at] for at in sent]}
            return Section(self.next_row, self._keep(table), quoted, texts, sent, faults, nbytes)
        given = {
            name: sendable.as_floats(cells.plain(table[name])) for name in self.inputs.values()
        }
        for name in self._media & given.keys():
            given[name], elsewhere = sendable.media(given[name], name)
            faults = elsewhere | faults
        values = dict(files)
        for name, column in given.items():
            if name not in values and sendable.is_in_doubt(column.type):
                # From each fragment, as the type that joins them may be JSON, which has no bytes.
                pieces = [cells.plain(fragment[name]) for fragment in fragments]
                values[name], refused = sendable.values(pieces, name)
                faults = refused | faults
        is_sent = ~np.logical_and.reduce(list(map(_is_empty, given.values())))
        if self._reads_files:
            is_sent &= [not all(map(_is_blank, row)) for row in zip(*files.values(), strict=True)]
        is_sent[list(faults)] = False
        sent = np.flatnonzero(is_sent)
        shown = {name: given[column] for name, column in self.inputs.items()}
        for name in given.keys() - values.keys():
            column = given[name] if is_sent.all() else given[name].take(sent)
            given[name] = self._types.for_model(name, column, is_alone=len(given) == 1)
        inputs = {
            name: [values[column][at] for at in sent] if column in values else given[column]
            for name, column in self.inputs.items()
        }
        return Section(self.next_row, self._keep(table), shown, inputs, sent, faults, nbytes)


def _require_intact(kept: pa.Table, committed: pa.Schema) -> None:
    """Release 0.1 wrapped far dates and rounded long integers, in types that cannot hold them."""
    for name in set(kept.column_names) & set(committed.names):
        column, kind = kept[name], committed.field(name).type
        if pa.types.is_primitive(column.type) and pa.types.is_primitive(kind):
            try:
                casting.convert(column, kind)
            except pa.ArrowInvalid:
                raise InputError(
                    f"The rows that are done have column {name!r} as {kind}, which has changed "
                    "some of its values. To start again, give --restart."
                ) from None


def _is_empty(column: pa.Array) -> np.ndarray:
    if cells.is_text(column.type):
        return cells.is_blank(column).fill_null(True).to_numpy(zero_copy_only=False)
    if column.type == cells.JSON or cells.is_bytes(column.type):
        return np.array(list(map(_is_blank, cells.values(column))))
    return column.is_null().to_numpy(zero_copy_only=False)


def _is_blank(value: Any) -> bool:
    return value is None or value == b"" or (isinstance(value, str) and not value.strip())
