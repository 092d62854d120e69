"""The outputs in a finished file, each with the digest of the inputs that it was made from."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import takewhile
from typing import NoReturn

import msgspec
import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import cells, tables
from batchwell.files.arrow.passage_columns import PASSAGE
from batchwell.files.arrow.tables import DIGEST, OUTPUT, TRUNCATED
from batchwell.files.inflight.workload import TableWorkload
from batchwell.files.input.feed import Feed
from batchwell.files.input.source import Fragments, RowSource
from batchwell.files.output import layout
from batchwell.files.output.destination import Destination
from batchwell.files.output.manifest import Manifest
from batchwell.files.plan import Plan
from batchwell.files.update import digest_file, digests, readers
from batchwell.storage.places import Place

_NextRows = Callable[[int], dict[str, pa.Array]]
"""Gives `DIGEST` and `TRUNCATED` for that many more rows."""


def can_tell_inputs(to: Destination, plan: Plan, workload: TableWorkload, has_files: bool) -> bool:
    """Whether the output will hold the model's inputs, and so needs no file of digests."""
    types = dict(zip(workload.schema.names, workload.schema.types, strict=True))
    kept = [types.get(name) for name in workload.inputs.values()]
    if (
        not to.keeps_input
        or None in kept
        or plan.truncated_column
        or _why_not_held(plan, has_files)
    ):
        return False
    return to.suffix == ".parquet" or all(map(cells.is_text, kept))


class EarlierOutput:
    def __init__(
        self,
        to: Destination,
        manifest: Manifest,
        plan: Plan,
        workload: TableWorkload,
        has_files: bool,
    ) -> None:
        """`plan`, `workload` and `has_files` are of the job that updates it."""
        self._to, self._manifest, self._has_files = to, manifest, has_files
        self._now, self._workload = plan, workload
        ends = {"version": 1, "input": [plan.output], "output": plan.output}
        self._then = msgspec.convert(manifest.options | ends, Plan)

    def tables(self, expected: pa.DataType) -> Iterator[pa.Table]:
        """Tables of `DIGEST`, `OUTPUT` and `TRUNCATED`. `expected` is for `layout.joined`."""
        if not self._manifest.counts.rows:
            return
        names, name = readers.column_names(self._to), self._then.output_column
        outputs = self._manifest.outputs or self._likely_outputs(names)
        for missing in set(outputs) - set(names if self._to.keeps_input else outputs):
            self._refuse(f"It has no column {missing!r}.")
        with ExitStack() as stack:
            kept = [each for each in names if each not in outputs]
            about = self._recorded(stack) or self._derived(stack, kept)
            for table in readers.tables(self._to, outputs, are_outputs=True):
                if len(table):
                    found = dict(zip(outputs, table.columns, strict=True))
                    output = layout.joined(found, name, expected)
                    yield pa.table({OUTPUT: output} | about(len(table)))

    def _likely_outputs(self, names: list[str]) -> list[str]:
        """Release 0.1 did not list them. They are the last columns, and none is the input's."""
        name, inputs = self._then.output_column, self._workload.schema.names
        last = takewhile(lambda n: n.startswith(f"{name}_") and n not in inputs, reversed(names))
        return list(last)[::-1] or [name]

    def _recorded(self, stack: ExitStack) -> _NextRows | None:
        if self._to.digests.info() is None:
            return None
        file = stack.enter_context(self._to.digests.reader())
        is_valid = digest_file.is_of(file, self._manifest.job, self._to.files())
        return (lambda rows: digest_file.read(file, rows)) if is_valid else None

    def _derived(self, stack: ExitStack, kept: list[str]) -> _NextRows:
        """Make the model's inputs again from the output's own columns, as the earlier job did."""
        then = self._then
        if why := _why_not_held(then, self._has_files):
            self._refuse(why)
        kept = [name for name in kept if name != then.truncated_column]
        needed = [] if then.split else self._workload.inputs.values()
        if not kept or (then.keep is not None and not then.prompt and not set(needed) <= set(kept)):
            lacking = ", ".join(repr(name) for name in needed if name not in kept)
            self._refuse(f"It does not hold the model's input, the column {lacking}.")
        column = [PASSAGE] if then.split else then.column
        plan = Plan(version=1, input=then.input, output=then.output, keep=[], column=column)
        plan = msgspec.structs.replace(plan, prompt=then.prompt)
        if self._to.suffix != ".parquet" and not then.split:
            plan = msgspec.structs.replace(plan, dtype=then.dtype, infer_types=then.infer_types)
        try:
            feed = stack.enter_context(closing(Feed(_Rows(self._to, kept), plan)))
        except InputError as error:
            self._refuse(f"It does not hold the model's input. {error}")
        if (
            then.keep is not None
            and not (then.split or then.prompt)
            and then.column != self._now.column
        ):
            self._refuse("It has only some of the input's columns, and --column has changed.")
        truncated = None if self._manifest.counts.truncated else False

        def next_rows(rows: int) -> dict[str, pa.Array]:
            section = feed.take(rows, 2**62)
            assert section is not None
            marks = pa.repeat(pa.scalar(truncated, pa.bool_()), rows)
            return {DIGEST: pa.array(digests.of(section), pa.binary()), TRUNCATED: marks}

        return next_rows

    def _refuse(self, why: str) -> NoReturn:
        digests = self._to.digests
        state = "was written before it was changed" if digests.info() else "is not there"
        way = "Move the output away" if self._now.by_reference else "Give --overwrite instead"
        raise InputError(
            f"Cannot update {self._to.place}. {why} {digests.name}, which would tell what the "
            f"model was given, {state}. {way}, to compute every row once. From then on, --update "
            "will work."
        )


def _why_not_held(plan: Plan, has_files: bool) -> str | None:
    if plan.pool or (plan.split and plan.prompt):
        return "It does not hold the passages that the model got."
    if (has_files or plan.paths or plan.by_reference) and not plan.split:
        return "It holds the files' paths, and not their contents."
    return None


class _Rows(RowSource):
    """An output's other columns, as a job's input."""

    def __init__(self, to: Destination, names: list[str]) -> None:
        self._to, self._names = to, names
        self.estimate, self.has_file_rows, self.folder, self.roots = (
            None,
            False,
            Place.at("."),
            None,
        )
        self.note, self.check = lambda text: None, lambda: None

    def fragments(self) -> Fragments:
        for table in readers.tables(self._to, self._names, are_outputs=False):
            yield tables.of(
                {name: cells.plain(table[name]) for name in self._names}, len(table), {}
            )
