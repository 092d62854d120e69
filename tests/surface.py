"""The public surface as pairs of a subject and a fact, and the file that stores them.

Anything that is added makes new pairs, and anything that is removed or changed loses one. This
module lists what Python can see, and `served_surface` lists what needs a worker and a gateway.
"""

import dataclasses
import inspect
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from unittest import mock

import celery
import msgspec
import typer

import batchwell
import client
import tasks
from batchwell.config.settings import Settings  # Internal, and nothing public shows the defaults.
from client.cli import cli

_BETWEEN = " | "
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
_VARIABLES = ("API_KEY", "CACHE", "CONFIG", "DEVICE", "MODEL_KEY", "MODEL_KEY_FILE", "REDIS_URL")
_CONSTRAINTS = re.compile(r"default|const|(exclusive)?(min|max).*", re.IGNORECASE)


def dumps(pairs):
    facts = defaultdict(dict)
    for subject, fact in pairs:
        facts[subject][fact] = None
    return "".join(f"{subject}: {_BETWEEN.join(facts[subject])}\n" for subject in sorted(facts))


def loads(text):
    lines = (line.partition(": ") for line in text.splitlines() if not line.startswith("#"))
    return {(subject, fact) for subject, _, facts in lines for fact in facts.split(_BETWEEN)}


def library():
    for name in batchwell.__all__:
        yield "batchwell.__all__", name
        if inspect.isclass(found := getattr(batchwell, name)):
            yield from _class(f"batchwell.{name}", found)
    if client.Client is batchwell.Client:
        yield "client.Client", "is batchwell.Client"


def _class(subject, kind):
    if issubclass(kind, Exception):
        yield from _error(subject, kind)
    elif kind is not batchwell.Job:  # Users never call its constructor.
        yield from _signature(f"{subject}()", inspect.signature(kind).parameters.values())
    if inspect.isabstract(kind) or kind is batchwell.Predictor:
        # A class with `predict` alone must stay enough, though `predict_row` may replace it.
        needed = sorted({"predict", *kind.__abstractmethods__})
        yield subject, f"must override ({', '.join(needed)})"
    fields = getattr(kind, "__struct_fields__", ())
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    yield from ((subject, f"field {name}") for name in fields)
    own = [base for base in kind.__mro__ if base.__module__.startswith("batchwell")]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in sorted(names - set(fields)):
        if name in _PROTOCOLS:
            yield subject, f"has {name}"
        elif not name.startswith("_"):
            yield from _member(f"{subject}.{name}", kind, name)


def _error(subject, kind):
    for base in kind.__mro__[1:-2]:
        is_ours = base.__module__.startswith(("batchwell", "builtins"))
        yield subject, f"extends {'' if is_ours else f'{base.__module__}.'}{base.__name__}"
    # Celery stores an error as its module, its name and its message.
    if getattr(import_module("batchwell.errors"), kind.__name__, None) is kind:
        yield subject, f"is {kind.__module__}.{kind.__name__}"
    if str(kind("a message")) == "a message":
        yield subject, "is made from a message"


def _member(subject, kind, name):
    found = getattr(kind, name, None)
    if not callable(found):
        yield subject, "attribute"
        if hasattr(kind, name) and not inspect.isdatadescriptor(found):
            yield subject, f"default {found!r}"
        return
    parameters = list(inspect.signature(found).parameters.values())
    is_of_instance = inspect.isfunction(inspect.getattr_static(kind, name))
    awaited = "async " * inspect.iscoroutinefunction(found)
    yield f"{subject}()", awaited + ("method" if is_of_instance else "class method")
    yield from _signature(f"{subject}()", parameters[is_of_instance:])


def _signature(subject, parameters):
    required = []
    for place, each in enumerate(parameters, 1):
        shown = str(each.replace(annotation=each.empty))
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield subject, shown
            continue
        how = {each.KEYWORD_ONLY: "keyword", each.POSITIONAL_ONLY: f"{place}, unnamed,"}
        yield subject, f"{how.get(each.kind, place)} {shown}"
        required += [each.name] * (each.default is each.empty)
    yield subject, f"requires ({', '.join(sorted(required))})"


def celery_app():
    app, infer = tasks.app, tasks.infer
    yield from (("tasks.app tasks", name) for name in sorted(app.tasks) if "batchwell" in name)
    yield "tasks.app", f"named {app.main}"
    yield "tasks.app", f"default queue {app.conf.task_default_queue}"
    yield "tasks.app", f"results as {app.conf.result_serializer}"
    yield from (("tasks.app", f"accepts {name}") for name in app.conf.accept_content)
    yield "tasks.infer", f"named {infer.name}"
    yield "tasks.infer", f"steps go to {infer.s().options['queue']}"
    if isinstance(app, celery.Celery):
        yield "tasks.app", "is a Celery app"
    if isinstance(infer, celery.Task):
        yield "tasks.infer", "is a Celery task"
    result = infer.AsyncResult("an id")
    for name in ("get", "progress", "timings", "revoke", "forget"):
        if callable(getattr(result, name, None)):
            yield "tasks.infer.AsyncResult()", f"has {name}()"


def entry_points():
    folder = Path(batchwell.__file__).parents[1]
    for package in ("batchwell", "client", "tasks"):
        for main in sorted((folder / package).rglob("__main__.py")):
            yield "python -m", ".".join(main.parent.relative_to(folder).parts)


def commands(subject="$ batchwell", command=None):
    command = command or typer.main.get_command(cli)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    required = []
    for each in command.params:
        is_argument = each in arguments
        name = f"argument {arguments.index(each) + 1}" if is_argument else each.opts[0]
        yield from ((f"{subject} {name}", fact) for fact in _parameter(each))
        for other in () if is_argument else sorted({*each.opts, *each.secondary_opts} - {name}):
            yield f"{subject} {name}", f"{'also' if other in each.opts else 'undone by'} {other}"
        required += [name] * each.required
    yield subject, f"requires ({', '.join(sorted(required))})"
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(f"{subject} {name}", each)


def _parameter(parameter):
    yield "flag" if getattr(parameter, "is_flag", False) else f"takes {parameter.bare_type()}"
    if parameter.multiple or parameter.nargs == -1:
        yield "repeats"
    if not parameter.required:
        yield f"default {parameter.default!r}"
    for bound in ("min", "max"):
        if (limit := getattr(parameter, bound, None)) is not None:
            yield f"{bound} {limit}"


def settings():
    document = msgspec.json.schema(Settings)
    for path, fact in schema(document, document, is_input=True):
        yield f"batchwell.toml {path}".strip(), fact


def variables():
    """Batchwell knows a variable if it offers it for a misspelling."""
    for name in (f"BATCHWELL_{name}" for name in _VARIABLES):
        with mock.patch.dict("os.environ", {f"{name}X": "1"}):
            try:
                batchwell.Client().close()
            except batchwell.ConfigError as error:
                if re.search(rf"\b{name}\b", str(error)):
                    yield "environment", name


def schema(node, document, is_input, path=""):
    """The facts of a JSON schema by field. The names of its classes are not among them."""
    if "$ref" in node:
        target = document
        for part in node["$ref"].split("/")[1:]:
            target = target[part]
        node = target | {key: value for key, value in node.items() if key != "$ref"}
    if "type" in node:
        yield path, node["type"]
    elif not node.keys() & {"anyOf", "oneOf", "enum"}:
        yield path, "anything"
    yield from ((path, f"may be {value!r}") for value in node.get("enum", ()))
    yield from ((path, f"{key} {node[key]!r}") for key in node if _CONSTRAINTS.fullmatch(key))
    required = sorted(node.get("required", ()))
    if is_input and "properties" in node:
        yield path, f"requires ({', '.join(required)})"
    else:
        yield from ((path, f"always has {name}") for name in required)
    inner = [(path, each) for each in node.get("anyOf", []) + node.get("oneOf", [])]
    inner += [(f"{path}.{name}", each) for name, each in node.get("properties", {}).items()]
    inner += [(f"{path}[]", node.get("items")), (f"{path}.*", node.get("additionalProperties"))]
    for place, each in inner:
        if isinstance(each, dict):
            yield from schema(each, document, is_input, place.removeprefix("."))
