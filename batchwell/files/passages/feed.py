"""A job's sections with their documents split: a row for each passage, or for each document."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from batchwell.data.batches import Indices
from batchwell.data.text_limit import TextLimit
from batchwell.errors import InputError, LimitError
from batchwell.files.arrow import cells, passage_columns
from batchwell.files.arrow.passage_columns import END, INDEX, PASSAGE, START
from batchwell.files.input.feed import Feed
from batchwell.files.input.section import Section
from batchwell.files.input.source import RowSource
from batchwell.files.output.manifest import Counts
from batchwell.files.passages.blocks import Span
from batchwell.files.passages.splitter import USUAL_CHARACTERS_A_TOKEN, Splitter
from batchwell.files.plan import Plan
from batchwell.files.prompts.template import Template

_MOST_BYTES = 2**31 - 1
"""What one Arrow array of texts holds."""


class PassageFeed:
    def __init__(self, feed: Feed, source: RowSource, plan: Plan) -> None:
        if None not in feed.inputs:
            raise InputError("--split takes one column of text. Name it alone with --column.")
        self._feed, self._source, self._plan = feed, source, plan
        self._before, self._after = Template.of(plan.prompt).texts if plan.prompt else ("", "")
        self._held: Section | None = None
        """Documents that have been read, and not yet split."""
        self.next_row = self._documents = 0
        self.inputs: Mapping[str | None, str] = feed.inputs if plan.pool else {None: PASSAGE}
        is_kept = plan.keep is not None or plan.paths or source.has_file_rows
        self._left_out = None if is_kept else feed.inputs[None]
        self.schema = feed.schema
        if not plan.pool:
            kept = map(feed.schema.field, self._kept(feed.schema.names))
            self.schema = pa.schema([*kept, *passage_columns.SCHEMA])

    @property
    def total(self) -> int | None:
        """An estimate, from the passages that the documents so far have had."""
        total, documents = self._feed.total, self._documents
        return total * self.next_row // documents if total and documents else total

    def split_by(self, limit: TextLimit) -> None:
        assert self._plan.split
        limit = replace(limit, before=limit.before + self._before, after=self._after + limit.after)
        self._splitter = Splitter(limit, self._plan.split, self._plan.overlap, self._source.note)

    def skip(self, done: Counts, committed: pa.Schema, check: Callable[[], None]) -> None:
        self.next_row = done.rows
        self._documents = done.rows if self._plan.pool else done.documents
        self._feed.skip(self._documents, committed, check)

    def take(self, passages: int, nbytes: int) -> Section | None:
        """The fewest whole documents that have so many passages, or fewer if the read ends."""
        if (read := self._held or self._feed.take(passages, nbytes)) is None:
            return None
        texts, spans = self._split(read, passages, nbytes)
        documents, self._held = read.cut(len(texts))
        section = self._section(documents, texts, spans)
        self.next_row += section.rows
        self._documents += documents.rows
        return section

    def _split(
        self, read: Section, passages: int, nbytes: int
    ) -> tuple[list[str], list[list[Span]]]:
        """The texts and passages of the first documents. One that is not text gets a fault."""
        texts: list[str] = []
        spans: list[list[Span]] = []
        usual = self._splitter.tokens * USUAL_CHARACTERS_A_TOKEN
        # Each passage has a copy of its document's other columns.
        row_bytes = 0 if self._plan.pool else self._copied(read.kept).nbytes // read.rows
        row_bytes += len(self._before) + len(self._after)
        left = min(passages, 1 + nbytes // (1 + row_bytes))
        unsplit = _texts(read)
        while left > 0 and len(texts) < read.rows:
            first, expected = len(texts), 0
            for text in unsplit:
                texts.append(text)
                if (expected := expected + 1 + len(text) // usual) >= left:
                    break
            for found in self._splitter.spans(texts[first:], self._source.check):
                if left > 0:
                    spans.append(found)
                    left -= len(found) or 1
        return texts[: len(spans)], spans

    def _section(self, documents: Section, texts: list[str], spans: list[list[Span]]) -> Section:
        counts = np.fromiter(map(len, spans), np.intp)
        passages = pa.array(
            [text[start:end] for text, own in zip(texts, spans, strict=True) for start, end in own],
            pa.string(),
        )
        inputs = passages
        if self._plan.prompt:
            inputs = pc.binary_join_element_wise(self._before, passages, self._after, "")
        if self._plan.pool:
            sent = np.repeat(np.arange(documents.rows), counts)
            return documents._replace(inputs={None: inputs}, sent=sent)
        rows = np.maximum(counts, 1)
        owners, firsts = np.repeat(np.arange(documents.rows), rows), np.cumsum(rows) - rows
        sent = np.flatnonzero(counts[owners])
        starts, ends = np.array(list(chain.from_iterable(spans)), np.int64).reshape(-1, 2).T
        kept = self._repeated(documents, owners) | {
            PASSAGE: cells.spread(passages, sent, len(owners)),
            INDEX: pa.array(np.arange(len(owners)) - firsts[owners], pa.int64()),
            START: cells.spread(pa.array(starts), sent, len(owners)),
            END: cells.spread(pa.array(ends), sent, len(owners)),
        }
        table, given = pa.table(kept), kept[PASSAGE]
        if documents.faults and (quoted := documents.given[None]).type == pa.string():
            # The error file quotes such a document's path, or what there is of its text.
            places = sorted(documents.faults)
            given = pc.coalesce(
                given, cells.spread(quoted.take(places), firsts[places], len(given))
            )
        return Section(
            self.next_row,
            table,
            {None: given},
            {None: inputs},
            sent,
            {int(firsts[at]): cause for at, cause in documents.faults.items()},
            table.nbytes + inputs.nbytes - passages.nbytes,
            documents.first_row + owners,
        )

    def _repeated(self, documents: Section, owners: Indices) -> dict[str, pa.Array]:
        """The kept columns, with a document's values for each of its passages."""
        kept, copies = self._copied(documents.kept), np.bincount(owners)
        if kept.nbytes * int(copies.max()) > _MOST_BYTES:
            for at in np.flatnonzero(copies > 1).tolist():
                if kept[at : at + 1].nbytes * int(copies[at]) > _MOST_BYTES:
                    raise LimitError(
                        f"Document {documents.first_row + at:,} has {copies[at]:,} passages, and "
                        "its columns are too large to copy for each. Name smaller ones with --keep."
                    )
        return {name: cells.repeated(kept[name], owners) for name in kept.column_names}

    def _copied(self, table: pa.Table) -> pa.Table:
        return table.select(self._kept(table.column_names))

    def _kept(self, names: Iterable[str]) -> list[str]:
        return passage_columns.require_free([name for name in names if name != self._left_out])


def _texts(read: Section) -> Iterator[str]:
    """Each row's text, which is empty if it has none. The faults are added to the section."""
    column, places = read.inputs[None], iter(range(len(read.sent)))
    for at, is_sent in enumerate(np.isin(np.arange(read.rows), read.sent).tolist()):
        value = ""
        if is_sent:
            place = next(places)
            cell = column[place : place + 1]
            value = (cell if isinstance(cell, list) else cells.values(cell))[0]
        if not isinstance(value, str):
            kind = type(value).__name__
            advice = " A file is text if its name ends in .txt, .md or the like." * (
                kind == "bytes"
            )
            read.faults[at], value = f"--split takes text, not {kind}.{advice}", ""
        yield value
