"""`celery -A tasks worker`: a stock Celery worker, unless its queue names a device."""

import logging
import math
import sys
from functools import partial
from typing import Any, NoReturn

from celery.apps.worker import Worker as CeleryWorker
from celery.exceptions import Reject
from celery.utils.nodenames import default_nodename
from celery.utils.sysinfo import cpu_budget
from celery.utils.text import str_to_list
from celery.worker.state import maybe_shutdown

from batchwell.config import environment
from batchwell.errors import BatchwellError, ConfigError
from batchwell.launch import devices, life_locks
from batchwell.store import names
from batchwell.store.registry import ServedModel
from worker_config.celery_ext.consumer import Consumer
from worker_config.celery_ext.pool import Pool
from worker_config.intake.fetchers import Fetchers
from worker_config.intake.leases import Leases
from worker_config.node import node_name
from worker_config.node.heartbeat import Heartbeat
from worker_config.node.host import Host
from worker_config.node.reloader import Reloader
from worker_config.node.simulated import host_class

logger = logging.getLogger("batchwell")
logger.setLevel(logging.INFO)
# Celery would print a traceback for each message that a stopping worker gives back.
logging.getLogger("celery.app.trace").addFilter(
    lambda record: not (record.exc_info and record.exc_info[0] is Reject)
)

_CELERY_SETTINGS = {
    "worker_disable_prefetch": False,
    "worker_enable_prefetch_count_reduction": False,
    # A Redis that is full, or has become a replica, would otherwise stop the worker.
    "broker_channel_error_retry": True,
    # Retry sending the next step of a user's chain for two minutes. Celery would stop at 1 s.
    "task_publish_retry_policy": {"max_retries": 240, "interval_max": 0.5},
}
# How long a worker that has been told to stop still waits for Redis, to store what it finishes.
_LAST_PATIENCE_S = 20
# A Redis that starts beside the worker may still be reading its data.
_FIRST_CONTACT_S = 5
# For the fetchers that a reload adds. A thread is started only when it is needed.
_SPARE_THREADS = 4096
_REPLICAS = "For more copies of a model on this device, set `replicas` in batchwell.toml."
_IGNORED_FLAGS = {
    "concurrency": ("-c", _REPLICAS),
    "autoscale": ("--autoscale", _REPLICAS),
    "max_tasks_per_child": ("--max-tasks-per-child", "Models stay loaded."),
    "max_memory_per_child": ("--max-memory-per-child", "Models stay loaded."),
}
_TIME_LIMITS = "A caller can send `time_limit`, and a model's `timeout_s` limits each call of it."


class Worker(CeleryWorker):
    def __init__(self, hostname: str | None = None, **options: Any) -> None:
        self._host: Host | None = None
        self._notes: list[str] = []
        try:
            if queue := _device_queue(str_to_list(options.get("queues")) or []):
                if hostname in (None, default_nodename(None)):
                    hostname = node_name.claim(queue, str(self.app.addresses.broker))
                name, cores = default_nodename(hostname), cpu_budget()[0]
                self._host = self.app.host = host_class()(self.app, name, queue, cores)
                options = self._fit(self._host, options)
            super().__init__(hostname=hostname, **options)
        except BatchwellError as error:
            _refuse(error)

    def setup_includes(self, includes: Any) -> None:
        super().setup_includes(includes)
        has_user_tasks = any(
            not name.startswith(("celery.", "batchwell.")) for name in self.app.tasks
        )
        if self._host and has_user_tasks:
            queues = self.app.amqp.queues
            queues.select_add(queues[names.USER_TASKS])
        elif not (self._host or has_user_tasks):
            raise ConfigError(
                "Name the worker's device as its queue: -Q gpu0, -Q gpu1 and so on, or -Q cpu. "
                "For a queue with another name, set BATCHWELL_DEVICE too."
            )

    def start(self) -> None:
        if self._host is None:
            super().start()
            return
        store = self.app.store
        self._heartbeat = Heartbeat(self._host, store.registry, store.cluster)
        self._leases = Leases(self._fetchers, store, self._host.settings.lease_s)
        with life_locks.held(store, self._host.holder):
            try:
                super().start()
            finally:
                store.be_patient(0)
                self._host.stop()
                self._fetchers.stop()
                self._leases.stop()
                self._heartbeat.stop()

    def stats(self) -> dict[str, Any]:
        # kombu's account of its connection holds the user, and the passwords of sentinels.
        return super().stats() | {"broker": {"hostname": str(self.app.addresses.broker)}}

    def on_start(self) -> None:
        """Runs before anything that takes work, answers a ping or says "ready"."""
        super().on_start()
        if self._host:
            try:
                self._load(self._host)
            except BatchwellError as error:
                logger.critical("%s", error)
                raise SystemExit(1) from None

    def on_consumer_ready(self, consumer: Any) -> None:
        super().on_consumer_ready(consumer)
        if host := self._host:
            host.enter("ready")
            served = ", ".join(_described(n, runner.report()) for n, runner in host.runners.items())
            logger.info("%s is ready on %s with %s.", host.name, host.device.label, served)

    def on_close(self) -> None:
        if self._host:
            self.app.store.be_patient(_LAST_PATIENCE_S)
            self._host.drain()
            self.consumer.give_back_unseen()
        super().on_close()

    def _fit(self, host: Host, options: dict[str, Any]) -> dict[str, Any]:
        """The operator's options, with those that a model worker depends on put right."""
        pool = getattr(options.get("pool"), "__module__", "").rpartition(".")[2]
        if pool in ("eventlet", "gevent"):
            raise ConfigError(f"Leave out -P {pool}: the worker waits for its models on threads.")
        if pool == "solo":
            self._notes.append("-P solo is ignored: each model has a process of its own already.")
        for option, (flag, why) in _IGNORED_FLAGS.items():
            if options.get(option):
                self._notes.append(f"{flag} is ignored. {why}")
        for option in ("time_limit", "soft_time_limit"):
            if options.get(option) or self.app.conf[f"task_{option}"]:
                self._notes.append(f"The worker's own {option} is ignored. {_TIME_LIMITS}")
        self.app.conf.update(_CELERY_SETTINGS, result_expires=host.settings.retention_s)
        self._fetchers = self.app.fetchers = Fetchers(host, self.app.store.queues)
        queues = [*str_to_list(options["queues"]), *host.queues]
        return (options | dict.fromkeys(_IGNORED_FLAGS)) | {
            "queues": list(dict.fromkeys(queues)),
            "pool": Pool,
            "pool_cls": None,
            "consumer_cls": Consumer,
            # A thread for every message held, as each waits for its rows to come back.
            "concurrency": self._fetchers.most_held + _SPARE_THREADS,
            "prefetch_multiplier": 1,
            "task_events": True,
            # Gossip makes every worker read every other's events, and mingle delays the start.
            "without_gossip": True,
            "without_mingle": True,
        }

    def _load(self, host: Host) -> None:
        if host.device.label == "cpu" and host.queue != "cpu":
            self._notes.append(f"No GPU is in use: {host.queue} runs on the CPU.")
        for note in self._notes:
            logger.warning("%s", note)
        self.app.store.be_patient(_FIRST_CONTACT_S)
        self._heartbeat.start()
        self.app.store.be_patient(math.inf)
        reloader = Reloader(host, self.app.store, partial(self._read_new_queues, host))
        self._leases.start()
        self._fetchers.start(self.consumer.wanted_queues, self.consumer.deliver)
        logger.info("Loading %s on %s.", ", ".join(host.runners), host.device.name)
        host.load(host.runners.values(), maybe_shutdown)
        if host.reloads:
            reloader.start()

    def _read_new_queues(self, host: Host) -> None:
        self._fetchers.start(self.consumer.wanted_queues, self.consumer.deliver)
        queues = self.app.amqp.queues
        for name in set(host.queues) - set(queues.consume_from):
            queues.select_add(queues[name])
            self.consumer.hub.call_soon(self.consumer.add_task_queue, name)


def _described(name: str, model: ServedModel) -> str:
    facts = ", ".join(filter(None, [model.kind, model.precision]))
    return f"{name} ({facts})" if facts else name


def _device_queue(queues: list[str]) -> str | None:
    named = [queue for queue in queues if devices.is_device_queue(queue)]
    if len(named) > 1:
        raise ConfigError(
            f"A worker has one device. Start one for each of {', '.join(named)}, "
            "or let `batchwell up` do it."
        )
    return next(iter(named or (queues if environment.variable("DEVICE") else ())), None)


def _refuse(error: BatchwellError) -> NoReturn:
    print(f"Error: {error}", file=sys.stderr)
    raise SystemExit(2)
