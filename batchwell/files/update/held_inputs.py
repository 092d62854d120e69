"""The digests of an output that has no file of them, made from its own input columns."""

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import cells, tables
from batchwell.files.inflight.workload import TableWorkload
from batchwell.files.input.feed import Feed
from batchwell.files.input.source import Fragments, RowSource
from batchwell.files.output.destination import Destination
from batchwell.files.plan import Plan
from batchwell.files.update import digests, readers
from batchwell.storage.places import Place


class NotHeldError(Exception):
    """The output does not tell what the model got. The message says why."""


def will_be_held(to: Destination, plan: Plan, workload: TableWorkload, has_files: bool) -> bool:
    """Whether the output will hold the model's inputs, and so needs no file of digests."""
    if not to.keeps_input or plan.truncated_column or _why_not_held(plan, has_files):
        return False
    schema, inputs = workload.schema, workload.inputs.values()
    return set(inputs) <= set(schema.names) and (
        to.suffix == ".parquet" or all(cells.is_text(schema.field(name).type) for name in inputs)
    )


def spelled(workload: TableWorkload) -> list[str]:
    """The model's inputs as --column takes them, with no list or guess left to work out."""
    return [of if name is None else f"{name}={of}" for name, of in workload.inputs.items()]


class HeldInputs:
    def __init__(
        self, to: Destination, then: Plan, columns: list[str], kept: list[str], has_files: bool
    ) -> None:
        """`then` made the output. The model got `columns`, which should be among the `kept`."""
        if why := _why_not_held(then, has_files):
            raise NotHeldError(why)
        plan = Plan(
            version=1,
            input=then.input,
            output=then.output,
            keep=[],
            column=[] if then.prompt else columns,
            prompt=then.prompt,
        )
        if not kept:
            raise NotHeldError("It holds none of the input's columns.")
        try:
            self._to, self._feed = to, Feed(_Rows(to, kept), plan)
        except readers.UnreadableError:
            raise
        except InputError as error:
            raise NotHeldError(f"It does not hold the model's input. {error}") from None

    def digests(self, rows: int) -> pa.Array:
        """Of the next rows."""
        section = self._feed.take(rows, 2**62)
        assert section is not None
        found = pa.array(digests.of(section), pa.binary())
        return readers.unless_escaped(self._to, found, section.given.values())

    def close(self) -> None:
        self._feed.close()


def _why_not_held(plan: Plan, has_files: bool) -> str | None:
    if plan.pool or (plan.split and plan.prompt):
        return "It does not hold the passages that the model got."
    if (has_files or plan.paths or plan.by_reference) and not plan.split:
        return "It holds the files' paths, and not their contents."
    if (plan.dtype or plan.infer_types) and not plan.split:
        return "It may not hold the inputs with the types that the model got them in."
    return None


class _Rows(RowSource):
    """An output's other columns, as a job's input."""

    estimate, has_file_rows, roots = None, False, None

    def __init__(self, to: Destination, names: list[str]) -> None:
        self._to, self._names, self.folder = to, names, Place.at(".")
        self.note, self.check = lambda text: None, lambda: None

    def fragments(self) -> Fragments:
        for table in readers.tables(self._to, self._names, are_outputs=False):
            columns = {name: cells.plain(table[name]) for name in self._names}
            yield tables.of(columns, len(table), {})
