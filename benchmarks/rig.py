"""A private cluster on loopback whose parts can be killed and started again, one by one."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from batchwell import Client, RedisUnavailableError
from batchwell.celery_ext.app import App
from batchwell.launch import children
from batchwell.launch.children import Child
from batchwell.launch.redis_server import private_redis
from batchwell.store.registry import WorkerReport

CHUNK_ROWS = 64

_MODEL = f'[models.known]\npredictor = "benchmarks.predictors:Known"\nchunk_rows = {CHUNK_ROWS}'


class Rig:
    """Use it from one thread that lasts, as its processes end with the thread that starts them."""

    def __init__(self, folder: Path, settings: str, stack: ExitStack, is_durable: bool) -> None:
        self._folder, self._port = folder, children.free_port()
        self._flags = ["--dir", str(folder), "--appendonly", "yes", "--appendfsync", "always"]
        self._flags *= is_durable
        self.url = f"redis://{children.LOOPBACK}:{self._port}/0"
        self.workers: dict[str, Child] = {}
        self.log = folder / "workers.log"
        (folder / "batchwell.toml").write_text(f"{settings}\n{_MODEL}")
        self._running_redis = stack.enter_context(ExitStack())
        self.start_redis()
        self.client = stack.enter_context(Client(self.url))
        self.store = stack.enter_context(App("rig", self.url)).store
        stack.callback(self._kill_workers)

    def start_redis(self) -> None:
        self.redis = self._running_redis.enter_context(private_redis(self._port, *self._flags))

    def kill_redis(self) -> None:
        self.redis.kill()
        self._running_redis.close()

    def start_worker(self, queue: str) -> None:
        command = [sys.executable, "-m", "tasks", "--quiet", "worker", "-Q", queue]
        variables = os.environ | {
            "BATCHWELL_REDIS_URL": self.url,
            "BATCHWELL_CONFIG": str(self._folder / "batchwell.toml"),
            "BATCHWELL_DEVICE": "cpu",
        }
        with self.log.open("ab") as log:
            self.workers[queue] = Child(
                f"The worker for {queue}",
                command,
                env=variables,
                cwd=Path(__file__).parents[1],
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def ready(self) -> list[WorkerReport]:
        """The workers that are running now and have their model."""
        pids = {worker.pid for worker in self.workers.values() if worker.poll() is None}
        with suppress(RedisUnavailableError):
            return [w for w in self.store.registry.read()[1] if w.pid in pids and w.serves("known")]
        return []

    def await_ready(self) -> None:
        workers = list(self.workers.values())
        children.wait_until(lambda: len(self.ready()) == len(workers), workers)

    def _kill_workers(self) -> None:
        for worker in self.workers.values():
            worker.kill()
            worker.wait()


@contextmanager
def running(workers: int, settings: str = "", is_durable: bool = True) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder, ExitStack() as stack:
        rig = Rig(Path(folder), settings, stack, is_durable)
        for number in range(workers):
            rig.start_worker(f"gpu{number}")
        rig.await_ready()
        yield rig
