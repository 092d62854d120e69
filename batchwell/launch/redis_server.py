"""A Redis of our own."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchwell.errors import ConfigError
from batchwell.launch import children
from batchwell.launch.children import LOOPBACK, Child

NOT_INSTALLED = (
    "redis-server is not installed. Install it with `apt-get install redis-server`, "
    "`brew install redis` or `conda install -c conda-forge redis-server`"
)


def find_redis_server() -> str | None:
    # `make setup` may have put one beside the environment's Python.
    folders = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return shutil.which("redis-server", path=folders) or shutil.which("valkey-server", path=folders)


@contextmanager
def private_redis(port: int, *flags: str, program: str | None = None) -> Iterator[Child]:
    """Run a Redis on loopback that keeps nothing on disk, unless `flags` say otherwise."""
    program = program or find_redis_server()
    if program is None:
        raise ConfigError(f"{NOT_INSTALLED}, or set BATCHWELL_REDIS_URL.")
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        log = Path(folder, "log")
        usual = ["--bind", LOOPBACK, "--port", str(port), "--save", "", "--logfile", str(log)]
        server = Child("Redis", [program, *usual, *flags], cwd=folder)
        try:
            # The log is read, and not the port, where another process might be listening.
            children.wait_until(
                lambda: log.exists() and "ready to accept" in log.read_text().lower(), [server]
            )
            yield server
        finally:
            children.stop([server])
