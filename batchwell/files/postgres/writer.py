"""Writes a section to the target and its ledger, once it has made sure that the target fits."""

from collections.abc import Callable, Mapping

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import casting, cells, columns, passage_columns, tables
from batchwell.files.arrow.tables import OUTPUT
from batchwell.files.output import layout
from batchwell.files.plan import Plan
from batchwell.files.postgres import sql_types
from batchwell.files.postgres.connection import Connection
from batchwell.files.postgres.decoding import Column
from batchwell.files.postgres.ledger import Ledger, State
from batchwell.files.postgres.staging import Staged
from batchwell.files.postgres.target import Target, Wanted


class Writer:
    """Call its methods in a transaction. They change the `state` that they are given."""

    def __init__(
        self,
        db: Connection,
        target: Target,
        ledger: Ledger,
        plan: Plan,
        declared: Mapping[str, Column],
        is_in_place: bool,
        note: Callable[[str], None],
    ) -> None:
        """`declared` has the input's columns, if that is Postgres. In place, it is the target."""
        self._db, self._target, self._ledger, self._plan = db, target, ledger, plan
        self._declared, self._is_in_place, self._note = declared, is_in_place, note
        self._has_passages = bool(plan.split and not plan.pool)

    def write(self, table: pa.Table, first_row: int, state: State) -> None:
        rows, target = self.stage(table, first_row, state), self._target
        are_all_new = state.made_in == state.number
        if are_all_new and rows.is_exact:
            rows.load_keys(target.named(state.outputs))
            self._ledger.record(rows, state, are_all_new)
            rows.copy_to(target.name)
            return
        rows.load()
        self._ledger.record(rows, state, are_all_new)
        if not are_all_new:
            target.update(rows)
        if not self._is_in_place:  # There, a row that is missing has been deleted since.
            target.insert(rows, are_all_new)
        if self._has_passages and not are_all_new:
            rows.delete_later_passages(target.name)
            rows.delete_later_passages(self._ledger.rows)

    def stage(self, table: pa.Table, first_row: int, state: State) -> Staged:
        target, laid_out = self._target, layout.laid_out(table, self._plan)
        wanted, key = self._wanted(table), self._key(table)
        if not target.oid:
            target.create(wanted, key)
            state.made_in = state.number
        elif state.made_in is not None and not (first_row or target.is_unique(key)):
            raise target.misfit(
                f"a job made it with the key ({', '.join(state.key)}), and this one has the key "
                f"({', '.join(key)}). Drop the table, or name another --table."
            )
        names = self._fit(wanted, key, state, self._wanted_before(state), has_begun=first_row > 0)
        if (found := [names[name] for name in key]) != state.key:
            if not target.is_unique(found):
                raise target.misfit(
                    f"it has no primary key or unique index on ({', '.join(found)})."
                )
            self._ledger.create(found)
            state.key = found
        elif not first_row:
            self._ledger.follow_key(target.named(found))
        if not pa.types.is_null(table[OUTPUT].type):
            state.output_names = [name for name in names if wanted[name].is_output]
            state.outputs = [names[name] for name in state.output_names]
        elif not target.columns.keys() >= set(state.outputs):
            state.outputs = state.output_names = []
        # What an earlier pass wrote there would be taken for this one's.
        stale = state.outputs if state.made_in is None or self._is_in_place else state.written
        values = {target.columns[n]: pa.nulls(len(table)) for n in stale if n in target.columns}
        for name, own_name in names.items():
            column, array = target.columns[own_name], cells.plain(laid_out[name])
            is_ours = wanted[name].is_output or state.made_in is not None
            if is_ours and column.unbounded in ("json", "jsonb") and cells.is_text(array.type):
                array = casting.convert(array, cells.JSON)
            values[column] = array
        state.written = [column.name for column in values]
        state.schema = table.schema.serialize().to_pybytes()
        return Staged(self._db, table, first_row, values, target.named(state.key), self._note)

    def _key(self, table: pa.Table) -> list[str]:
        names = tables.users_columns(table)
        key = [columns.find(name, names) for name in self._plan.key]
        if self._has_passages:
            return [*(name for name in key if name != passage_columns.INDEX), passage_columns.INDEX]
        return key

    def _wanted(self, table: pa.Table) -> dict[str, Wanted]:
        outputs, found = layout.outputs(table, self._plan.output_column), {}
        is_retyped = self._plan.dtype or self._plan.infer_types
        for field in layout.laid_out(table, self._plan).schema:
            source = None if field.name in outputs else self._declared.get(field.name)
            if source and is_retyped and field.type != source.arrow_type:
                source = None
            found[field.name] = Wanted(field.type, field.name in outputs, source and source.type)
        return found

    def _wanted_before(self, state: State) -> dict[str, Wanted]:
        return self._wanted(tables.empty(state.arrow_schema)) if state.schema else {}

    def _fit(
        self,
        wanted: dict[str, Wanted],
        key: list[str],
        state: State,
        before: dict[str, Wanted],
        has_begun: bool,
    ) -> dict[str, str]:
        """The target's name for each column that is written. Only a job's own table is altered."""
        target, plan, names = self._target, self._plan, dict[str, str]()
        is_ours = state.made_in is not None
        may_retype = is_ours and (state.made_in == state.number or plan.overwrite or plan.restart)
        for name, each in wanted.items():
            column = target.find(name)
            if column and column.name != name and column.name in wanted:
                column = None
            if each.is_output and pa.types.is_null(each.kind) and not column:
                if not (is_ours or target.named_after(name)):
                    raise target.lacks(name, each)
                continue
            if column is None and name in key:
                raise target.misfit(f"it has no column {name!r}, which is part of the key.")
            if column is None and is_ours:
                target.add(name, each)
            elif column is None and self._is_asked_for(name, each):
                raise target.lacks(name, each)
            elif column is None:
                self._note(f"The table has no column {name!r}, so that is not written.")
                continue
            elif may_retype and name not in key and _outgrows(column, each, before.get(name)):
                target.retype(column, each, keeps_values=has_begun)
            elif is_ours and not each.is_output and _needs_widening(column, each):
                target.retype(column, each, keeps_values=True)
            elif not _fits(column, each):
                advice = "To replace its values, give --overwrite." * (is_ours and name not in key)
                raise target.has_other_type(column, each, advice)
            names[name] = column.name if column else name
        if len(set(names.values())) < len(names):
            raise InputError("Two of the job's columns differ only in letter case. Rename one.")
        return names

    def _is_asked_for(self, name: str, wanted: Wanted) -> bool:
        asked = [*(self._plan.keep or ()), self._plan.truncated_column or ""]
        return wanted.is_output or columns.key(name) in map(columns.key, asked)


def _fits(column: Column, wanted: Wanted) -> bool:
    return wanted.declared == column.type or sql_types.fits(wanted.kind, column, wanted.is_output)


def _needs_widening(column: Column, wanted: Wanted) -> bool:
    """The input's type has grown since an earlier pass, and its values would be rounded."""
    if wanted.declared:
        return sql_types.is_wider(wanted.declared, column.type)
    wanted_type = sql_types.natural(wanted.kind)
    return not _fits(column, wanted) and sql_types.is_wider(wanted_type, column.type)


def _outgrows(column: Column, now: Wanted, before: Wanted | None) -> bool:
    """A file's later rows may need a wider type than its first ones did. JSON holds any."""
    if not before or before.kind == now.kind or now.declared or column.unbounded == "jsonb":
        return not _fits(column, now)
    if column.is_vector:
        return sql_types.vector_width(now.kind) != column.modifier
    return sql_types.natural(before.kind) != sql_types.natural(now.kind)
