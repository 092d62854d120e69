"""The outputs in a finished file, each with the digest of the inputs that it was made from."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import takewhile
from typing import NoReturn

import msgspec
import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files import resuming
from batchwell.files.arrow.tables import DIGEST, OUTPUT, TRUNCATED
from batchwell.files.inflight.workload import TableWorkload
from batchwell.files.output import layout, manifest
from batchwell.files.output.destination import Destination
from batchwell.files.output.manifest import Manifest, ModelVersion
from batchwell.files.plan import Plan
from batchwell.files.update import digest_file, readers
from batchwell.files.update.held_inputs import HeldInputs, NotHeldError

_NextRows = Callable[[int], dict[str, pa.Array]]
"""Gives `DIGEST` and `TRUNCATED` for that many more rows."""


class EarlierOutput:
    def __init__(
        self, to: Destination, made: Manifest, plan: Plan, note: Callable[[str], None]
    ) -> None:
        """`plan` is of the job that updates it."""
        self._to, self._manifest, self._now, self._note = to, made, plan, note
        ends = {"version": 1, "input": [plan.output], "output": plan.output}
        self._then = msgspec.convert(made.options | ends, Plan)

    def require_within_limit(self) -> None:
        """A trial with --limit must not cut short an output that was dear to make."""
        counts, limit = self._manifest.counts, self._now.limit
        if limit is not None and limit < (rows := counts.documents or counts.rows):
            raise InputError(
                f"{self._to.place} was made from {rows:,} rows, and --update with --limit "
                f"{limit} would drop the rest. For a trial, name another output. To cut this "
                "one short, give --overwrite in place of --update."
            )

    def is_reusable_by(self, model: ModelVersion) -> bool:
        """If so, `model` gains the precisions that its rows were computed in."""
        then = self._manifest.model
        if not self._manifest.outputs:  # Release 0.1 wrote it, and stored no kind.
            then.kind = resuming.unstated_kind(readers.last_type(self._to), model)
        if why := resuming.why_not_reusable(self._manifest, self._now, model):
            self._note(why)
            return False
        model.precisions = sorted({*model.precisions, *then.precisions})
        return True

    def tables(
        self, expected: pa.DataType, workload: TableWorkload, has_files: bool
    ) -> Iterator[pa.Table]:
        """Tables of `DIGEST`, `OUTPUT` and `TRUNCATED`. `expected` is for `layout.joined`."""
        if not self._manifest.counts.rows:
            return
        to, then, names = self._to, self._then, readers.column_names(self._to)
        outputs = self._manifest.outputs or self._likely_outputs(names, workload)
        for missing in set(outputs) - set(names if to.keeps_input else outputs):
            self._refuse(f"It has no column {missing!r}.")
        kept = [name for name in names if name not in (*outputs, then.truncated_column)]
        with ExitStack() as stack:
            about = self._recorded(stack) or self._derived(stack, kept, workload, has_files)
            for table in filter(len, readers.tables(to, outputs, are_outputs=True)):
                found = dict(zip(outputs, table.columns, strict=True))
                known = about(len(table))
                if to.is_exact_csv:  # Otherwise an apostrophe would be written again anyway.
                    known[DIGEST] = readers.unless_escaped(to, known[DIGEST], table.columns)
                yield pa.table({OUTPUT: layout.joined(found, then.output_column, expected)} | known)

    def _recorded(self, stack: ExitStack) -> _NextRows | None:
        if self._to.digests.info() is None:
            return None
        file = stack.enter_context(self._to.digests.reader())
        is_valid = digest_file.is_of(file, self._manifest.job, self._to.files())
        return partial(digest_file.read, file) if is_valid else None

    def _derived(
        self, stack: ExitStack, kept: list[str], workload: TableWorkload, has_files: bool
    ) -> _NextRows:
        columns = self._manifest.inputs or self._likely_inputs(kept, workload)
        try:
            held = HeldInputs(self._to, self._then, columns, kept, has_files)
        except NotHeldError as why:
            self._refuse(str(why))
        stack.enter_context(closing(held))
        if self._to.digests.info():
            self._note(
                f"{self._to.place.name} has changed since {self._to.digests.name} was written. "
                "Each of its outputs is taken to belong to the inputs that are now beside it."
            )
        truncated = pa.scalar(None if self._manifest.counts.truncated else False, pa.bool_())
        return lambda rows: {DIGEST: held.digests(rows), TRUNCATED: pa.repeat(truncated, rows)}

    def _likely_outputs(self, names: list[str], workload: TableWorkload) -> list[str]:
        """Release 0.1 did not list them. They are the last columns, and none is the input's."""
        name, inputs = self._then.output_column, workload.schema.names
        last = takewhile(lambda n: n.startswith(f"{name}_") and n not in inputs, reversed(names))
        return list(last)[::-1] or [name]

    def _likely_inputs(self, kept: list[str], workload: TableWorkload) -> list[str]:
        """Nor did it list these. Its --column may mean other columns among the few it kept."""
        then = self._then
        if then.keep is not None or not kept:
            if lacking := ", ".join(repr(n) for n in workload.inputs.values() if n not in kept):
                self._refuse(f"It does not hold the model's input, the column {lacking}.")
            if then.column != self._now.column:
                self._refuse("It has only some of the input's columns, and --column has changed.")
        return then.column

    def _refuse(self, why: str) -> NoReturn:
        digests = self._to.digests
        state = "was written before it was changed" if digests.info() else "is not there"
        way = "Move the output away" if self._now.by_reference else "Give --overwrite instead"
        raise InputError(
            f"Cannot update {self._to.place}. {why} {digests.name}, which would tell what the "
            f"model was given, {state}. {way}, to compute every row once. From then on, --update "
            "will work."
        )


def find(to: Destination, plan: Plan, note: Callable[[str], None]) -> EarlierOutput | None:
    made = manifest.load(to.manifest) if to.files() else None
    return EarlierOutput(to, made, plan, note) if made else None
