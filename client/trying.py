"""`batchwell try`: a model in this process, over rows from the command line."""

import bdb
import json
import os
import pdb
import sys
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from enum import StrEnum
from typing import Annotated, Any

import numpy as np
import typer
from rich.pretty import pretty_repr

from batchwell.data import batches, tensors
from batchwell.data.batches import Batch, Column
from batchwell.errors import BatchwellError, InputError
from batchwell.launch import devices
from batchwell.runtime import tracebacks
from client import terminal

_SHOWN_CHARACTERS, _SHOWN_ITEMS, _SHOWN_NUMBERS = 70, 40, 16


class Form(StrEnum):
    TEXT = "text"
    JSON = "json"
    ARRAY = "array"
    COLUMNS = "columns"
    FILE = "file"


def try_model(
    rows: Annotated[list[str], typer.Argument(help="The batch.", show_default=False)],
    model: Annotated[
        str | None, typer.Option(help="A configured name, module:Class, a hub id or a folder.")
    ] = None,
    kind: terminal.Kind = None,
    param: Annotated[
        list[str] | None, typer.Option(help="A parameter, as JSON or text.", metavar="NAME=VALUE")
    ] = None,
    form: Annotated[
        Form,
        typer.Option(
            "--as",
            help="What each row is: text; a JSON value; JSON numbers, for one array; a JSON "
            "object, for named columns; or the path of a file to read.",
        ),
    ] = Form.TEXT,
    stream: Annotated[bool, typer.Option("--stream", help="Print a stream's pieces.")] = False,
    debugs: Annotated[bool, typer.Option("--pdb", help="Debug an exception.")] = False,
    as_json: terminal.Json = False,
) -> None:
    """Run a model on a few rows, in this process and with no Redis, so breakpoints work."""
    from batchwell.testing import InProcess

    batch, params = _batch(rows, form), terminal.parameters(param)
    device = devices.bind("gpu0")
    os.environ.update(device.variables)
    # What the predictor prints must not mix with JSON.
    with _reporting(debugs), redirect_stdout(sys.stderr if as_json else sys.stdout):
        loaded = InProcess(model, kind=kind, device=device.torch_name)
        if loaded.kind and not kind:
            print(f'Its kind is "{loaded.kind}".', file=sys.stderr)
        made = loaded.stream(batch, params) if stream else batches.rows(loaded.infer(batch, params))
        if as_json:
            listed = list(made)
        else:
            for row, output in made if stream else enumerate(made):
                _show(rows[row], output)
    if as_json:
        print(tensors.as_json(listed).decode())


@contextmanager
def _reporting(debugs: bool) -> Iterator[None]:
    """Print an exception from the predictor's own frame on. Batchwell's errors need none."""
    try:
        yield
    except bdb.BdbQuit:
        raise typer.Exit(1) from None
    except (Exception, SystemExit) as error:  # On a worker, sys.exit() is a crash.
        if isinstance(error, BatchwellError) and not debugs:
            raise
        traceback.print_exception(type(error), error, tracebacks.own_frames(error))
        if debugs:
            pdb.post_mortem(error.__traceback__)
        raise typer.Exit(1) from None


def _batch(rows: list[str], form: Form) -> Batch:
    if form is Form.TEXT:
        return rows
    if form is Form.FILE:
        from batchwell.storage import contents, places  # The other commands start without fsspec.

        return [contents.read(places.Place.at(r), contents.encoding_of(r, None)) for r in rows]
    values = list(map(_parsed, rows))
    if form is Form.JSON:
        return values
    if form is Form.ARRAY:
        if isinstance(array := _column(values), list):
            raise InputError(
                "With --as array, the rows are numbers, or equally long lists of them."
            )
        return array
    if not all(isinstance(row, dict) and row.keys() == values[0].keys() for row in values):
        raise InputError("With --as columns, the rows are JSON objects with the same keys.")
    return {name: _column([row[name] for row in values]) for name in values[0]}


def _parsed(row: str) -> Any:
    try:
        return json.loads(row)
    except ValueError as error:
        raise InputError(f"The row {row!r} is not JSON: {error}.") from None


def _column(values: list[Any]) -> Column:
    """Numbers are an array, as in a file job."""
    with suppress(ValueError):  # They are lists of different lengths.
        if (array := np.array(values)).dtype.kind in "biuf":
            return array
    return values


def _show(row: str, output: Any) -> None:
    label = row[:_SHOWN_CHARACTERS] + "..." * (len(row) > _SHOWN_CHARACTERS)
    with np.printoptions(threshold=_SHOWN_NUMBERS, precision=4, suppress=True, linewidth=96):
        text = pretty_repr(_without_scalars(output), max_width=96, max_length=_SHOWN_ITEMS)
    print(terminal.printable(f"{label}\n{textwrap.indent(text, '    ')}"), flush=True)


def _without_scalars(value: Any) -> Any:
    """NumPy would print np.float32(0.5) for 0.5."""
    if isinstance(value, dict):
        return {key: _without_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_scalars, value))
    if isinstance(value, np.floating):
        return float(str(value))  # The shortest form at its own precision.
    return value.item() if isinstance(value, np.integer | np.bool_ | np.str_) else value
