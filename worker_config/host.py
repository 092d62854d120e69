"""Every model that one worker serves on its device."""

import os
import socket
import threading
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from celery.utils.sysinfo import cpu_budget

from batchwell import __version__, environment, settings
from batchwell.errors import ConfigError, ModelLoadError
from batchwell.runtime.protocol import Load
from batchwell.store.presence import WorkerReport, WorkerState
from worker_config import devices
from worker_config.crew import Crew
from worker_config.work import Outputs, Work


class Host:
    def __init__(self, name: str, queue: str) -> None:
        self.name, self.queue = name, queue
        self.device = devices.bind(queue)
        path = settings.config_path()
        self.settings = settings.load(path)
        if only := os.environ.get(environment.ONLY_MODEL):
            self.settings = self.settings.only(only)
        self.changed = threading.Event()
        self.state: WorkerState = "loading"
        self._versions = versions()
        self.cores = _cores_id()
        self.core_sharers = 1
        """The live workers on these cores, this one among them."""
        self._core_count = cpu_budget()[0]
        self.folder = path.parent if path else Path.cwd()
        self.crews = {
            name: Crew(
                Load(
                    name, model, self.device.torch_name, str(self.folder), self.settings.read_roots
                ),
                self.device.variables,
                self.changed.set,
            )
            for name, model in self.settings.models.items()
            if model.served_on(queue)
        }
        if not self.crews:
            raise ConfigError(f"{path}: no model lists {queue!r} in its `queues`.")
        self._replicas = [replica for crew in self.crews.values() for replica in crew.replicas]

    @property
    def is_loaded(self) -> bool:
        return all(replica.is_ready for replica in self._replicas)

    @property
    def load_error(self) -> ModelLoadError | None:
        return next(filter(None, (replica.load_error for replica in self._replicas)), None)

    def enter(self, state: WorkerState) -> None:
        self.state = state
        self.changed.set()

    def start(self) -> None:
        for replica in self._replicas:
            replica.start()

    def drain(self) -> None:
        self.enter("stopping")
        for replica in self._replicas:
            replica.drain()

    def stop(self) -> None:
        for replica in self._replicas:
            replica.stop()

    def run(self, model: str, work: Work) -> Outputs:
        return self.crews[model].run(work, self._threads_for(self.crews[model]))

    def report(self, separate_results: bool) -> WorkerReport:
        return WorkerReport(
            name=self.name,
            queue=self.queue,
            state=self.state,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=self.device.label,
            device_name=self.device.name,
            cores=self.cores,
            versions=self._versions,
            default_model=self.settings.default_model,
            chunk_rows={
                name: model.chunk_rows or settings.DEFAULT_CHUNK_ROWS
                for name, model in self.settings.models.items()
            },
            terms=self.settings.terms,
            separate_results=separate_results,
            models={name: crew.report() for name, crew in self.crews.items()},
            wait_s=sum(crew.wait_s() for crew in self.crews.values()),
            runs_files=bool(self.settings.write_roots),
        )

    def _threads_for(self, crew: Crew) -> int | None:
        """More threads than cores would be far slower than fewer, as torch's spin as they wait."""
        if os.environ.get("OMP_NUM_THREADS"):
            return None
        busy = sum(len(c.replicas) for c in self.crews.values() if c is crew or c.is_busy)
        return max(1, self._core_count // (self.core_sharers * busy))


def versions() -> dict[str, str]:
    found = {"batchwell": __version__}
    for package in ("celery", "torch"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _cores_id() -> str:
    # Containers on one machine differ in host name, and agree in this.
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    machine = boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return f"{machine}:{sum(1 << core for core in allowed):x}"
