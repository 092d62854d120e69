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
from batchwell.launch.children import Child
from batchwell.system.ports import LOOPBACK

NOT_INSTALLED = (
    "redis-server is not installed. Install it with `apt-get install redis-server`, "
    "`brew install redis` or `conda install -c conda-forge redis-server`"
)


def find_redis_server() -> str | None:
    # `make setup` may have put one beside the environment's Python.
    folders = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return shutil.which("redis-server", path=folders) or shutil.which("valkey-server", path=folders)


class RedisServer:
    """It listens on loopback, and keeps nothing on disk unless `flags` say otherwise."""

    def __init__(self, scratch: Path, port: int, *flags: str, program: str | None = None) -> None:
        if not (program := program or find_redis_server()):
            raise ConfigError(f"{NOT_INSTALLED}, or set BATCHWELL_REDIS_URL.")
        self.program, self._log = program, scratch / "log"
        usual = ["--bind", LOOPBACK, "--port", str(port), "--save", "", "--logfile", str(self._log)]
        self._command = [program, *usual, *flags]

    def start(self) -> Child:
        self._log.parent.mkdir(0o700, exist_ok=True)  # Old temporary folders get cleaned away.
        self._log.write_text("")
        # Its files hold callers' rows, and may go in a folder that other users can open.
        return Child("Redis", self._command, cwd=self._log.parent, umask=0o077)

    def is_ready(self, *_: object) -> bool:
        # The log is read, and not the port, where another process might be listening.
        return "ready to accept" in self.log().lower()

    def log(self) -> str:
        """Of its latest run."""
        return self._log.read_text(errors="replace") if self._log.exists() else ""


@contextmanager
def private_redis(port: int, *flags: str, program: str | None = None) -> Iterator[Child]:
    with tempfile.TemporaryDirectory(prefix="batchwell-") as scratch:
        redis = RedisServer(Path(scratch), port, *flags, program=program)
        server = redis.start()
        try:
            children.wait_until(redis.is_ready, [server])
            yield server
        finally:
            children.stop([server])
