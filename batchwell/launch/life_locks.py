"""Proof that a worker has died, so that its work need not wait for its leases to lapse.

Each worker makes a file of its own, and keeps it locked. Only the end of its process frees the
lock: a frozen worker keeps it, and so does one that is cut off from Redis. Host names and pids,
which two workers may share, play no part. A worker whose file nobody can see, as on another host,
keeps its work until its leases lapse.
"""

import hashlib
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from batchwell.config import environment
from batchwell.store.store import Store
from batchwell.system.folders import own_folder


@contextmanager
def held(store: Store, holder: str) -> Iterator[None]:
    """Lock a file for the worker whose leases name `holder`. It can work without one."""
    if environment.PRIVATE in os.environ:  # Nobody could take over, and it is to leave no files.
        yield
        return
    with ExitStack() as stack:
        with suppress(OSError):
            path = _folder(create=True) / f"{_prefix(store)}{holder}"
            file = stack.enter_context(path.open("x"))
            stack.callback(path.unlink, missing_ok=True)
            lock_descriptor(file.fileno())
            print(_identity(file), end="", file=file, flush=True)  # Last, as it makes it count.
        yield


def hand_over_from_the_dead(store: Store) -> None:
    """Give back the work of each worker on this Redis whose lock is free."""
    prefix, paths = _prefix(store), []
    with suppress(OSError):
        paths = list(_folder().glob(f"{prefix}*"))
    for path in paths:
        with ExitStack() as stack:
            try:
                file = stack.enter_context(path.open("r+"))  # NFS locks no read-only file.
                if file.read() != _identity(file):
                    continue
                if not lock_descriptor(file.fileno(), blocking=False):
                    continue
            except (OSError, UnicodeError):
                continue
            holder = path.name.removeprefix(prefix)
            store.registry.mark_lost(holder)  # First, so that callers stop choosing it.
            store.queues.hand_over(holder)
            path.unlink(missing_ok=True)


def machine() -> str:
    """Equal for processes under one running kernel, even in containers with other host names."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()


def _identity(file: IO[str]) -> str:
    """A free lock proves nothing on a copy of the file, or on another machine that shares it."""
    return f"{machine()} {os.fstat(file.fileno()).st_ino}"


def _prefix(store: Store) -> str:
    address = store.redis.address
    return hashlib.sha256(f"{address} {address.prefix}".encode()).hexdigest()[:16] + "-"


def _folder(create: bool = False) -> Path:
    return own_folder(Path(tempfile.gettempdir(), f"batchwell.workers.{os.getuid()}"), create)
