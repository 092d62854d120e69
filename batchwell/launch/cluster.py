"""Workers on this machine, with a Redis if need be, for one command or one measurement."""

import os
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

import msgspec

from batchwell.celery_ext.app import App
from batchwell.config import environment, settings
from batchwell.config.profiles import Profile
from batchwell.errors import ConfigError
from batchwell.launch import children
from batchwell.launch.children import Child
from batchwell.launch.queues import default_queues
from batchwell.launch.redis_server import private_redis
from batchwell.store.registry import WorkerReport
from batchwell.store.store import Store
from batchwell.system.ports import LOOPBACK, free_port

# Celery warns root because a pickled message could run code. No worker of ours accepts one.
_NO_ROOT_WARNING = "ignore:You're running the worker with superuser"


class Commands:
    """Starts a cluster's Python processes, with the settings that they share."""

    def __init__(
        self,
        queues: Sequence[str] = (),
        model: str | None = None,
        kind: str | None = None,
        profiles: Sequence[Profile] = (),
        config: Path | None = None,
    ) -> None:
        """With `model` and `kind`, as `Settings.only` takes them, the workers load that alone.

        With `profiles`, the workers simulate the profiled devices.
        """
        if kind and not model:
            raise ConfigError("A kind goes with a model. Name that too.")
        found = settings.load(config or settings.config_path())
        self.settings = found.only(model, kind) if model else found
        self.queues = list(queues) or default_queues(self.settings)
        variables = {environment.ONLY_MODEL: model, environment.ONLY_KIND: kind}
        self.variables = {name: value for name, value in variables.items() if value}
        if config:
            self.variables["BATCHWELL_CONFIG"] = str(config)
        if profiles:
            encoded = msgspec.json.encode(profiles).decode()
            self.variables |= {environment.PROFILES: encoded, "BATCHWELL_DEVICE": "cpu"}
        self.output: IO[bytes] | int | None = None

    def start_worker(self, url: str, queue: str, *flags: str) -> Child:
        words = ("tasks", "--quiet", "worker", "-Q", queue, *flags)
        return self._start(url, f"The worker for {queue}", *words)

    def start_flower(self, url: str, port: int) -> Child:
        flags = (f"--port={port}", "--logging=warning")
        return self._start(url, "Flower", "tasks", "--quiet", "flower", *flags)

    def start_gateway(self, url: str, port: int, flower_url: str = "", files: str = "") -> Child:
        flags = (f"--port={port}", f"--flower-url={flower_url}", f"--files={files}")
        return self._start(url, "The gateway", "client", "serve", *flags, "--no-access-log")

    def _start(self, url: str, name: str, module: str, *arguments: str) -> Child:
        command = [sys.executable, "-P", "-W", _NO_ROOT_WARNING, "-m", module, *arguments]
        variables = os.environ | self.variables | {"BATCHWELL_REDIS_URL": url}
        return Child(name, command, env=variables, stdout=self.output, stderr=self.output)


class LocalCluster:
    """On entry every model is ready, and on exit nothing is left. Nothing is restarted."""

    def __init__(self, url: str | None = None, queues: Sequence[str] = (), **options: Any) -> None:
        """`options` are those of `Commands`."""
        self._url, self._commands = url, Commands(queues, **options)
        self.settings, self.queues = self._commands.settings, self._commands.queues
        self.children: list[Child] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.url = self._url or self._start_redis(stack)
            store = stack.enter_context(App("batchwell", self.url)).store
            store.redis.ping()
            workers: list[Child] = []
            stack.callback(children.stop, workers)
            for queue in self.queues:
                workers.append(worker := self._start_worker(queue))
                self.children.append(worker)
            children.wait_until(lambda: self._are_ready(reports_of(store, workers)), self.children)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_gateway(self, port: int) -> Child:
        """The gateway stops before the workers, so that they can answer its last requests."""
        self.children.append(gateway := self._commands.start_gateway(self.url, port))
        self._stack.callback(children.stop, [gateway])
        children.wait_until(lambda: children.is_listening(port), self.children)
        return gateway

    def watch(self) -> None:
        """Block until a process ends, and then raise."""
        children.wait_until(lambda: False, self.children)

    def _start_redis(self, stack: ExitStack) -> str:
        port = free_port()
        self.children.append(stack.enter_context(private_redis(port)))
        return f"redis://{LOOPBACK}:{port}/0"

    def _start_worker(self, queue: str, *flags: str) -> Child:
        return self._commands.start_worker(self.url, queue, *flags)

    def _are_ready(self, workers: list[WorkerReport]) -> bool:
        return sum(worker.state == "ready" for worker in workers) == len(self.queues)


def reports_of(store: Store, workers: list[Child]) -> list[WorkerReport]:
    """A worker on another host may have the same pid as one of these."""
    ours = {(socket.gethostname(), worker.pid) for worker in workers}
    reports = store.registry.read(with_simulated=True)[1]
    return [each for each in reports if (each.host, each.pid) in ours]
