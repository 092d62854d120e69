"""`batchwell up`."""

import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from batchwell.config import address, environment
from batchwell.config.address import DEFAULT_URL, Address
from batchwell.errors import ConfigError
from batchwell.launch import redis_folder
from batchwell.launch.cluster import Commands
from batchwell.launch.healing import HealingCluster
from batchwell.storage import places
from batchwell.system.ports import LOOPBACK, free_port
from client import serve, terminal

_REDIS_PORT, _FLOWER_PORT = 6379, 5555


def _port_option(help: str) -> typer.models.OptionInfo:
    return typer.Option(min=1, max=65535, help=help)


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
    persist: Annotated[bool, typer.Option(help="Keep a private Redis's data on disk.")] = True,
    redis_data: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Where. Default: one for this config and model, in ~/.local/share/batchwell.",
        ),
    ] = None,
) -> None:
    """Start Redis if none is configured, a worker for each GPU, Flower and the gateway.

    Any of them that ends is started again. Ctrl-C stops them all.
    """
    configured = address.configured_redis_url()
    for flag, value in {"--redis-port": redis_port, "--redis-data": redis_data}.items():
        if configured and value:
            raise ConfigError(f"{flag} is for a private Redis, and one is configured already.")
    if redis_data and not persist:
        raise ConfigError("--no-persist keeps no data, so leave out --redis-data.")
    redis_port = 0 if configured else _port(redis_port, _REDIS_PORT)
    flower_port = _port(flower_port, _FLOWER_PORT) if flower else None
    port = _port(port, serve.PORT) if gateway else None
    url = configured or f"redis://{LOOPBACK}:{redis_port}/0"
    commands = Commands([name for names in queue or () for name in names.split(",")], model, kind)
    terminal.stop_as_by_ctrl_c()
    with suppress(KeyboardInterrupt), HealingCluster(commands, url, _report) as cluster:
        if not configured:
            folder = _redis_folder(redis_data, model, kind, cluster) if persist else None
            cluster.start_redis(redis_port, folder)
        _say(f"Ready: {', '.join(cluster.start_workers())} on {Address.parse(url)}")
        if not configured and url != DEFAULT_URL:
            _say(f"Callers need: export BATCHWELL_REDIS_URL={url}")
        if flower_port and cluster.start_flower(flower_port):
            _say(f"Flower: http://{LOOPBACK}:{flower_port}")
        if port:
            files = _usual_store(port) if files is None else files
            if files:
                _say(f"Files: {places.shown(files)}")
            cluster.start_gateway(port, flower_port, files)
        cluster.watch()


def _say(line: str) -> None:
    terminal.console().print(terminal.printable(line), soft_wrap=True)


def _report(event: str) -> None:
    with suppress(OSError):  # A closed terminal or a full disk must not stop the healing.
        print(time.strftime("[%Y-%m-%d %H:%M:%S]"), event, file=sys.stderr, flush=True)


def _redis_folder(
    asked: Path | None, model: str | None, kind: str | None, stack: ExitStack
) -> Path | None:
    """None if the usual one cannot be written: the rest works without it."""
    choices = iter([asked]) if asked else redis_folder.usual(model, kind)
    try:
        folder = stack.enter_context(redis_folder.claim(choices))
    except (OSError, RuntimeError) as error:  # The second is for a user who has no home.
        if asked:
            raise ConfigError(f"--redis-data: {asked} cannot be written: {error}") from None
        _say(f"Redis's data: in memory only ({error}). Name a folder with --redis-data.")
        return None
    _say(f"Redis's data: {folder}")
    if not asked and folder != (first := next(redis_folder.usual(model, kind)).resolve()):
        _say(f"Another `batchwell up` is using the usual folder, {first}.")
    return folder


def _usual_store(port: int) -> str:
    """Empty if it cannot be written: the user did not ask for it, and the rest works without."""
    # Two clusters on one store would each run its batches, and no two have the same port.
    folder = environment.data() / f"files-{port}"
    try:
        (folder := folder.expanduser()).mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # The second is for a user who has no home.
        why = f"{places.shown(str(folder))} cannot be written"
        _say(f"Files: off, as {why}. Name a folder with --files.")
        return ""
    return str(folder)


def _port(asked: int | None, usual: int) -> int:
    port = free_port(asked or usual)
    if asked and port != asked:
        raise ConfigError(f"Port {asked} is in use. Choose another.")
    return port
