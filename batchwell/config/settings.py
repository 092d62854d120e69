"""batchwell.toml: the models that workers serve. Callers never read the file."""

import difflib
import json
import re
import tomllib
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import force_setattr, replace

from batchwell.config import environment, servers
from batchwell.config.graph import Graph, Step, in_order
from batchwell.config.split import MOST_QUERY_ROWS, Split
from batchwell.errors import ConfigError, UnknownModelError, suggest

DEFAULT_SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_CHUNK_ROWS = 256

# Each kind's predictor, by name: only a predictor process may import it.
KINDS = {
    "embed": "batchwell.kinds.embed:Embedder",
    "classify": "batchwell.kinds.classify:Classifier",
    "rerank": "batchwell.kinds.classify:Reranker",
    "entities": "batchwell.kinds.entities:EntityFinder",
    "zero-shot": "batchwell.kinds.zero_shot:ZeroShotClassifier",
    "generate": "batchwell.kinds.generate:Generator",
    "chat": "batchwell.kinds.chat:Chat",
    "classify-image": "batchwell.kinds.images:ImageClassifier",
    "embed-image": "batchwell.kinds.embed_image:ImageEmbedder",
    "transcribe": "batchwell.kinds.transcribe:Transcriber",
    "torch": "batchwell.kinds.torch_file:TorchFile",
    "onnx": "batchwell.kinds.onnx_file:OnnxFile",
    "lookup": "batchwell.kinds.lookup:Lookup",
}
PIPELINE = "pipeline"

_PRETRAINED = KINDS.keys() - {"torch", "onnx", "lookup"}
_HAVE_INT8 = ("embed", "classify", "rerank", "entities", "zero-shot")
_ONLY_FOR: dict[str, Container[str | None]] = {
    "source": {None, *KINDS} - {"lookup"},
    "options": {None, *KINDS},
    "precision": _PRETRAINED,
    "calibration": _HAVE_INT8,
    "trust_remote_code": _PRETRAINED,
    "engine": {"chat"},
    "engine_args": {"chat"},
    "url": {"chat"},
    "api_key_env": {"chat"},
    "max_rows_per_s": {None, *KINDS},
    "steps": {PIPELINE},
    "output": {PIPELINE},
}

_CLASS = re.compile(r"[\w.]+:(\w+)")

_Positive = Annotated[int, Meta(gt=0)]
_T = TypeVar("_T", bound=Struct)


class ModelSettings(Struct, frozen=True, kw_only=True):
    kind: str | None = None
    source: str | Annotated[list[str], Meta(min_length=1)] | None = None
    trust_remote_code: bool = False
    steps: list[str] | dict[str, Step] | None = None
    output: str | list[str] | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] | None = None
    calibration: Annotated[str, Meta(min_length=1)] | None = None
    predictor: str | None = None
    options: dict[str, Any] = {}
    engine: Literal["vllm", "sglang", "llama.cpp"] | None = None
    engine_args: list[str] = []
    url: str | None = None
    api_key_env: str | None = None
    queues: Annotated[list[str], Meta(min_length=1)] | None = None
    replicas: _Positive = 1
    max_batch_rows: _Positive | None = None
    max_batch_tokens: _Positive | None = None
    max_rows_per_s: Annotated[float, Meta(ge=0.001, le=1e9)] | None = None
    chunk_rows: _Positive | None = None
    piece_rows: _Positive | None = None
    gpu_min_rows: _Positive | None = None
    timeout_s: Annotated[float, Meta(gt=0)] = 300

    def __post_init__(self) -> None:
        if self.kind and self.predictor:
            raise ValueError("set either kind or predictor, as your own predictor has no kind")
        if not self.predictor:
            self._settle_server()
        if not (self.kind or self.predictor or self.source):
            raise ValueError('set a source, or either kind = "embed" or predictor = "module:Class"')
        if self.kind not in (None, *(kinds := [*KINDS, PIPELINE])):
            raise ValueError(f"unknown kind {self.kind!r}. {suggest(self.kind or '', kinds)}")
        if self.predictor and not _CLASS.fullmatch(self.predictor):
            raise ValueError(f'predictor must look like "module:Class", not {self.predictor!r}')
        if (self.gpu_min_rows or 0) > (most := self.chunk_rows or MOST_QUERY_ROWS):
            raise ValueError(f"gpu_min_rows is above chunk_rows, and over {most} rows make a job")
        if self.kind or self.predictor:  # Otherwise this waits until its files have told its kind.
            self._require_fit_for_kind()

    def of_kind(self, kind: str, where: str) -> "ModelSettings":
        """These settings, checked for that kind. `where` opens an error's message."""
        return convert(msgspec.structs.asdict(self) | {"kind": kind}, ModelSettings, where)

    def _settle_server(self) -> None:
        """A GGUF file implies llama.cpp, and an engine or a url implies the kind."""
        if self.url is None and servers.is_gguf(self.source):
            if self.kind not in (None, "chat"):
                raise ValueError(f'a GGUF file runs as kind "chat", and not as {self.kind!r}')
            if self.engine not in (None, "llama.cpp"):
                raise ValueError(f"a GGUF file runs in llama.cpp, and not in {self.engine}")
            force_setattr(self, "engine", "llama.cpp")
        if self.kind is None and (self.engine or self.url is not None):
            force_setattr(self, "kind", "chat")
        given = msgspec.structs.asdict(self)
        unset: tuple[object, ...] = (None, False, [], "auto")
        servers.require_consistent(
            {k: v for k, v in given.items() if v not in unset and (k, v) != ("replicas", 1)}
        )

    def _require_fit_for_kind(self) -> None:
        for name, takers in _ONLY_FOR.items():
            if getattr(self, name) and self.kind not in takers:
                what = f"kind {self.kind!r}" if self.kind else "a predictor, which takes options"
                raise ValueError(f"{name} does not go with {what}")
        if self.precision == "int8" and self.kind not in _HAVE_INT8:
            raise ValueError(f"int8 is only for the kinds {', '.join(_HAVE_INT8)}")
        if self.calibration and self.precision not in (None, "auto", "int8"):
            raise ValueError(f"calibration is for int8, and does not go with {self.precision}")
        if isinstance(self.source, list) and self.kind != "generate":
            raise ValueError('only kind = "generate" takes a list of sources')
        if self.kind == PIPELINE and self.split:
            raise ValueError("a pipeline is not routed by size, but each of its steps may be")
        if self.kind == PIPELINE:
            _ = self.graph
        elif self.url and not self.source:
            raise ValueError("url needs a source: the name of the model on that server")
        elif self.kind not in (None, "embed", "lookup") and not self.source:
            raise ValueError(f"kind {self.kind!r} needs a source")

    @property
    def sources(self) -> list[str]:
        """Those that name files. With a `url`, the source is only the server's name for it."""
        if self.url:
            return []
        return [self.source] if isinstance(self.source, str) else self.source or []

    @property
    def split(self) -> Split | None:
        is_set = self.piece_rows or self.gpu_min_rows
        return Split(self.piece_rows, self.gpu_min_rows) if is_set else None

    @property
    def graph(self) -> Graph:
        return Graph.of(self.steps, self.output)

    @property
    def members(self) -> list[str]:
        """The models that it calls, if it is a pipeline."""
        return self.graph.models if self.kind == PIPELINE else []

    def served_on(self, queue: str) -> bool:
        return self.queues is None or queue in self.queues


class Terms(Struct, frozen=True, kw_only=True):
    """The settings that callers keep to, and so learn from the workers."""

    retention_s: _Positive = 24 * 60 * 60
    lease_s: Annotated[float, Meta(ge=2, le=3600)] = 15
    max_rows: _Positive = 50_000_000
    max_batch_bytes: _Positive = 16 * 2**30
    max_waiting: _Positive = 100_000
    max_redis_bytes: _Positive | None = None


class Settings(Terms, frozen=True, kw_only=True):
    default_model: str | None = None
    models: dict[str, ModelSettings] = {}
    read_roots: list[str] = []
    write_roots: list[str] = []
    watch: bool = False

    def __post_init__(self) -> None:
        name = self.default_model
        if name is not None and name not in self.models:
            raise ValueError(f"unknown default_model {name!r}. {suggest(name, self.models)}")
        in_order({name: model.members for name, model in self.models.items()}, "model")

    @property
    def terms(self) -> Terms:
        return Terms(**{name: getattr(self, name) for name in Terms.__struct_fields__})

    def only(self, model: str, kind: str | None = None) -> "Settings":
        """These settings with one model: a configured one, module:Class, a folder or a hub id."""
        if model in self.models:
            name, names = model, [model]
            for each in names:
                names += self.models[each].members
            models = {each: self.models[each] for each in names}
        else:
            name, found = self._unconfigured(model)
            models = {name: found}
        if kind:
            models[name] = models[name].of_kind(kind, model)
        return replace(self, models=models, default_model=name)

    def _unconfigured(self, model: str) -> tuple[str, ModelSettings]:
        path = Path(model).expanduser()
        file, is_in_file, name = model.partition(".py:")
        dotted = f"{'.'.join(Path(file).parts)}:{name}" if is_in_file else model
        if not path.exists() and dotted[:1] != "." and (named := _CLASS.fullmatch(dotted)):
            return named[1], ModelSettings(predictor=named[0])
        if (is_in_file and not path.exists()) or (path.suffix == ".py" and path.is_file()):
            raise ConfigError(
                f"{model} is not a module:Class. Name a predictor as in my_model:Scorer, with a "
                "module that Python can import from the current folder."
            )
        if not path.exists() and difflib.get_close_matches(model, self.models, cutoff=0.8):
            raise UnknownModelError(f"Unknown model {model!r}. {suggest(model, self.models)}")
        # The hub's cache links a GGUF file to a blob, whose name would not tell the format.
        found = path.absolute() if servers.is_gguf(model) else path.resolve()
        source = str(found) if path.exists() or model.startswith(".") else model
        return re.sub(r"[^\w.-]", "-", Path(source).name), ModelSettings(source=source)


def config_path() -> Path | None:
    if named := environment.variable("CONFIG"):
        return Path(named).expanduser().absolute()
    nearby = Path("batchwell.toml").absolute()
    return nearby if nearby.exists() else None


def load(path: Path | None) -> Settings:
    """The settings in the file, or the built-in ones for None."""
    table = _read(path) if path else {}
    tables = table.get("models") or {"minilm": {"kind": "embed"}}
    if not isinstance(tables, dict):
        raise ConfigError(f"{path}: give each model a table of its own, as in [models.mine].")
    models = {}
    for name, model in tables.items():
        where = f"{path}, [models.{name}]"
        if not re.fullmatch(r"[\w.-]+", name):
            raise ConfigError(f"{where}: a model's name takes letters, digits, '_', '.' and '-'.")
        models[name] = convert(model, ModelSettings, where)
    if len(models) == 1:
        table.setdefault("default_model", *models)
    return convert(table | {"models": models}, Settings, str(path))


def _read(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        # Windows editors and PowerShell write a byte-order mark, and at times UTF-16.
        return tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None


def convert(table: Any, kind: type[_T], where: str) -> _T:
    known = kind.__struct_fields__
    for key in table if isinstance(table, dict) else ():
        if key not in known:
            raise ConfigError(f"{where}: unknown setting {key!r}. {suggest(key, known)}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{where}: {str(error).replace('`$.', '`')}") from None
