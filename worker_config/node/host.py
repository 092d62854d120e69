"""Every model that one worker serves on its device."""

import os
import socket
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from uuid import uuid4

from batchwell import __version__
from batchwell.celery_ext.app import App
from batchwell.config import environment, settings
from batchwell.config.settings import ModelSettings
from batchwell.data.work import WorkKind
from batchwell.errors import ConfigError, ModelLoadError
from batchwell.launch import devices, life_locks
from batchwell.results.waiter import poll
from batchwell.runtime.protocol import Load
from batchwell.store import names
from batchwell.store.registry import WorkerReport, WorkerState
from worker_config.models.replica_set import ReplicaSet
from worker_config.node.versions import Versions
from worker_config.pipelines.pipeline import PipelineRunner
from worker_config.runner import Outputs, Prefetch, Runner, Work

_FILE_JOBS = 2


class Host:
    """The reloader changes its dicts by replacing them, so any thread may read."""

    reloads = True
    replica_set = ReplicaSet

    def __init__(self, app: App, name: str, queue: str, core_count: int) -> None:
        self._app, self.name, self.queue, self._core_count = app, name, queue, core_count
        self.holder = uuid4().hex
        """Names this run of the worker in its leases."""
        self.device = self._find_device()
        self._gauge = devices.MemoryGauge(self.device)
        self._path = path = settings.config_path()
        self.settings = self.read_settings()
        """The settings at the start. A reload changes only `models` and `default_model` below."""
        self.models, self.default_model = self.settings.models, self.settings.default_model
        self.changed = threading.Event()
        """Set when callers should get a new report."""
        self.state: WorkerState = "loading"
        self.reloaded = 0.0
        self.reload_errors: dict[str, str] = {}
        self._installed = installed_versions()
        self.cores = _cores_id()
        self.core_sharers = 1
        """The live workers on these cores, this one among them."""
        self.folder = path.parent if path else Path.cwd()
        served = {name: model for name, model in self.models.items() if model.served_on(queue)}
        self.versions = {
            name: Versions(self._runner(name, model)) for name, model in served.items()
        }
        self._loading: list[Runner] = []
        if not self.versions:
            raise ConfigError(f"{path}: no model lists {queue!r} in its `queues`.")

    def read_settings(self) -> settings.Settings:
        found, only = settings.load(self._path), os.environ.get(environment.ONLY_MODEL)
        return found.only(only, os.environ.get(environment.ONLY_KIND)) if only else found

    @property
    def runners(self) -> dict[str, Runner]:
        """Each model's current version."""
        return {name: versions.current for name, versions in self.versions.items()}

    @property
    def load_error(self) -> ModelLoadError | None:
        return next(filter(None, (each.status.load_error for each in self.runners.values())), None)

    @property
    def queues(self) -> list[str]:
        """All that it reads."""
        files = [names.FILES] if self.settings.write_roots else []
        return [*names.worker_queues(self.queue, self.runners), *files]

    @property
    def prefetches(self) -> list[Prefetch]:
        files = [Prefetch([names.FILES], _FILE_JOBS)] if self.settings.write_roots else []
        runners = [p for each in self.runners.values() for p in each.prefetches(self.queue)]
        return [Prefetch.of_requests(self.queue), *files, *runners]

    @property
    def apart(self) -> list[str]:
        """The models whose requests have queues of their own, so that none waits behind another's.

        That is all but one, the default if it is here. Pipelines have no device, and need none.
        """
        models = [name for name, each in self.runners.items() if each.processes]
        return sorted(models, key=lambda name: name != self.default_model)[1:]

    def open_queues(self, queues: Iterable[str]) -> list[str]:
        """Which of these queues to read now. While a model restarts, other workers serve it."""
        queues, never_closed = list(queues), {self.queue, names.INBOX}
        if never_closed.issuperset(queues):  # It is asked twice for each request.
            return queues
        loading = [name for name, each in self.runners.items() if not each.status.is_ready]
        closed = set(names.worker_queues(self.queue, loading)) - never_closed
        return [queue for queue in queues if queue not in closed]

    def admit(self, kind: WorkKind | None) -> None:
        """Raises if this worker may not take such work. None is a task that was sent by name."""

    def enter(self, state: WorkerState) -> None:
        self.state = state
        self.changed.set()

    def load(self, runners: Collection[Runner], check: Callable[[], object]) -> None:
        """Start them, and wait until they are warm. `check` may raise, to stop waiting."""

        def look() -> bool | None:
            for each in runners:
                if error := each.status.load_error:
                    raise error
            check()
            return all(each.status.is_loaded for each in runners) or None

        for each in runners:
            each.start()
        poll(look)

    def drain(self) -> None:
        self.enter("stopping")
        for runner in self._all():
            runner.drain()

    def stop(self) -> None:
        self.drain()
        for runner in self._all():
            runner.stop()

    @contextmanager
    def trying(self, name: str, model: ModelSettings) -> Iterator[Runner]:
        """A new version, loaded and warm. It is stopped unless the block ends well."""
        self._loading = [runner := self._runner(name, model)]
        try:
            self.load([runner], self._require_running)
            yield runner
        except BaseException:
            runner.stop()
            raise
        finally:
            self._loading = []

    def switch(self, name: str, model: ModelSettings, runner: Runner, now: float) -> None:
        self.models = self.models | {name: model}
        if name in self.versions:
            self.versions[name].switch(runner, now)
        else:
            self.versions = self.versions | {name: Versions(runner)}

    def run(self, runner: Runner, work: Work) -> Outputs:
        return runner.run(work, self._threads_for(runner))

    def report(self) -> WorkerReport:
        return WorkerReport(
            name=self.name,
            queue=self.queue,
            state=self.state,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=self.device.label,
            device_name=self.device.name,
            cores=self.cores,
            versions=self._installed,
            default_model=self.default_model,
            chunk_rows={
                name: model.chunk_rows or settings.DEFAULT_CHUNK_ROWS
                for name, model in self.models.items()
            },
            terms=self.settings.terms,
            separate_results=self._app.store.separate_results,
            models={name: versions.report() for name, versions in self.versions.items()},
            wait_s=sum(runner.status.wait_s for runner in self.runners.values()),
            runs_files=bool(self.settings.write_roots),
            reloaded=self.reloaded,
            reload_errors=self.reload_errors,
            memory=self._gauge.read(),
            takes_failed_rows=True,
            notifies_sender=True,
            apart=self.apart,
            holder=self.holder,
        )

    def _find_device(self) -> devices.Device:
        return devices.bind(self.queue)

    def _runner(self, name: str, model: ModelSettings) -> Runner:
        if model.kind == settings.PIPELINE:
            return PipelineRunner(self._app, name, model)
        load = Load(name, model, self.device.torch_name, str(self.folder), self.settings.read_roots)
        return self.replica_set(
            load, self.device.variables, self.changed.set, self._app.store.rates
        )

    def _require_running(self) -> None:
        if self.state == "stopping":
            raise ModelLoadError("The worker is stopping.")

    def _all(self) -> list[Runner]:
        served = (each for v in self.versions.values() for each in (v.current, *v.older))
        return [*self._loading, *served]

    def _threads_for(self, runner: Runner) -> int | None:
        """Divide the cores among the busy processes. torch's threads spin, so too many are slow."""
        if os.environ.get("OMP_NUM_THREADS"):
            return None
        busy = sum(each.processes for each in self._all() if each is runner or each.status.is_busy)
        return max(1, self._core_count // (self.core_sharers * (busy or 1)))


def installed_versions() -> dict[str, str]:
    found = {"batchwell": __version__}
    for package in ("celery", "torch"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _cores_id() -> str:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return f"{life_locks.machine()}:{sum(1 << core for core in allowed):x}"
