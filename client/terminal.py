"""What the commands share: console and JSON output, --param, and signals."""

import json
import signal
import sys
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Column, Table

from batchwell.config.settings import KINDS
from batchwell.errors import InputError

INTERRUPTED = 130

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
KIND_HELP = f"Where the model's files do not say: {', '.join(KINDS)}."
Kind = Annotated[str | None, typer.Option(help=KIND_HELP)]


def console(stderr: bool = False) -> Console:
    """Markup is off, as names come from users. Piped output is wide, to keep lines whole."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 400
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def printable(text: str) -> str:
    """Escape terminal control codes, which a file's name or a cell could hold."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=msgspec.to_builtins))


def table(*words: str, numbers: tuple[str, ...] = ()) -> Table:
    columns = [Column(word, overflow="fold") for word in words]
    columns += [Column(word, justify="right", no_wrap=True) for word in numbers]
    return Table(*columns, box=None, pad_edge=False)


def stop_as_by_ctrl_c() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)


def parameters(given: list[str] | None) -> dict[str, Any]:
    """Parse --param NAME=VALUE. A value that is not JSON is taken as text."""
    found = {}
    for text in given or ():
        name, has_value, value = text.partition("=")
        if not has_value:
            raise InputError(f"--param takes NAME=VALUE, not {text!r}.")
        try:
            found[name] = json.loads(value)
        except ValueError:
            found[name] = value
    return found
