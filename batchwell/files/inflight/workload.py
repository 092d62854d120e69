"""What a job sends to the model for its rows, and what it makes of the outputs."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa

from batchwell.data import text_limit
from batchwell.data.text_limit import TextLimit
from batchwell.errors import ConfigError, InputError
from batchwell.files import truncation
from batchwell.files.causes import Causes
from batchwell.files.inflight import answers, outcome
from batchwell.files.inflight.outcome import Outcome
from batchwell.files.input.feed import Feed
from batchwell.files.input.section import Section
from batchwell.files.input.source import RowSource
from batchwell.files.output.manifest import Counts, ModelVersion
from batchwell.files.passages import pooling
from batchwell.files.plan import Plan
from batchwell.partial import PartialResult

if TYPE_CHECKING:
    from batchwell.files.passages.feed import PassageFeed


_NO_KIND = "is of no built-in kind, or its workers are too old to say"

Ask = Callable[[dict[str, Any]], Any]
"""Gives the model's output for one empty text with these parameters, or raises its error."""


class Sections(Protocol):
    """The part of a workload that a `Window` uses."""

    params: dict[str, Any]

    def take(self, rows: int, nbytes: int) -> Section | None:
        """The next section, of about this size, or None once the input has ended."""

    def outcome(self, section: Section, result: PartialResult | None, causes: Causes) -> Outcome:
        """`result` is None if the section had nothing to send. `causes` learns of the failures."""


class Workload(Sections, Protocol):
    model: str | None
    """None for the workers' default."""
    schema: pa.Schema
    """Of the outcomes' tables, as far as it is known before the first. `begin` may change it."""
    rows_in_memory: int | None = None
    """All of its rows, if none has to be read."""
    step_bytes: int = 2**24
    """As `Pacing` takes it. It bounds the memory that the job needs."""

    @property
    def total(self) -> int | None: ...

    @property
    def next_row(self) -> int: ...

    def begin(self, model: ModelVersion, ask: Ask) -> None:
        """The model is ready. Raises if it cannot take these rows."""

    def skip(self, done: Counts, committed: pa.Schema, check: Callable[[], None]) -> None:
        """Pass over the rows that an earlier run has committed, with the schema `committed`."""

    def advice(self) -> str | None:
        """What to try, if the model has failed."""

    def remark(self, done: Counts, is_end: bool) -> str | None:
        """What the user should know of the rows that are committed. Only the first is shown."""

    def close(self) -> None: ...


class TableWorkload(Workload):
    """Some columns of each row are the model's input, and its output is a new column."""

    def __init__(self, source: RowSource, plan: Plan, pydantic_model: Any = None) -> None:
        """`pydantic_model` is the class from which the plan's schema was made."""
        text_limit.require_not_asked(plan.params)
        self._plan, self._note, self._pydantic_model = plan, source.note, pydantic_model
        self.model, self._feed = plan.model, Feed(source, plan, fills_prompt=not plan.split)
        self.rows_in_memory = (source.estimate or 0) if source.is_in_memory else None
        self._marks_truncated = plan.truncated_column is not None
        self._passages: PassageFeed | None = None
        try:
            if plan.split:
                self._passages, self.rows_in_memory = _passages_of(self._feed, source, plan), None
            self._rows = self._passages or self._feed
            self._expect(is_chat=False)
        except BaseException:
            self.close()
            raise

    @property
    def total(self) -> int | None:
        return self._rows.total

    @property
    def next_row(self) -> int:
        return self._rows.next_row

    def begin(self, model: ModelVersion, ask: Ask) -> None:
        self._model = model
        answers.require_taken(self._plan, model, None not in self._feed.inputs)
        if model.kind == answers.CHAT:
            self._expect(is_chat=True)
        if self._passages:
            _require_splittable(self._plan, model)
            self._passages.split_by(_text_limit(model, self.params, ask))

    def skip(self, done: Counts, committed: pa.Schema, check: Callable[[], None]) -> None:
        if self._passages:
            self._passages.skip(done, committed, check)
        else:
            self._feed.skip(done.rows, committed, check)

    def mark_truncated(self) -> None:
        """Give the outcomes the column `TRUNCATED`, whether or not the user has asked for it."""
        self._marks_truncated = True
        self._expect(is_chat=False)

    def take(self, rows: int, nbytes: int) -> Section | None:
        return self._rows.take(rows, nbytes)

    def outcome(self, section: Section, result: PartialResult | None, causes: Causes) -> Outcome:
        whole = section
        if self._plan.pool and result:
            whole, result = pooling.pooled(section, result)
        found = outcome.of(whole, result, causes, self._answers, self._marks_truncated)
        return found._replace(section=section)

    @property
    def inputs(self) -> Mapping[str | None, str]:
        """The output's column, if it is kept, for each of the model's inputs."""
        return self._rows.inputs

    def advice(self) -> str | None:
        return self._feed.advice_on_types()

    def remark(self, done: Counts, is_end: bool) -> str | None:
        return truncation.note(self._plan, self._model, done, is_end)

    def close(self) -> None:
        self._feed.close()

    def _expect(self, is_chat: bool) -> None:
        self._answers = answers.of(self._plan, is_chat, self._pydantic_model, self._note)
        self.params = self._answers.params if self._answers else self._plan.params
        self.schema = outcome.initial_schema(
            self._rows.schema, self._answers, self._marks_truncated
        )


def _passages_of(feed: Feed, source: RowSource, plan: Plan) -> "PassageFeed":
    try:  # Only here, so that a lean caller can run other jobs.
        from batchwell.files.passages.feed import PassageFeed
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"--split needs {error.name}: pip install tokenizers semantic-text-splitter"
        ) from None
    return PassageFeed(feed, source, plan)


def _text_limit(model: ModelVersion, params: dict[str, Any], ask: Ask) -> TextLimit:
    """It comes from a worker, since the job's host may not have the model's files."""
    try:
        return TextLimit.unpacked(ask(params | {text_limit.PARAM: True}))
    except InputError as error:
        if text_limit.PARAM not in str(error):  # An earlier release has no field that says so.
            raise
        raise ConfigError(
            f"A worker of {model.name!r} is too old for --split. Upgrade it."
        ) from None


def _require_splittable(plan: Plan, model: ModelVersion) -> None:
    if model.kind not in text_limit.KINDS:
        what = f"is of the kind {model.kind}" if model.kind else _NO_KIND
        raise InputError(
            "--split counts tokens with the model's own tokenizer, and so is for the kinds "
            f"{', '.join(text_limit.KINDS)}. {model.name!r} {what}."
        )
    if plan.pool and model.kind != "embed":
        raise InputError(
            f"--pool mean is for vectors, and {model.name!r} is of the kind {model.kind}. Leave "
            "it out, for a row for each passage."
        )
