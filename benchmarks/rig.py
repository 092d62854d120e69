"""A private cluster on loopback whose parts can be killed and started again, one by one."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from batchwell import Client, RedisUnavailableError
from batchwell.celery_ext.app import App
from batchwell.launch import children, redis_folder
from batchwell.launch.children import Child
from batchwell.launch.redis_server import private_redis
from batchwell.store.registry import WorkerReport
from batchwell.system.ports import LOOPBACK, free_port

CHUNK_ROWS = 64

_MODEL = f'[models.known]\npredictor = "benchmarks.predictors:Known"\nchunk_rows = {CHUNK_ROWS}'


class Rig:
    """Use it from one thread that lasts, as its processes end with the thread that starts them."""

    def __init__(self, folder: Path, settings: str, stack: ExitStack, fsync: str | None) -> None:
        self.folder, self._port = folder, free_port()
        self._flags = redis_folder.flags(folder, fsync) if fsync else []
        self.url = f"redis://{LOOPBACK}:{self._port}/0"
        self.workers: dict[str, Child] = {}
        self.gateways: dict[int, Child] = {}
        self.log = folder / "workers.log"
        (folder / "batchwell.toml").write_text(f"{settings}\n{_MODEL}")
        self._running_redis = stack.enter_context(ExitStack())
        self.start_redis()
        self.client = stack.enter_context(Client(self.url))
        self.store = stack.enter_context(App("rig", self.url)).store
        stack.callback(self._kill_all)

    def start_redis(self) -> None:
        self.redis = self._running_redis.enter_context(private_redis(self._port, *self._flags))

    def kill_redis(self) -> None:
        self.redis.kill()
        self._running_redis.close()

    def start_worker(self, queue: str) -> None:
        command = ["tasks", "--quiet", "worker", "-Q", queue]
        self.workers[queue] = self.start(f"The worker for {queue}", command)

    def lose_host(self, worker: Child) -> None:
        """Kill a worker and leave no proof of its death, as when its whole machine goes."""
        for file in psutil.Process(worker.pid).open_files():
            if "batchwell.workers." in file.path:
                Path(file.path).unlink(missing_ok=True)
        worker.kill()

    def start_gateway(self, port: int, files: str | None = None) -> None:
        files = str(self.folder / "files") if files is None else files
        flags = [f"--port={port}", f"--files={files}", "--no-access-log"]
        self.gateways[port] = self.start(f"The gateway on {port}", ["client", "serve", *flags])

    def start(self, name: str, module: list[str]) -> Child:
        variables = os.environ | {
            "BATCHWELL_REDIS_URL": self.url,
            "BATCHWELL_CONFIG": str(self.folder / "batchwell.toml"),
            "BATCHWELL_DEVICE": "cpu",
        }
        with self.log.open("ab") as log:
            return Child(
                name,
                [sys.executable, "-m", *module],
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

    def _kill_all(self) -> None:
        for child in (*self.workers.values(), *self.gateways.values()):
            child.kill()
            child.wait()


@contextmanager
def running(
    workers: int, settings: str = "", fsync: str | None = redis_folder.FSYNC
) -> Iterator[Rig]:
    """With no `fsync`, its Redis keeps nothing on disk."""
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder, ExitStack() as stack:
        rig = Rig(Path(folder), settings, stack, fsync)
        for number in range(workers):
            rig.start_worker(f"gpu{number}")
        rig.await_ready()
        yield rig


def peak_mb(pid: int) -> float:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3
    return 0.0
