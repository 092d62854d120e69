"""Loads a predictor, and calls its methods with every answer checked."""

import hashlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Generator
from contextlib import suppress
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
from batchwell.runtime.cores import Cores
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
_LIBRARIES = (os.fspath(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")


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
        predictor.load(load.device)
        self.signature = self._of_kind("signature", None)
        self._warming = self._of_kind("warming", {})
        self._sketch: Sketch | None = None
        self._example: bytes | None = None
        stream, check = _own(predictor, "stream"), _own(predictor, "check_params")
        self.streams = stream is not None
        self._stream = _Hook(stream or (lambda rows: ()))
        self._check = _Hook(check or (lambda: None), positional=0)
        self.precision = predictor.precision and str(predictor.precision)
        self.revision = _revision(predictor, load.settings.options)
        self.revision += f"+{sourced}" if sourced else ""
        self._has_roots = bool(load.read_roots)
        self._references = References(Roots.of("read_roots", load.read_roots, Path(load.folder)))
        self._is_truncated = _own(predictor, "is_truncated")
        self._has_costs = type(predictor).cost is not Predictor.cost
        self._has_prepare = type(predictor).prepare is not Predictor.prepare
        self._predict = _Hook(predictor.predict)
        self._prepare = _Hook(predictor.prepare) if self._has_prepare else _Hook(lambda rows: rows)
        self.choice: Choice | None = self._of_kind("choice", None)
        self.cores = Cores(self._of_kind("overlaps", False), load.device == "cpu")
        tokens = _CPU_TOKENS if load.device == "cpu" else _GPU_TOKENS
        tokens *= self._of_kind("budget_scale", 1)
        tokens = (self.choice and self.choice.batch_tokens) or tokens
        rows = load.settings.max_batch_rows or (_ROWS_WITH_COSTS if self._has_costs else _ROWS)
        self.budget = Budget(
            rows,
            load.settings.max_batch_tokens or (tokens if self._has_costs else rows),
            is_padded=not self._of_kind("is_unpadded", False),
        )
        if self.choice:
            self.choice = msgspec.structs.replace(self.choice, batch_tokens=self.budget.tokens)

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
            shared_rows,
            self._sketch,
            self._example,
            self.kind,
        )

    def warm(self) -> None:
        if (example := self._predictor.example) is None:
            return
        # A model whose values cannot travel, or fit no tensor, is served all the same.
        with suppress(BatchwellError):
            encoded = wire.dumps(batches.of_one(example))
            self._example = encoded if len(encoded) <= _MOST_EXAMPLE_BYTES else None
        if not self._missing(params := self._warming, (self._prepare, self._predict)):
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
        rows = batches.count(batch)
        return self._checked(self._predict(params, batch), rows, "predict")

    def stream(self, batch: Batch, params: dict[str, Any]) -> Generator[bytes, None, None]:
        """Each piece encoded, with its row."""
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

    def _missing(self, params: dict[str, Any], hooks: tuple["_Hook", "_Hook"]) -> list[str]:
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


class _Hook:
    """A predictor's method, called with those of the caller's parameters that it takes."""

    def __init__(self, method: Callable[..., Any], positional: int = 1) -> None:
        self._method = method
        rest = list(inspect.signature(method).parameters.values())[positional:]
        named = [p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in rest)
        self.names = {p.name for p in named}
        self.required = {p.name for p in named if p.default is p.empty}

    def takes(self, name: str) -> bool:
        return self._takes_any or name in self.names

    def __call__(self, params: dict[str, Any], *positional: Batch) -> Any:
        return self._method(*positional, **{k: v for k, v in params.items() if self.takes(k)})


def _own(predictor: Predictor, name: str) -> Callable[..., Any] | None:
    """Its class's own method. An attribute, such as a CUDA `stream`, may have the same name."""
    method = getattr(type(predictor), name)
    is_own = inspect.isfunction(method) and method is not getattr(Predictor, name)
    return method.__get__(predictor) if is_own else None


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
    frames = [(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]
    own = [(file, line) for file, line in frames if not file.startswith(_LIBRARIES)]
    where = f" ({Path(own[-1][0]).name}, line {own[-1][1]})" if own else ""
    return failures.encodable(f"{type(error).__name__}: {error}{where}")
