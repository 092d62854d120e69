"""Reads a file with a request on each line, and checks the whole of it before any runs."""

from array import array
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta

from batchwell.api import decoding
from batchwell.api.endpoints import ENDPOINTS
from batchwell.api.faults import Fault, InvalidBatchError
from batchwell.api.refusals import Refusal
from batchwell.errors import InputError
from batchwell.files.arrow import tables
from batchwell.files.input.source import Source

MOST_LINES = 10_000_000

_MOST_FAULTS = 100


class Envelope(msgspec.Struct):
    custom_id: Annotated[str, Meta(min_length=1)]
    method: str
    url: str
    body: dict[str, Any]


class Line(NamedTuple):
    number: int
    """From 1, as an editor counts. Blank lines have numbers, and are otherwise passed over."""
    envelope: Envelope
    size: int


class Survey(NamedTuple):
    """What all the lines have in common."""

    endpoint: str
    model: str | None
    total: int


class RequestFile:
    def __init__(self, source: Source, limit: int | None = None) -> None:
        if not source.is_one_file:
            raise InputError("A batch's requests are read twice, and so must be in one file.")
        self._source, self._limit = source, limit

    def lines(self, first: int = 0) -> Generator[Line, None, None]:
        """The requests from this one on. Each call reads the file again."""
        with closing(self._texts()) as texts:
            for number, text in islice(texts, first, self._limit):
                yield _parsed(number, text)

    def survey(self, endpoint: str | None = None) -> Survey:
        """Raises `InvalidBatchError`. With no `endpoint`, the first line's counts."""
        faults: list[Fault] = []
        first: Envelope | None = None
        hashes = array("q")  # A set of the ids themselves would take ten times the memory.
        for line in self._readable(faults):
            first = first or line.envelope
            faults += _differences(line, endpoint or first.url, first.body.get("model"))
            hashes.append(hash(line.envelope.custom_id))
        faults += self._repeats(np.frombuffer(hashes, np.int64))
        if faults:
            raise InvalidBatchError(sorted(faults, key=lambda each: each.line or 0)[:_MOST_FAULTS])
        if first is None:
            raise InvalidBatchError([Fault("empty_file", "The file has no request.")])
        return Survey(first.url, first.body.get("model"), len(hashes))

    def _readable(self, faults: list[Fault]) -> Iterator[Line]:
        """Adds to `faults` for each other line, and stops once there are enough to report."""
        with closing(self._texts()) as texts:
            for number, text in islice(texts, self._limit):
                if len(faults) >= _MOST_FAULTS:
                    return
                try:
                    yield _parsed(number, text)
                except InvalidBatchError as error:
                    faults += error.faults

    def _repeats(self, hashes: np.ndarray) -> list[Fault]:
        hashes.sort()
        suspects = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        first_lines: dict[str, int] = {}
        faults: list[Fault] = []
        for number, envelope, _ in islice(self._readable([]), len(hashes) if suspects else 0):
            id = envelope.custom_id
            if hash(id) in suspects and (first := first_lines.setdefault(id, number)) != number:
                message = f"Line {first:,} has this custom_id too. Each must be different."
                faults.append(Fault("duplicate_custom_id", message, "custom_id", number))
                if len(faults) == _MOST_FAULTS:
                    break
        return faults

    def _texts(self) -> Generator[tuple[int, str | None], None, None]:
        """Each line that is not blank, with its number. None for one that is not text."""
        number = 0
        with closing(self._source.fragments()) as fragments:
            for fragment in fragments:
                self._source.check()
                damaged = tables.faults_of(fragment)
                for at, text in enumerate(fragment["text"].to_pylist()):
                    if (number := number + 1) > MOST_LINES:
                        message = f"The file has more than {MOST_LINES:,} lines. Split it."
                        raise InvalidBatchError([Fault("too_many_requests", message)])
                    # Files that were joined may each have had a byte-order mark.
                    if text := text.removeprefix("\ufeff"):
                        yield number, None if at in damaged else text


def _parsed(number: int, text: str | None) -> Line:
    def invalid(code: str, message: str, param: str | None = None) -> InvalidBatchError:
        return InvalidBatchError([Fault(code, message, param, number)])

    if text is None:
        raise invalid("invalid_json_line", "It has bytes that are not text. Save it as UTF-8.")
    try:
        fields = decoding.decode(text.encode(), dict[str, Any])
    except Refusal as refusal:
        problem = refusal.message.partition(": ")[2]
        raise invalid("invalid_json_line", f"A line must be one JSON object: {problem}") from None
    try:
        envelope = decoding.convert(fields, Envelope)
        envelope.custom_id.encode()
    except Refusal as refusal:
        code = "invalid_value" if refusal.field in fields else "missing_required_parameter"
        raise invalid(code, refusal.message, refusal.field) from None
    except UnicodeEncodeError:
        raise invalid("invalid_value", "custom_id: it has half an emoji.", "custom_id") from None
    return Line(number, envelope, len(text))


def _differences(line: Line, endpoint: str, first_model: Any) -> Iterator[Fault]:
    url, model = line.envelope.url, line.envelope.body.get("model")
    if line.envelope.method != "POST":
        yield Fault("invalid_value", "The method must be POST.", "method", line.number)
    if url not in ENDPOINTS:
        message = f"The url is {url[:100]!r}. A batch may use {', '.join(ENDPOINTS)}."
        yield Fault("invalid_url", message, "url", line.number)
    elif url != endpoint and endpoint in ENDPOINTS:
        message = f"The url is {url}, and the batch's endpoint is {endpoint}."
        yield Fault("mismatched_url", message, "url", line.number)
    if not (
        model is None or (isinstance(model, str) and model.isprintable() and len(model) <= 256)
    ):
        yield Fault("invalid_value", "The model must be a name.", "body.model", line.number)
    elif model != first_model:
        message = (
            f"A batch has one model. This line has {model!r:.100}, and the first has "
            f"{first_model!r:.100}."
        )
        yield Fault("mismatched_model", message, "body.model", line.number)
