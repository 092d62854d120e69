"""A whole cluster on this machine: Redis if need be, a worker for each GPU, Flower, a gateway."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import msgspec

from batchwell.celery_ext.app import App
from batchwell.config import environment, settings
from batchwell.config.profiles import Profile
from batchwell.errors import ConfigError
from client import children
from client.children import LOOPBACK, Child
from worker_config.node import devices

INSTALL_REDIS = (
    "Install it with `apt-get install redis-server`, `brew install redis` or "
    "`conda install -c conda-forge redis-server`"
)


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
    ) -> None:
        """With `model`, a name, a hub id or a folder, the workers load that one alone.

        With `profiles`, the workers simulate the profiled devices.
        """
        self._url, self._redis_port, self._flower_port = url, redis_port, flower_port
        self.queues = list(queues) or default_queues(model)
        self._model = model
        self._variables = {environment.ONLY_MODEL: model} if model else {}
        if profiles:
            encoded = msgspec.json.encode(profiles).decode()
            self._variables |= {environment.PROFILES: encoded, "BATCHWELL_DEVICE": "cpu"}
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
                # A private cluster's worker is alone on its Redis, so a fixed name cannot clash.
                is_named = self._model and self.queues.count(queue) == 1
                flags = ["-Q", queue, *(["-n", f"{queue}@private"] if is_named else [])]
                services.append(worker := self._celery(f"The worker for {queue}", "worker", *flags))
                self._queue_of[worker] = queue
            pids = {worker.pid for worker in services}
            children.wait_until(lambda: pids <= _ready_pids(app), self.children)
            # Flower starts last, as it asks the workers for their queues only when it starts.
            if port := self._flower_port:
                flags = [f"--port={port}", "--logging=warning"]
                services.append(self._celery("Flower", "flower", *flags))
                children.wait_until(lambda: children.is_listening(port), self.children)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_gateway(self, port: int) -> Child:
        """The gateway stops before the workers, so that they can answer its last requests."""
        flower = f"http://{LOOPBACK}:{self._flower_port}" if self._flower_port else ""
        flags = (f"--port={port}", f"--flower-url={flower}", "--no-access-log")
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

    def _celery(self, name: str, *arguments: str) -> Child:
        return self._start(name, "tasks", "--quiet", *arguments)

    def _start(self, name: str, module: str, *arguments: str) -> Child:
        command = [sys.executable, "-P", "-m", module, *arguments]
        variables = os.environ | self._variables | {"BATCHWELL_REDIS_URL": self.url}
        stdout = sys.stderr if self._model else None  # `run` keeps stdout for its summary.
        self.children.append(Child(name, command, env=variables, stdout=stdout))
        return self.children[-1]


def default_queues(only: str | None = None) -> list[str]:
    """A queue for each GPU, or gpu0 if there is none, less the queues that serve no model."""
    config = settings.load(settings.config_path())
    models = (config.only(only) if only else config).models.values()
    gpus = [] if environment.variable("DEVICE") else devices.installed_gpus()
    count = len(devices.visible_entries(gpus)) if gpus else 0
    listed = {queue for model in models for queue in model.queues or ()}
    per_gpu = [f"gpu{number}" for number in range(count or 1)]
    queues = [queue for queue in per_gpu if any(model.served_on(queue) for model in models)]
    if any(gpu.fault for gpu in gpus):
        queues = _without_lost_cards(queues)
    # With no GPU, any gpuN runs on the CPU, so a config written for a larger machine still works.
    others = filter(devices.is_device_queue, listed) if not count else listed & {"cpu"}
    if not (queues := sorted({*queues, *others})):
        raise ConfigError(f"No model is served on {', '.join(per_gpu)}. Check their `queues`.")
    return queues


def _without_lost_cards(queues: list[str]) -> list[str]:
    """If all are lost they stay, and their workers say why they cannot start."""
    faults = {queue: fault for queue in queues if (fault := devices.fault_of(queue))}
    for queue, fault in faults.items():
        print(f"{queue}: {fault}", file=sys.stderr)
    return [queue for queue in queues if queue not in faults] or queues


def find_redis_server() -> str | None:
    # `make setup` may have put one beside the environment's Python.
    folders = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return shutil.which("redis-server", path=folders) or shutil.which("valkey-server", path=folders)


@contextmanager
def private_redis(port: int, *flags: str, program: str | None = None) -> Iterator[Child]:
    """Run a Redis on loopback that keeps nothing on disk, unless `flags` say otherwise."""
    program = program or find_redis_server()
    if program is None:
        raise ConfigError(
            f"redis-server is not installed. {INSTALL_REDIS}, or set BATCHWELL_REDIS_URL."
        )
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        log = Path(folder, "log")
        usual = ["--bind", LOOPBACK, "--port", str(port), "--save", "", "--logfile", str(log)]
        server = Child("Redis", [program, *usual, *flags], cwd=folder)
        try:
            # The log is read, and not the port, where another process might be listening.
            children.wait_until(
                lambda: log.exists() and "ready to accept" in log.read_text().lower(), [server]
            )
            yield server
        finally:
            children.stop([server])


def _ready_pids(app: App) -> set[int]:
    workers = app.store.registry.read(with_simulated=True)[1]
    return {worker.pid for worker in workers if worker.state == "ready"}
