"""The `batchwell` command."""

import gc
import socket
import sys
import tempfile
from contextlib import suppress
from typing import Annotated

import typer
from rich.text import Text

from batchwell import __version__
from batchwell.celery_ext.app import App
from batchwell.config import address, environment
from batchwell.config.address import DEFAULT_URL, Address
from batchwell.errors import BatchwellError, ConfigError
from batchwell.launch import children
from batchwell.launch.cluster import LocalCluster
from batchwell.storage import places
from client import doctor as checks
from client import jobs, models, run, serve, tables, terminal, trying
from client import status as report
from client.capacity import accelerators, measuring

_REDIS_PORT, _FLOWER_PORT = 6379, 5555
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


def _port_option(help: str) -> typer.models.OptionInfo:
    return typer.Option(min=1, max=65535, help=help)


@cli.command()
def up(
    model: Annotated[
        str | None,
        typer.Option(help="Serve this alone: a configured name, hub id, folder or module:Class."),
    ] = None,
    kind: terminal.Kind = None,
    queue: Annotated[
        list[str] | None,
        typer.Option("--queue", "-Q", help="Start a worker for each of these, not for each GPU."),
    ] = None,
    redis_port: Annotated[int | None, _port_option("Default: 6379, or any if it is taken.")] = None,
    flower_port: Annotated[
        int | None, _port_option("Default: 5555, or any if it is taken.")
    ] = None,
    flower: Annotated[bool, typer.Option(help="Start Flower.")] = True,
    port: Annotated[
        int | None, _port_option("The gateway's. Default: 8000, or any if it is taken.")
    ] = None,
    gateway: Annotated[bool, typer.Option(help="Start the gateway.")] = True,
    files: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER_OR_URL",
            help='The gateway\'s store. Default: ~/.local/share/batchwell/files-PORT. "" for none.',
        ),
    ] = None,
) -> None:
    """Start Redis if none is configured, a worker for each GPU, Flower and the gateway.

    Ctrl-C stops them all.
    """
    url = address.configured_redis_url()
    if url and redis_port:
        raise ConfigError("--redis-port is for a private Redis, and one is configured already.")
    redis_port = 0 if url else _port(redis_port, _REDIS_PORT)
    flower_port = _port(flower_port, _FLOWER_PORT) if flower else None
    port = _port(port, serve.PORT) if gateway else None
    queues = [name for names in queue or () for name in names.split(",")]
    terminal.stop_as_by_ctrl_c()
    cluster = LocalCluster(url, queues, redis_port, flower_port, model, kind)
    with suppress(KeyboardInterrupt), cluster:
        console.print(f"Ready: {', '.join(cluster.queues)} on {Address.parse(cluster.url)}")
        if not url and cluster.url != DEFAULT_URL:
            console.print(f"Callers need: export BATCHWELL_REDIS_URL={cluster.url}")
        if flower_port:
            console.print(f"Flower: http://{children.LOOPBACK}:{flower_port}")
        if port:
            files = _usual_store(port) if files is None else files
            if files:
                console.print(Text(f"Files: {places.shown(files)}"), soft_wrap=True)
            cluster.start_gateway(port, files)
        cluster.watch()


def _usual_store(port: int) -> str:
    """Empty if it cannot be written: the user did not ask for it, and the rest works without."""
    # Two clusters on one store would each run its batches, and no two have the same port.
    folder = environment.data() / f"files-{port}"
    try:
        (folder := folder.expanduser()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # The second is for a user who has no home.
        why = f"{places.shown(str(folder))} cannot be written"
        console.print(Text(f"Files: off, as {why}. Name a folder with --files."), soft_wrap=True)
        return ""
    return str(folder)


def _port(asked: int | None, usual: int) -> int:
    port = children.free_port(asked or usual)
    if asked and port != asked:
        raise ConfigError(f"Port {asked} is in use. Choose another.")
    return port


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
