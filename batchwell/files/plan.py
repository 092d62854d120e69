"""What a file job is asked to do. A detached job's message holds it."""

import codecs
import os
import time
from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal
from uuid import uuid4

import msgspec
import numpy as np
from msgspec import Meta

from batchwell.data.formats import Format
from batchwell.errors import InputError, suggest
from batchwell.files import postgres_options, split_options
from batchwell.files.error_budget import ErrorBudget
from batchwell.files.prompts import options as prompt_options
from batchwell.files.prompts.template import Template
from batchwell.storage import places
from batchwell.store.reports import JobReport

VERSION = 5
"""A plan has the lowest version that holds it, so that only a release that would ignore one of its
options refuses it: 2 with column types, 3 with a prompt or its options, 4 for a batch, and 5 with
any of `_OF_VERSION_5`."""
OPENAI_BATCH: Final = "openai-batch"
STDIN = "-"

FileFormat = Literal[
    "csv",
    "tsv",
    "json",
    "jsonl",
    "lines",
    "parquet",
    "arrow",
    "xlsx",
    "npy",
    "npz",
    "files",
    "openai-batch",
]

DTYPES = {name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}
DTYPES |= {"float32": "float32", "float64": "float64", "bool": "bool", "str": "string"}
DTYPES |= {"date": "date32", "datetime": "timestamp[us]"}
"""The types of --dtype, with Arrow's name for each."""
_SYNONYMS = {"int": "int64", "float": "float64", "boolean": "bool", "string": "str", "text": "str"}

_Count = Annotated[int, Meta(ge=0)]
_Name = Annotated[str, Meta(min_length=1)]
# A job may resume with other values of these options. Its input and model have checks of their own.
_MAY_CHANGE = {"version", "input", "output", "model", "max_errors", "window", "exact_csv"}
_MAY_CHANGE |= {"overwrite", "restart", "by_reference", "update", "own_table"}
_OF_VERSION_5 = {"split", "overlap", "pool", "truncated_column", "update"}
_OF_VERSION_5 |= {"query", "from_table", "table", "key", "own_table"}
_FOR_A_BATCH = {"version", "input", "output", "model", "format", "encoding", "limit"}
_FOR_A_BATCH |= {"max_errors", "window", "overwrite", "restart"}


class Plan(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    version: int
    input: Annotated[list[str], Meta(min_length=1)]
    output: str
    model: str | None = None
    params: dict[str, Any] = {}
    column: list[str] = []
    """Each is COLUMN, NAME=COLUMN or a list of columns."""
    keep: list[str] | None = None
    output_column: _Name = "output"
    limit: _Count | None = None
    format: FileFormat | None = None
    encoding: str | None = None
    delimiter: Annotated[str, Meta(min_length=1, max_length=1)] | None = None
    header_line: _Count | None = None
    quotes: bool | None = None
    backslash_quotes: bool = False
    keep_blank_rows: bool = False
    dtype: list[str] = []
    """Each is COLUMN=TYPE, with a type of `DTYPES`."""
    infer_types: bool = False
    sheet: str | None = None
    paths: bool = False
    by_reference: bool = False
    exact_csv: bool = False
    max_errors: str | None = None
    window: Annotated[int, Meta(gt=0)] | None = None
    overwrite: bool = False
    restart: bool = False
    prompt: str | None = None
    system: str | None = None
    choices: list[str] | None = None
    schema: dict[str, Any] | None = None
    split: Annotated[int, Meta(gt=0)] | None = None
    overlap: _Count = 0
    pool: Literal["mean"] | None = None
    truncated_column: _Name | None = None
    update: bool = False
    query: _Name | None = None
    from_table: _Name | None = None
    table: _Name | None = None
    key: list[str] = []
    own_table: bool = False

    @property
    def asks(self) -> bool:
        """Whether it has any of the options for a language model."""
        return (self.prompt, self.system, self.choices, self.schema) != (None,) * 4

    @property
    def has_postgres(self) -> bool:
        return any(map(places.is_postgres, (*self.input, self.output)))

    @property
    def asked_columns(self) -> list[str]:
        """The model's columns as the user spelled them, by which a reader knows its header."""
        return self.column if self.prompt is None else Template.of(self.prompt).names

    @property
    def deciding(self) -> dict[str, Any]:
        """The options that decide what the rows are, and that are not at their defaults."""
        given = msgspec.to_builtins(self)
        return {name: value for name, value in given.items() if name not in _MAY_CHANGE}


_FORMAT = Format("file job", VERSION, Plan)


def make(input: Any, output: Any, **options: Any) -> Plan:
    """A plan from the arguments of `Client.run` or `batchwell run`."""
    known = [*Plan.__struct_fields__, "prompt_file"]
    for name in options.keys() - set(known):
        raise InputError(f"Unknown option {name!r}. {suggest(name, known[3:])}")
    options = prompt_options.read({name: v for name, v in options.items() if v is not None})
    if isinstance(named := options.get("column"), Mapping):
        options["column"] = [f"{name}={column}" for name, column in named.items()]
    for name in options.keys() & {"column", "keep", "key"}:
        options[name] = _listed(options[name])
    if isinstance(key := options.get("key"), list | tuple):
        options["key"] = [name.strip() for names in key for name in str(names).split(",")]
    options["dtype"] = _dtypes(options.get("dtype", ()))
    version = 2 if options["dtype"] or options.get("infer_types") else 1
    version = version if options.keys().isdisjoint(prompt_options.NAMES) else 3
    if options.get("format") == OPENAI_BATCH:
        version, options = 4, {"max_errors": "100%"} | options
    version = 5 if any(map(options.get, _OF_VERSION_5)) else version
    if "max_errors" in options:
        options["max_errors"] = str(options["max_errors"])
    if options.get("delimiter") in ("tab", "\\t"):
        options["delimiter"] = "\t"
    try:
        options["input"] = list(map(_absolute, _listed(input)))
        options |= {"output": _absolute(output), "version": version}
        return loads(msgspec.json.encode(options))
    except (TypeError, UnicodeError) as error:
        raise InputError(
            f"A file job takes paths, and options that JSON can hold: {error}"
        ) from None


def loads(data: str | bytes) -> Plan:
    plan = _FORMAT.load(data, lambda cause: InputError(f"A bad option: {cause}"))
    try:
        "".encode(codecs.lookup(plan.encoding or "utf-8").name)
    except LookupError:
        raise InputError(f"Unknown --encoding {plan.encoding!r}. Use Python's name.") from None
    if plan.delimiter in ("\r", "\n", '"'):
        raise InputError(f"{plan.delimiter!r} cannot be the --delimiter.")
    for text in plan.dtype:
        column, _, name = text.rpartition("=")
        if not column or name not in DTYPES:
            known = ", ".join(["int", "float", *sorted(DTYPES)])
            raise InputError(f"--dtype is COLUMN=TYPE, not {text!r}. The types are {known}.")
    ErrorBudget.of(plan.max_errors)
    if plan.format == OPENAI_BATCH:
        for name in sorted(msgspec.to_builtins(plan).keys() - _FOR_A_BATCH):
            flag = {"params": "param"}.get(name, name).replace("_", "-")
            raise InputError(f"--{flag} does not go with a batch, whose lines say what they ask.")
    split_options.check(plan)
    postgres_options.check(msgspec.to_builtins(plan))
    if plan.update and plan.overwrite:
        raise InputError("Give --update to reuse what the output holds, or --overwrite. Not both.")
    if plan.prompt is not None:
        Template.of(plan.prompt)
        if plan.by_reference:
            raise InputError("A prompt is filled where the job runs, and so not --by-reference.")
    return plan


def first_report(plan: Plan, id: str | None = None) -> JobReport:
    first, *others = map(places.shown, plan.input)
    return JobReport(
        id=id or f"file-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid4().hex[:6]}",
        state="starting",
        model=plan.model,
        input=f"{first} and {len(others):,} more" if others else first,
        output=places.shown(plan.output),
    )


def _dtypes(given: Any) -> list[str]:
    """In one spelling, so that a job resumes with `int` as with `int64`."""
    if isinstance(given, Mapping):
        given = [f"{column}={_type_name(kind)}" for column, kind in given.items()]
    found = []
    for text in given if isinstance(given, list | tuple) else [given]:
        column, equals, name = str(text).rpartition("=")
        name = name.strip().lower()
        found.append(f"{column}={_SYNONYMS.get(name, name)}" if equals else str(text))
    return found


def _type_name(kind: Any) -> str:
    if isinstance(kind, str | np.dtype):
        return str(kind)
    return kind.__name__ if isinstance(kind, type) else repr(kind)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _absolute(path: Any) -> str:
    return path if path == STDIN else places.absolute(os.fspath(path))
