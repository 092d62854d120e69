"""A worker that `batchwell simulate` starts. It plays back profiles, and its outputs are zeros.

So it must never get a real caller's work: it reports under a key that ordinary callers do not
read, reads only its own queue, and refuses whatever was not sent to it on purpose.
"""

import os
from collections.abc import Iterable

import msgspec

from batchwell.config import environment, profiles
from batchwell.config.settings import Settings
from batchwell.data.work import WorkKind
from batchwell.errors import InputError
from batchwell.launch import devices
from batchwell.store.registry import WorkerReport
from worker_config.models.replica_set import ReplicaSet
from worker_config.node.host import Host
from worker_config.runner import Prefetch


class SimulatedRunner(ReplicaSet):
    def prefetches(self, own_queue: str) -> list[Prefetch]:
        return []


class SimulatedHost(Host):
    reloads = False
    replica_set = SimulatedRunner

    def read_settings(self) -> Settings:
        return profiles.settings(_profiles())

    @property
    def queues(self) -> list[str]:
        return [self.queue]

    @property
    def apart(self) -> list[str]:
        return []

    def open_queues(self, queues: Iterable[str]) -> list[str]:
        return [queue for queue in queues if queue == self.queue]  # Remote control can add others.

    def admit(self, kind: WorkKind | None) -> None:
        if kind is not WorkKind.SIMULATED:
            raise InputError("That worker is simulated, and only `load` and `tune` may use it.")

    def report(self) -> WorkerReport:
        return msgspec.structs.replace(super().report(), simulated=True)

    def _find_device(self) -> devices.Device:
        names = dict.fromkeys(profile.description for profile in _profiles())
        return devices.Device("simulated", "; ".join(names), {devices.VISIBLE: ""})


def host_class() -> type[Host]:
    return SimulatedHost if _profiles() else Host


def _profiles() -> list[profiles.Profile]:
    encoded = os.environ.get(environment.PROFILES, "[]")
    return msgspec.json.decode(encoded, type=list[profiles.Profile])
