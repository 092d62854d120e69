"""The `batchwell` command."""

import gc
import socket
import sys
from typing import Annotated

import typer
from rich.text import Text

from batchwell import __version__
from batchwell.celery_ext.app import App
from batchwell.errors import BatchwellError
from client import doctor as checks
from client import jobs, models, run, serve, tables, terminal, trying, up
from client import status as report
from client.capacity import accelerators, measuring

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
console = terminal.console()


def main() -> None:
    gc.freeze()  # Python would spend a fifth of a short command collecting its modules at exit.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        cli()
    except BatchwellError as error:
        sys.exit(terminal.printable(f"Error: {error}"))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        console.print(__version__)
        raise typer.Exit


@cli.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Batch inference on Celery and Redis. BATCHWELL_REDIS_URL says where Redis is."""


cli.command()(run.run)
cli.command("try")(trying.try_model)
cli.command()(serve.serve)
cli.command()(measuring.load)
cli.command()(measuring.tune)
cli.command()(accelerators.profile)
cli.command()(accelerators.simulate)
cli.command()(jobs.jobs)
cli.command()(jobs.cancel)
cli.command()(models.reload)
cli.command()(models.encrypt)
cli.add_typer(tables.cli, name="table")
cli.command()(up.up)


@cli.command()
def status(as_json: terminal.Json = False) -> None:
    """Show the workers, their devices and models, and the queues."""
    with App("batchwell") as app:
        found = report.collect(app)
    if as_json:
        terminal.print_json(found)
    else:
        report.show(found, console)


@cli.command()
def doctor() -> None:
    """Check this machine, the config, Redis and the workers. Exits with 1 on a problem."""
    levels = set()
    for level, text in checks.examine():
        console.print(Text(f"{level:8}", _COLOURS[level]) + Text(text), soft_wrap=True)
        levels.add(level)
    raise typer.Exit("problem" in levels)


@cli.command()
def ready(queue: Annotated[str, typer.Argument(help="Such as gpu0.")]) -> None:
    """A health check: exits with 0 if this host's worker for QUEUE has every model ready."""
    with App("batchwell") as app:
        workers = app.store.cluster().queues.get(queue, [])
    here = [worker for worker in workers if worker.host == socket.gethostname()]
    if not any(all(map(worker.serves, worker.models)) for worker in here):
        raise BatchwellError(f"{queue} is {'loading' if here else 'not up'} on this host.")
    console.print(f"{queue} is ready.")
