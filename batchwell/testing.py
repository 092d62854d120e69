"""A model in the caller's own process and thread, with no Redis, for tests and debuggers."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell.config import settings as config
from batchwell.config.settings import PIPELINE, ModelSettings
from batchwell.data import batches, failures, unsendable, wire
from batchwell.data.batches import Batch, Indices
from batchwell.data.work import Lane
from batchwell.errors import ConfigError, InputError
from batchwell.predictor import Predictor
from batchwell.runtime.model import LoadedModel, OutputError
from batchwell.runtime.protocol import Load
from batchwell.runtime.scheduler import Budget, Numbers, Scheduler
from batchwell.submit import admission

__all__ = ["InProcess"]


class InProcess:
    """Loads and calls a model as a worker does, but an exception in it is raised as it is.

    `model` is a `Predictor` or its class, a configured name, "module:Class", a hub id or a folder.
    `settings` are those of a model in batchwell.toml, such as `kind`, `options` or `source`.
    """

    def __init__(
        self,
        model: Predictor | type[Predictor] | str | Path | None = None,
        *,
        device: str = "cpu",
        **settings: Any,
    ) -> None:
        if model is None or isinstance(model, str | Path):
            self._model = LoadedModel(_named(str(model or ""), device, settings))
        else:
            self._model = LoadedModel(*_given(model, device, settings))
        self._model.warm()

    @property
    def kind(self) -> str | None:
        return self._model.kind

    @property
    def predictor(self) -> Any:
        return self._model.predictor

    def infer(self, batch: Any, params: Mapping[str, Any] | None = None) -> Any:
        """What `Client.infer` would return."""
        params = self._checked(params, is_stream=False)
        if not batches.count(batch := _received(batch)):
            return self._for_no_rows(batch, params)
        prepared, costs = self._prepared(batch, params)
        places, parts = list(self._micro_batches(costs)), []
        for rows in places:
            outputs = self._model.predict(batches.take(prepared, rows), params)
            # A copy, as the predictor may write its next outputs to the same buffer.
            parts.append(batches.take(outputs, np.arange(len(rows))))
        return self._returned(batches.take(batches.join(parts), np.argsort(np.concatenate(places))))

    def stream(
        self, batch: Any, params: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """What `Client.stream` would yield."""
        if not self._model.streams:
            yield from enumerate(batches.rows(self.infer(batch, params)))
            return
        params = self._checked(params, is_stream=True)
        if batches.count(batch := _received(batch)):
            prepared, _ = self._prepared(batch, params)
            yield from (tuple(wire.loads(piece)) for piece in self._model.stream(prepared, params))

    def _checked(self, params: Mapping[str, Any] | None, is_stream: bool) -> dict[str, Any]:
        received = wire.loads(wire.dumps(admission.checked_params(params)))
        self._model.check(received, is_stream)
        return received

    def _prepared(self, batch: Batch, params: dict[str, Any]) -> tuple[Batch, Numbers]:
        prepared, costs = self._model.prepare(batch, params)
        self._model.truncated(prepared)  # A worker calls this hook too, so it must not raise.
        return prepared, costs

    def _for_no_rows(self, batch: Batch, params: dict[str, Any]) -> Batch:
        """As on a worker: the model gives the answer its shape, if it can take no rows."""
        try:
            return self._returned(self._model.predict(self._prepared(batch, params)[0], params))
        except Exception:
            return []

    def _micro_batches(self, costs: Numbers) -> Iterator[Indices]:
        slots = self._model.slots
        budget = Budget(rows=slots, tokens=slots) if slots else self._model.budget
        scheduler: Scheduler[None] = Scheduler(budget, time.monotonic)
        scheduler.add(None, Lane.INTERACTIVE, None, costs)
        while not scheduler.is_empty:
            yield from (rows for _, rows in scheduler.cut())

    def _returned(self, outputs: Batch) -> Batch:
        lead = f"Model {self._model.name!r} gave a bad output"
        try:
            return wire.loads(wire.dumps(outputs))
        except InputError as error:
            for row, cause in unsendable.find(outputs, wire.buffers):
                raise failures.on_row(OutputError, lead, row, str(cause)) from None
            raise OutputError(f"{lead}. {error}") from None


def _received(batch: Any) -> Batch:
    return batches.as_batch(wire.loads(unsendable.encode(batches.as_batch(batch), False)))


def _named(model: str, device: str, changes: dict[str, Any]) -> Load:
    found = config.load(path := config.config_path())
    if not (model := model or found.default_model or ""):
        raise InputError(f"Name a model: {', '.join(found.models)}.")
    found = found.only(model, changes.get("kind"))
    name = found.default_model or model
    if (settings := found.models[name]).kind == PIPELINE:
        steps = ", ".join(settings.members)
        raise InputError(f"A pipeline runs only on workers. Try one of its steps: {steps}.")
    folder = path.parent if path else Path.cwd()
    return Load(name, _changed(settings, changes), device, str(folder))


def _given(model: Any, device: str, changes: dict[str, Any]) -> tuple[Load, Predictor]:
    kind = model if isinstance(model, type) else type(model)
    if not issubclass(kind, Predictor):
        raise InputError(f"{kind.__name__} must be a subclass of batchwell.Predictor.")
    if model is not kind and changes.get("options"):
        raise ConfigError("options are for a class: an instance has been given its own.")
    settings = _changed(ModelSettings(predictor="given:Predictor"), changes)
    predictor = kind(**settings.options) if model is kind else model
    return Load(kind.__name__, settings, device, str(Path.cwd())), predictor


def _changed(settings: ModelSettings, changes: dict[str, Any]) -> ModelSettings:
    given = {name: value for name, value in changes.items() if value is not None}
    if isinstance(given.get("source"), Path):
        given["source"] = str(given["source"])
    table = msgspec.structs.asdict(settings) | given
    return config.convert(table, ModelSettings, "InProcess")
