"""Loads a predictor, and calls its methods with every answer checked."""

import hashlib
import inspect
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell.config.roots import Roots
from batchwell.data import batches, failures, tensors, wire
from batchwell.data.batches import Batch
from batchwell.data.choice import Choice
from batchwell.data.signature import Sketch
from batchwell.errors import BatchwellError, InputError, PredictorError, suggest
from batchwell.predictor import Predictor
from batchwell.runtime.construction import construct
from batchwell.runtime.cores import Cores, Slots
from batchwell.runtime.event_loop import EventLoop
from batchwell.runtime.hooks import Hook, own, runs_by_row
from batchwell.runtime.protocol import Load, Ready
from batchwell.runtime.references import References
from batchwell.runtime.scheduler import Budget, Numbers
from batchwell.weights import sources

_ROWS = 64
_ROWS_WITH_COSTS = 1024
# A CPU is as fast on a small micro-batch, and a request waits for at most one.
_CPU_TOKENS = 1024
_GPU_TOKENS = 16384
_MOST_EXAMPLE_BYTES = 2**22


class OutputError(PredictorError):
    """The predictor returned the wrong thing. No single row is to blame."""


class LoadedModel:
    def __init__(self, load: Load, predictor: Predictor | None = None) -> None:
        """It makes the predictor that the settings name, unless it is given one."""
        self.name, self.kind = load.model, None
        if predictor is None:
            predictor, self.kind = construct(load.settings, Path(load.folder))
        self._predictor, sourced = predictor, None
        if load.settings.predictor and load.settings.sources:
            predictor.source, sourced = sources.load(load.settings.sources[0], Path(load.folder))
        self.timeout_s, self.max_rows_per_s = load.settings.timeout_s, load.settings.max_rows_per_s
        self._most_rows, by_row = load.settings.max_batch_rows, runs_by_row(predictor)
        if inspect.iscoroutine(loading := predictor.load(load.device)):  # type: ignore[func-returns-value]
            self.event_loop.run(loading)
        self.slots = (self._most_rows or self._of_kind("slots", None) or _ROWS) if by_row else 0
        """How many rows are in flight, if it has `predict_row`. Otherwise 0."""
        self.signature = self._of_kind("signature", None)
        self._sketch: Sketch | None = None
        self._example: bytes | None = None
        stream = self._of_kind("stream_row", None) or own(predictor, "stream")
        check = own(predictor, "check_params")
        self.streams = stream is not None
        self._stream = Hook(stream or (lambda rows: ()))
        self._check = Hook(check or (lambda: None), positional=0)
        self.precision = predictor.precision and str(predictor.precision)
        self.revision = _revision(predictor, load.settings.options)
        self.revision += f"+{sourced}" if sourced else ""
        self._has_roots = bool(load.read_roots)
        self._references = References(Roots.of("read_roots", load.read_roots, Path(load.folder)))
        self._is_truncated = own(predictor, "is_truncated")
        self._has_costs = type(predictor).cost is not Predictor.cost and not by_row
        self._has_prepare = type(predictor).prepare is not Predictor.prepare
        self._predict = Hook(predictor.predict_row if by_row else predictor.predict)
        self._prepare = Hook(predictor.prepare) if self._has_prepare else Hook(lambda rows: rows)
        self.choice: Choice | None = self._of_kind("choice", None)
        if by_row:
            spare = self._of_kind("spare_slots", 0)
            self.cores: Cores = Slots(self.slots, spare, bool(self.max_rows_per_s))
            self.budget = Budget(rows=1, tokens=1)
        else:
            self.cores = Cores(self._of_kind("overlaps", False), load.device == "cpu")
            self.budget = self._budget(load)

    def _budget(self, load: Load) -> Budget:
        tokens = _CPU_TOKENS if load.device == "cpu" else _GPU_TOKENS
        tokens *= self._of_kind("budget_scale", 1)
        tokens = (self.choice and self.choice.batch_tokens) or tokens
        rows = self._most_rows or (_ROWS_WITH_COSTS if self._has_costs else _ROWS)
        rows = max(int(min(rows, self.max_rows_per_s or rows)), 1)
        tokens = load.settings.max_batch_tokens or (tokens if self._has_costs else rows)
        if self.choice:
            self.choice = msgspec.structs.replace(self.choice, batch_tokens=tokens)
        return Budget(rows, tokens, is_padded=not self._of_kind("is_unpadded", False))

    @cached_property
    def event_loop(self) -> EventLoop:
        return EventLoop(threads=self._most_rows or _ROWS)

    @property
    def predictor(self) -> Predictor:
        return self._predictor

    @property
    def is_quick_to_prepare(self) -> bool:
        return not (self._has_prepare or self._has_costs or self._has_roots)

    def ready(self) -> Ready:
        # Callers' rows meet in `predict` anyway, but a user's `prepare` may count on having one's.
        shared_rows = self.budget.rows if self.choice or not self._has_prepare else 0
        return Ready(
            self.precision,
            self.revision,
            self.streams,
            self.signature,
            self.choice,
            0 if self.slots else shared_rows,  # In one request, all would wait for the slowest.
            self._sketch,
            self._example,
            self.kind,
            self.slots,
        )

    def warm(self) -> None:
        if (example := self._predictor.example) is None:
            return
        # A model whose values cannot travel, or fit no tensor, is served all the same.
        with suppress(BatchwellError):
            encoded = wire.dumps(batches.of_one(example))
            self._example = encoded if len(encoded) <= _MOST_EXAMPLE_BYTES else None
        params, hooks = self._of_kind("warming", {}), (self._prepare, self._predict)
        if self._of_kind("warms_up", True) and not self._missing(params, hooks):
            outputs = self.predict(self.prepare(batches.of_one(example), params)[0], params)
            with suppress(Exception):
                self._sketch = tensors.sketch(batches.of_one(example), outputs, bool(self.kind))

    def check(self, params: dict[str, Any], is_stream: bool = False) -> None:
        hooks = (self._prepare, self._stream if is_stream else self._predict)
        for name in params:
            if not any(hook.takes(name) for hook in hooks):
                known = suggest(name, {name for hook in hooks for name in hook.names})
                raise failures.of_params(f"Model {self.name!r} has no parameter {name!r}. {known}")
        if missing := self._missing(params, hooks):
            raise failures.of_params(f"Model {self.name!r} needs params: {', '.join(missing)}.")
        try:
            if not self._check.required:  # If it needs arguments, it only shares the hook's name.
                self._check(params)
        except InputError as error:
            raise failures.of_params(f"Model {self.name!r}: {error}") from None

    def text_limit(self, params: dict[str, Any]) -> bytes:
        """Its `TextLimit` with these parameters, packed."""
        self.check(params)
        try:
            if (limit := self._of_kind("text_limit", None)) is None:
                raise InputError("it has no tokenizer.")
            return limit(**params).packed()
        except InputError as error:
            raise InputError(f"--split cannot count tokens for {self.name!r}: {error}") from None

    def read(self, batch: Batch) -> Batch:
        """The rows, with each file's contents in place of its name."""
        return self._references.read(batch)

    def prepare(self, batch: Batch, params: dict[str, Any]) -> tuple[Batch, Numbers]:
        """The prepared rows, and the cost of each."""
        prepared = self._checked(self._prepare(params, batch), batches.count(batch), "prepare")
        if not self._has_costs:
            return prepared, np.ones(batches.count(batch), np.intp)
        return prepared, np.fromiter(map(self._predictor.cost, batches.rows(prepared)), np.intp)

    def truncated(self, prepared: Batch) -> list[int]:
        if (is_truncated := self._is_truncated) is None:
            return []
        return [index for index, row in enumerate(batches.rows(prepared)) if is_truncated(row)]

    def predict(self, batch: Batch, params: dict[str, Any]) -> Batch:
        if self.slots:
            rows = (self.predict_row(row, params) for row in batches.rows(batch))
            return batches.join(self.event_loop.gather(rows) or [[]])
        return self._checked(self._predict(params, batch), batches.count(batch), "predict")

    async def predict_row(self, row: Any, params: dict[str, Any]) -> Batch:
        """A batch of the one output."""
        output = await self._predict(params, row)
        try:
            return batches.as_batch(batches.of_one(output))
        except InputError as error:
            raise OutputError(f"predict_row() gave a bad output. {error}") from None

    async def stream_row(
        self, row: Any, index: int, params: dict[str, Any]
    ) -> AsyncGenerator[bytes, None]:
        """Each piece encoded, with the row's index. Only a built-in kind streams by row."""
        async with aclosing(self._stream(params, row)) as pieces:
            async for piece in pieces:
                yield wire.dumps([index, piece])

    def stream(self, batch: Batch, params: dict[str, Any]) -> Generator[bytes, None, None]:
        """Each piece encoded, with its row."""
        if self.slots:
            for index, row in enumerate(batches.rows(batch)):
                yield from self.event_loop.iterate(self.stream_row(row, index, params))
            return
        pieces, rows = iter(self._stream(params, batch)), batches.count(batch)
        try:
            for item in pieces:
                is_pair = isinstance(item, tuple | list) and len(item) == 2
                if not (is_pair and isinstance(item[0], int | np.integer) and 0 <= item[0] < rows):
                    raise OutputError(
                        f"Model {self.name!r}: stream() must yield (row index, piece)."
                    )
                try:
                    encoded = wire.dumps([int(item[0]), item[1]])
                except InputError as error:
                    raise OutputError(f"Model {self.name!r} gave a bad piece. {error}") from None
                yield encoded
        finally:
            getattr(pieces, "close", lambda: None)()

    def _of_kind(self, name: str, default: Any) -> Any:
        """An attribute of a built-in kind. In a user's predictor the name may mean anything."""
        return getattr(self._predictor, name, default) if self.kind else default

    def _missing(self, params: dict[str, Any], hooks: tuple[Hook, Hook]) -> list[str]:
        return sorted({name for hook in hooks for name in hook.required} - params.keys())

    def _checked(self, returned: Any, rows: int, method: str) -> Batch:
        said = f"Model {self.name!r}: {method}() must return one output per row"
        if isinstance(returned, tuple):
            raise OutputError(f"{said}, not a tuple. Return a list, or a dict of named outputs.")
        try:
            outputs = batches.as_batch(returned)
        except InputError as error:
            raise OutputError(f"{said}. {error}") from None
        if batches.count(outputs) != rows:
            raise OutputError(f"{said}, but returned {batches.count(outputs)} for {rows} rows.")
        return outputs


def _revision(predictor: Predictor, options: dict[str, Any]) -> str:
    """The predictor's `revision`, or else a digest of its module; plus a digest of any options."""
    kind, code = type(predictor), b""
    with suppress(OSError, TypeError):  # It was imported from a zip file, or made at run time.
        code = Path(inspect.getfile(kind)).read_bytes()
    revision = str(predictor.revision or f"code-{_digest(kind.__name__.encode() + code)}")
    if options:
        # A test may pass any object.
        encoded = msgspec.json.encode(options, enc_hook=repr, order="sorted")
        revision += f"+options-{_digest(encoded)}"
    return revision


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def describe(error: BaseException) -> str:
    """An error from a predictor, with the last line of its own code that it came through."""
    if isinstance(error, BatchwellError):
        return failures.encodable(str(error))
    where = f" ({line})" if (line := failures.line_of(error)) else ""
    return failures.encodable(f"{type(error).__name__}: {error}{where}")
