"""What the ready-made predictors share: their source, and parameters that are checked."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args, get_origin

import msgspec

from batchwell.config.settings import ModelSettings
from batchwell.data.choice import Choice
from batchwell.errors import InputError, ModelLoadError, suggest
from batchwell.predictor import Predictor
from batchwell.system import stages
from batchwell.weights import detection, sources

P = TypeVar("P", bound=msgspec.Struct)


class Kind(Predictor, Generic[P]):
    """The config's `options` are defaults for the callers' parameters."""

    Params: type[P]
    default_source: ClassVar[str | None] = None
    choice: Choice | None = None
    fetched: list[sources.Fetched] | None = None
    """Its sources, if they have been fetched already to tell its kind."""
    warming: ClassVar[dict[str, Any]] = {}
    """The parameters with which the example is run to warm the model up."""
    warms_up = True
    """If not, the example is only shown to callers."""
    budget_scale = 1
    """Multiplies the default token budget, which applies if none is measured."""
    overlaps = False
    """Whether several threads may call `predict` at once."""
    is_unpadded = False
    """Whether a micro-batch costs the sum of its rows, and not its rows times the longest."""
    slots: int | None = None
    """With `predict_row`: how many rows are in flight, unless the config says."""
    spare_slots = 0
    """With `predict_row`: the slots that jobs leave free for live callers."""

    def __init__(self, settings: ModelSettings, base: Path, **defaults: Any) -> None:
        self.settings, self._base, self._defaults = settings, base, defaults
        try:
            self.params({})
        except InputError as error:
            raise ModelLoadError(f"In its options: {error}") from None

    def fetch(self) -> list[Path]:
        names = self.settings.sources or [self.default_source or ""]
        with_code = self.settings.trust_remote_code
        found = self.fetched or [sources.load(name, self._base, with_code) for name in names]
        for each in found:
            detection.require(str(self.settings.kind), each.path)
        stages.announce("loading")
        self.revision = "+".join(each.revision for each in found)
        return [each.path for each in found]

    def params(self, given: dict[str, Any]) -> P:
        given, known = self._defaults | given, self.Params.__struct_fields__
        for name in given.keys() - set(known):
            raise InputError(f"it has no parameter {name!r}. {suggest(name, known)}")
        try:
            return msgspec.convert(given, self.Params)
        except msgspec.ValidationError as error:
            fault = str(error).replace("`$.", "`")
            for field in msgspec.structs.fields(self.Params):
                if fault.endswith(f"`{field.name}`") and (words := _words(field.type)):
                    fault += f". Choose from: {', '.join(words)}."
            raise InputError(f"a parameter is wrong: {fault}") from None

    def check_params(self, **params: Any) -> None:
        self.params(params)


def _words(hint: Any) -> list[str]:
    """The values of a `Literal`, which may be optional."""
    if get_origin(hint) is Literal:
        return list(map(str, get_args(hint)))
    return [word for part in get_args(hint) for word in _words(part)]


def extra(module: str, name: str) -> Any:
    """A module that only one of the package's extras installs."""
    # ONNX Runtime and OpenVINO report to their makers, the latter unless this package is missing.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModelLoadError(
            f"It needs {error.name}. In Batchwell's folder, run: pip install '.[{name}]'"
        ) from None
