"""A whole cluster on this machine: Redis if need be, a worker for each GPU, Flower, a gateway."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Self

import msgspec

from batchwell.celery_ext.app import App
from batchwell.config import environment, settings
from batchwell.config.profiles import Profile
from batchwell.errors import ConfigError
from batchwell.launch import children, devices
from batchwell.launch.children import LOOPBACK, Child
from batchwell.launch.queues import default_queues
from batchwell.launch.redis_server import private_redis
from batchwell.store.registry import WorkerReport

# Celery warns root because a pickled message could run code. No worker of ours accepts one.
_NO_ROOT_WARNING = "ignore:You're running the worker with superuser"


class LocalCluster:
    """On entry every model is ready, and on exit nothing is left."""

    def __init__(
        self,
        url: str | None = None,
        queues: Sequence[str] = (),
        redis_port: int = 0,
        flower_port: int | None = None,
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
        self._url, self._redis_port, self._flower_port = url, redis_port, flower_port
        found = settings.load(config or settings.config_path())
        self.settings = found.only(model, kind) if model else found
        self.queues = list(queues) or default_queues(self.settings)
        variables = {environment.ONLY_MODEL: model, environment.ONLY_KIND: kind}
        self._variables = {name: value for name, value in variables.items() if value}
        if config:
            self._variables["BATCHWELL_CONFIG"] = str(config)
        if profiles:
            encoded = msgspec.json.encode(profiles).decode()
            self._variables |= {environment.PROFILES: encoded, "BATCHWELL_DEVICE": "cpu"}
        self._output: IO[bytes] | int | None = None
        self.children: list[Child] = []
        self._queue_of: dict[Child, str] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.url = self._url or self._start_redis(stack)
            app = stack.enter_context(App("batchwell", self.url))
            app.store.redis.ping()
            services: list[Child] = []
            stack.callback(children.stop, services)
            for queue in self.queues:
                services.append(worker := self._start_worker(queue))
                self._queue_of[worker] = queue
            children.wait_until(lambda: self._are_ready(_reports(app, services)), self.children)
            # Flower starts last, as it asks the workers for their queues only when it starts.
            if port := self._flower_port:
                flags = [f"--port={port}", "--logging=warning"]
                services.append(self._celery("Flower", "flower", *flags))
                children.wait_until(lambda: children.is_listening(port), self.children)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_gateway(self, port: int, files: str = "") -> Child:
        """The gateway stops before the workers, so that they can answer its last requests."""
        flower = f"http://{LOOPBACK}:{self._flower_port}" if self._flower_port else ""
        flags = (f"--port={port}", f"--flower-url={flower}", f"--files={files}", "--no-access-log")
        gateway = self._start("The gateway", "client", "serve", *flags)
        self._stack.callback(children.stop, [gateway])
        children.wait_until(lambda: children.is_listening(port), self.children)
        return gateway

    def watch(self) -> None:
        """Block until a process ends, and then raise. A lost card ends only its own worker."""
        while True:
            children.wait_until(lambda: any(each.poll() is not None for each in self.children), [])
            ended = next(each for each in self.children if each.poll() is not None)
            queue = self._queue_of.pop(ended, None)
            if not (queue and self._queue_of and (fault := devices.fault_of(queue))):
                ended.require_running()
            print(f"{queue}: {fault}", file=sys.stderr)
            self.children.remove(ended)

    def _start_redis(self, stack: ExitStack) -> str:
        port = self._redis_port or children.free_port()
        self.children.append(stack.enter_context(private_redis(port)))
        return f"redis://{LOOPBACK}:{port}/0"

    def _start_worker(self, queue: str, *flags: str) -> Child:
        return self._celery(f"The worker for {queue}", "worker", "-Q", queue, *flags)

    def _are_ready(self, workers: list[WorkerReport]) -> bool:
        return sum(worker.state == "ready" for worker in workers) == len(self.queues)

    def _celery(self, name: str, *arguments: str) -> Child:
        return self._start(name, "tasks", "--quiet", *arguments)

    def _start(self, name: str, module: str, *arguments: str) -> Child:
        command = [sys.executable, "-P", "-W", _NO_ROOT_WARNING, "-m", module, *arguments]
        variables = os.environ | self._variables | {"BATCHWELL_REDIS_URL": self.url}
        output = self._output
        self.children.append(Child(name, command, env=variables, stdout=output, stderr=output))
        return self.children[-1]


def _reports(app: App, workers: list[Child]) -> list[WorkerReport]:
    pids = {worker.pid for worker in workers}
    return [each for each in app.store.registry.read(with_simulated=True)[1] if each.pid in pids]
