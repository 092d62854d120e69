"""A cluster that serves one command or one script, and ends with it.

A private cluster leaves its URL in a file that it keeps locked, for `batchwell jobs` to find.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import lock_descriptor

from batchwell.celery_ext.app import App
from batchwell.config import address, environment
from batchwell.errors import ModelLoadError, RedisUnavailableError
from batchwell.launch.children import Child, ChildEndedError
from batchwell.launch.cluster import LocalCluster
from batchwell.launch.redis_server import private_redis
from batchwell.store.registry import ServedModel, WorkerReport
from batchwell.system.ports import LOOPBACK, free_port

_PREFIX, _SUFFIX = "batchwell-", ".url"
_STDERR = 2
_TAIL_BYTES = 6000


class PrivateCluster(LocalCluster):
    """It tells `show` how its models' loading goes, and keeps its workers' log for a failure."""

    def __init__(
        self, url: str, show: Callable[[str], object], verbose: bool = False, **options: Any
    ) -> None:
        super().__init__(url, **options)
        self._show, self._verbose = show, verbose
        self._shown: dict[str, str] = {}
        self._is_up = False
        # Python skips an entry that is not a str, and takes "" for the current folder.
        folders = [os.fspath(Path(each).absolute()) for each in sys.path if isinstance(each, str)]
        self._commands.variables[environment.IMPORT_PATH] = os.pathsep.join(folders)
        self._commands.variables[environment.PRIVATE] = "1"

    @contextmanager
    def running(self) -> Iterator[Self]:
        self._show(f"Starting a private cluster for {', '.join(self.settings.models)}.")
        with tempfile.TemporaryFile("a+b") as self._log, ExitStack() as stack:
            self._commands.output = _STDERR if self._verbose else self._log
            try:
                stack.enter_context(self)
            except ChildEndedError as error:
                raise ModelLoadError(self._with_log(error)) from None
            for line in dict.fromkeys(self._log_tail().splitlines()):
                if line.startswith("Warning: "):  # It bears on the answers.
                    self._show(line)
            self._is_up = True
            try:
                yield self
            finally:
                self._is_up = False

    def require_running(self) -> None:
        """Raises if a worker has ended by itself. Any thread may call it, at any time."""
        try:
            for child in self.children if self._is_up else ():
                child.require_running()
        except ChildEndedError as error:
            if self._is_up:
                raise ChildEndedError(self._with_log(error)) from None

    def _with_log(self, error: Exception) -> str:
        said = self._log_tail()
        return f"{error} Its log ends:\n{said}" if said else str(error)

    def _log_tail(self) -> str:
        log = self._log.fileno()
        tail = os.pread(log, _TAIL_BYTES, max(os.fstat(log).st_size - _TAIL_BYTES, 0))
        return tail.decode(errors="replace").strip()

    def _start_worker(self, queue: str, *flags: str) -> Child:
        # It is alone on its Redis, so a fixed name cannot clash.
        name = ["-n", f"{queue}@private"] if self.queues.count(queue) == 1 else []
        return super()._start_worker(queue, *name, *flags)

    def _are_ready(self, workers: list[WorkerReport]) -> bool:
        for worker in workers:
            for name, model in worker.models.items():
                line, key = _progress(name, model, worker.device), f"{worker.pid} {name}"
                if line and line not in self._shown.values():
                    self._show(line)
                self._shown[key] = line or ""
        return super()._are_ready(workers)


def _progress(name: str, model: ServedModel, device: str) -> str | None:
    if not model.ready:
        return model.stage and f"{name}: {model.stage}."
    kind = f"kind {model.kind}" if model.kind else "your predictor"
    return f"{name} is ready: {', '.join(filter(None, [kind, model.precision]))}, on {device}."


def is_needed() -> bool:
    """Workers at the default address count as configured: `batchwell up` puts them there."""
    if address.configured_redis_url():
        return False
    with suppress(RedisUnavailableError), App("batchwell") as app:
        return not app.store.cluster().workers
    return True


@contextmanager
def redis() -> Iterator[tuple[str, Child]]:
    port = free_port()
    url = f"redis://{LOOPBACK}:{port}/0"
    with (
        private_redis(port) as server,
        tempfile.NamedTemporaryFile("w", prefix=_PREFIX, suffix=_SUFFIX) as sign,
    ):
        lock_descriptor(sign.fileno())
        print(url, end="", file=sign, flush=True)
        yield url, server


def running() -> Iterator[str]:
    """The URLs of this user's private clusters on this machine."""
    for path in sorted(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*{_SUFFIX}")):
        with suppress(OSError):
            if path.lstat().st_uid != os.getuid():
                continue
            with path.open("r+") as sign:  # NFS locks only files that are open for writing.
                if not (url := sign.read()):
                    continue
                if lock_descriptor(sign.fileno(), blocking=False):
                    path.unlink()  # The lock was free, so the command that left it was killed.
                else:
                    yield url
