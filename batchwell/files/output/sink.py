"""Where a job's rows go. They come as tables of the kept columns, `OUTPUT` and `ERROR`."""

from collections.abc import Iterator
from typing import Protocol

import pyarrow as pa

from batchwell.files.output.manifest import Counts, ModelVersion


def is_healthy(before: Counts, after: Counts) -> bool:
    """Whether most of the rows between succeeded. A job that gives up goes back to such a place."""
    tried = (after.rows - before.rows) - (after.empty - before.empty)
    return 2 * (after.failed - before.failed) < tried


class Sink(Protocol):
    counts: Counts
    """Of the rows that it holds, with those of earlier runs."""

    def prepare(self, schema: pa.Schema) -> pa.Schema:
        """The schema of the rows that it holds, or else `schema`. Raises if that does not fit."""

    def require_fit(self, schema: pa.Schema) -> None:
        """Raises if it cannot take rows like these."""

    def begin(self, model: ModelVersion) -> None:
        """The model is ready. Raises if the rows that it holds are another model's."""

    def commit(self, table: pa.Table, counts: Counts) -> None:
        """Take the next rows, whose schema fits the earlier ones too. `counts` are of them all."""

    def tables(self) -> Iterator[pa.Table]:
        """The rows that it holds."""

    def give_up(self, last: list[pa.Table]) -> str:
        """Too many rows have failed, and `last` will not be committed. Returns what to do."""


class UpdatedSink(Sink, Protocol):
    """One that --update can bring up to date. Its rows come with `DIGEST` and `TRUNCATED` too."""

    def earlier(self, expected: pa.DataType) -> Iterator[pa.Table]:
        """The outputs that may be reused, as tables of `DIGEST`, `OUTPUT` and `TRUNCATED`.

        It is called after `begin`. `expected` is for `layout.joined`.
        """

    def as_written(self, outputs: pa.Array) -> pa.Array:
        """New outputs in the form that `earlier` has the old ones in."""
        return outputs
