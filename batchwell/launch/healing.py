"""The cluster of `batchwell up`: Redis, workers, Flower and a gateway, which are kept running."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from batchwell.celery_ext.app import App
from batchwell.launch import children, life_locks, redis_folder
from batchwell.launch.children import Child
from batchwell.launch.cluster import Commands, reports_of
from batchwell.launch.redis_server import RedisServer
from batchwell.launch.supervisor import Service, Supervisor
from batchwell.store.server import REDIS_ERRORS
from batchwell.system.ports import LOOPBACK


class HealingCluster(ExitStack):
    """On exit its parts stop in the reverse of the order in which they started.

    So the workers can answer the gateway's last requests, and Redis can store their last results.
    """

    def __init__(self, commands: Commands, url: str, say: Callable[[str], object]) -> None:
        super().__init__()
        self._commands, self._url, self._say = commands, url, say
        self._supervisor = Supervisor(say)
        self.watch = self._supervisor.watch

    def start_redis(self, port: int, folder: Path | None) -> None:
        """With no `folder`, it keeps nothing on disk."""
        scratch = self.enter_context(tempfile.TemporaryDirectory(prefix="batchwell-"))
        redis = RedisServer(Path(scratch), port, *(redis_folder.flags(folder) if folder else ()))

        def start() -> Child:
            if folder:
                redis_folder.drop_unfinished_rewrites(folder)
                if repair := redis_folder.repair(folder, redis.program):
                    self._say(repair)
            return redis.start()

        def cause() -> str | None:
            if not redis.is_ready() and (log := redis.log().strip()):
                return "Its log ends: " + log.rpartition("\n")[2]
            return None if folder else "What it held is lost."

        self._start(Service("Redis", start, redis.is_ready, cause), needs_one=True)

    def start_workers(self) -> list[str]:
        """Returns the queues of those that are ready, and raises if none is."""
        store = self.enter_context(App("batchwell", self._url)).store
        store.redis.ping()

        def is_ready(worker: Child) -> bool:
            with suppress(*REDIS_ERRORS):
                return any(report.state == "ready" for report in reports_of(store, [worker]))
            return False

        def hand_over() -> None:
            with suppress(*REDIS_ERRORS):  # The workers then do it, when Redis is back.
                life_locks.hand_over_from_the_dead(store)

        queues, start = self._commands.queues, partial(self._commands.start_worker, self._url)
        workers = [
            Service(f"The worker for {queue}", partial(start, queue), is_ready, hand_over)
            for queue in queues
        ]
        self._start(*workers, needs_one=True)
        return [queue for queue, worker in zip(queues, workers, strict=True) if worker.ready_since]

    def start_flower(self, port: int) -> bool:
        """After the workers, as it asks them for their queues only when it starts."""
        return self._start_server(
            "Flower", port, partial(self._commands.start_flower, self._url, port)
        )

    def start_gateway(self, port: int, flower_port: int | None, files: str) -> None:
        flower = f"http://{LOOPBACK}:{flower_port}" if flower_port else ""
        start = partial(self._commands.start_gateway, self._url, port, flower, files)
        self._start_server("The gateway", port, start)

    def _start_server(self, name: str, port: int, start: Callable[[], Child]) -> bool:
        self._start(service := Service(name, start, lambda _: children.is_listening(port)))
        return bool(service.ready_since)

    def _start(self, *services: Service, needs_one: bool = False) -> None:
        self.callback(lambda: children.stop([each.child for each in services if each.child]))
        self._supervisor.start(*services, needs_one=needs_one)
