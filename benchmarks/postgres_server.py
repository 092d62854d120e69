"""A Postgres of our own on loopback, with pgvector, for the benchmark and the tests."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg

from batchwell.launch import children
from batchwell.launch.children import Child
from batchwell.system.ports import LOOPBACK, free_port

PASSWORD = "sesame-1234"

# A link to `postgres`. One that is on the path may lack pgvector.
_PROGRAM = "postgres-pgvector"
_UNPRIVILEGED = "nobody"


@contextmanager
def private_postgres(*settings: str) -> Iterator[str]:
    """Gives the URL of its database `postgres`. Each setting is NAME=VALUE."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not (program := shutil.which(_PROGRAM, path=path)):
        raise FileNotFoundError(f"{_PROGRAM} is not installed. Run `make programs`.")
    programs, port = Path(program).resolve().parent, free_port()
    url = f"postgresql://postgres:{PASSWORD}@{LOOPBACK}:{port}/postgres"
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        options: dict[str, Any] = {"cwd": folder}
        if os.geteuid() == 0:  # Postgres refuses to run as root.
            shutil.chown(folder, _UNPRIVILEGED)
            options |= {"user": _UNPRIVILEGED, "extra_groups": []}
        Path(folder, "password").write_text(PASSWORD)
        Path(folder, "password").chmod(0o644)
        setup = ["-Upostgres", "--pwfile=password", "-Ascram-sha-256", "-EUTF8", "--no-locale"]
        command = [str(programs / "initdb"), "data", *setup, "--no-sync"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
        usual = [f"listen_addresses={LOOPBACK}", f"port={port}", "unix_socket_directories="]
        flags = [f"--{each}" for each in (*usual, "log_min_messages=fatal", *settings)]
        server = Child("Postgres", [str(programs / "postgres"), "-Ddata", *flags], **options)

        def is_ready() -> bool:
            with suppress(psycopg.OperationalError), psycopg.connect(url):
                return True
            return False

        try:
            children.wait_until(is_ready, [server])
            yield url
        finally:
            server.send_signal(signal.SIGINT)  # At SIGTERM, it would wait for its clients.
            server.wait()
