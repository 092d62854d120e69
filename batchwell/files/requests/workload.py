"""A job whose rows are requests. Each may send several inputs, and has one line as its result."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwell.api import decoding
from batchwell.api.endpoint import Request
from batchwell.api.endpoints import ENDPOINTS
from batchwell.api.faults import Fault, InvalidBatchError
from batchwell.api.refusals import Refusal, wrong
from batchwell.data import batches, unsendable
from batchwell.data.failures import renumbered
from batchwell.errors import BatchwellError, InputError
from batchwell.files.causes import Causes
from batchwell.files.inflight.outcome import Outcome
from batchwell.files.inflight.window import Halt
from batchwell.files.inflight.workload import Ask, Workload
from batchwell.files.input.section import Section
from batchwell.files.output.manifest import Counts, ModelVersion
from batchwell.files.requests import results
from batchwell.files.requests.request_file import Line, RequestFile, Survey
from batchwell.partial import PartialResult

MOST_INPUTS = 2048
"""In one line, as OpenAI has it. A line's result is never split."""

_NO_RESULT = PartialResult([], np.arange(0), {})


class NotRun(Halt):
    """The error of each request that was left when its batch ended."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Pending(NamedTuple):
    custom_id: str
    request: Request | Refusal
    inputs: list[Any]
    nbytes: int
    """Of its inputs, which with `n` are several copies of its prompt."""


class RequestWorkload(Workload):
    schema = results.SCHEMA
    step_bytes = 2**22  # Python's objects take several times the room of Arrow's columns.

    def __init__(self, file: RequestFile, survey: Survey, model: str | None = None) -> None:
        """`model` takes the place of the one that the lines name."""
        self._file, self._survey, self._endpoint = file, survey, ENDPOINTS[survey.endpoint]
        self.model, self._lines, self._next_row = model or survey.model, file.lines(), 0
        self._pending: dict[int, list[_Pending]] = {}
        """The requests of the sections in flight, by each section's first row."""

    @property
    def total(self) -> int:
        return self._survey.total

    @property
    def next_row(self) -> int:
        return self._next_row

    def begin(self, model: ModelVersion, ask: Ask) -> None:
        self.require_served(model)

    def require_served(self, model: ModelVersion) -> None:
        self._served = model
        try:
            self.params = self._endpoint.params(model.name, model.kind)
        except Refusal as refusal:
            fault = Fault("model_not_supported", refusal.message, "body.model")
            raise InvalidBatchError([fault]) from None

    def skip(self, done: Counts, committed: pa.Schema, check: Callable[[], None]) -> None:
        self._lines, self._next_row = self._file.lines(done.rows), done.rows

    def take(self, rows: int, nbytes: int) -> Section | None:
        pending: list[_Pending] = []
        count = size = 0
        for line in self._lines:
            pending.append(self._read(line))
            count, size = (
                count + max(len(pending[-1].inputs), 1),
                size + max(line.size, pending[-1].nbytes),
            )
            if count >= rows or size >= nbytes:
                break
        if not pending:
            return None
        first_row, self._next_row = self._next_row, self._next_row + len(pending)
        self._pending[first_row] = pending
        ids = pa.array([each.custom_id for each in pending])
        inputs = [input for each in pending for input in each.inputs]
        sent = np.repeat(np.arange(len(pending)), [len(each.inputs) for each in pending])
        return Section(first_row, pa.table({}), {None: ids}, {None: inputs}, sent, {}, size)

    def outcome(self, section: Section, result: PartialResult | None, causes: Causes) -> Outcome:
        pending, result = self._pending.pop(section.first_row), result or _NO_RESULT
        starts = [0, *accumulate(len(each.inputs) for each in pending)]
        places = np.searchsorted(result.rows, starts).tolist()
        errors: dict[int, BatchwellError] = {}
        for input, error in sorted(result.errors.items(), reverse=True):  # A line shows its first.
            at = int(section.sent[input])
            errors[at] = renumbered(error, input - starts[at])
        lines: list[bytes] = []
        failures: list[bytes | None] = [None] * len(pending)
        prompt_tokens = completion_tokens = 0
        for at, (custom_id, request, *_) in enumerate(pending):
            outputs = batches.take(result.outputs, slice(places[at], places[at + 1]))
            answer = errors.get(at) or self._answer(request, outputs)
            if isinstance(answer, Refusal | BatchwellError):
                lines.append(self._failed(custom_id, answer))
                cause = InputError(answer.message) if isinstance(answer, Refusal) else answer
                failures[at] = causes.line(section.first_row + at, cause, custom_id)
            else:
                lines.append(results.answered(custom_id, 200, answer))
                prompt_tokens += getattr(answer.usage, "prompt_tokens", 0)
                completion_tokens += getattr(answer.usage, "completion_tokens", 0)
        failed = len(pending) - failures.count(None)
        truncated = len(set(section.sent[result.truncated]))
        table = pa.table([lines, failures], results.SCHEMA)
        counts = Counts(len(pending), failed, 0, truncated, prompt_tokens, completion_tokens)
        return Outcome(table, counts, section)

    def remark(self, done: Counts, is_end: bool) -> None:
        return None

    def advice(self) -> None:
        return None

    def close(self) -> None:
        self._lines.close()

    def _read(self, line: Line) -> _Pending:
        custom_id, body = line.envelope.custom_id, line.envelope.body
        names = self._endpoint.field_names
        try:
            if body.get("stream"):
                raise wrong("stream", "a batch's answers are whole, and never streamed.")
            request = decoding.convert(body, self._endpoint)
            if len(inputs := request.rows()) > MOST_INPUTS:
                raise wrong(names.batch, f"a line may have {MOST_INPUTS:,} inputs. Split it.")
            nbytes = len(unsendable.encode(inputs, is_partial=False))
        except (Refusal, InputError) as error:
            return _Pending(custom_id, Refusal.of(error, names), [], 0)
        return _Pending(custom_id, request, inputs, nbytes)

    def _answer(self, request: Request | Refusal, outputs: batches.Batch) -> Any:
        """The response's body, or else a `Refusal`."""
        if isinstance(request, Refusal):
            return request
        try:
            return request.response(self._served.name, self._served.kind, outputs)
        except Refusal as refusal:
            return refusal

    def _failed(self, custom_id: str, error: Exception) -> bytes:
        if isinstance(error, NotRun):
            return results.unanswered(custom_id, error.code, str(error))
        refusal = Refusal.of(error, self._endpoint.field_names)
        return results.answered(custom_id, refusal.status, refusal.body)
