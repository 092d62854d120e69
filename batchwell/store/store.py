"""One process's connections to Redis, and an object for each kind of key."""

import time

from batchwell.config.address import Addresses
from batchwell.store.cluster import ClusterView
from batchwell.store.job_index import JobIndex
from batchwell.store.memory import MemoryBudget
from batchwell.store.notifications import Notifier
from batchwell.store.payloads import Payloads
from batchwell.store.pins import Pins
from batchwell.store.queues import Queues
from batchwell.store.rates import Rates
from batchwell.store.records import Records
from batchwell.store.registry import Registry
from batchwell.store.reports import Reports
from batchwell.store.server import Server
from batchwell.store.streams import Streams


class Store:
    def __init__(self, addresses: Addresses) -> None:
        self.separate_results = addresses.results != addresses.broker
        self.redis = Server(addresses.broker)
        self.results = Server(addresses.results) if self.separate_results else self.redis
        self.queues = Queues(self.redis)
        self.payloads = Payloads(self.redis)
        self.records = Records(self.redis)
        self.job_index = JobIndex(self.redis)
        self.reports = Reports(self.redis)
        self.pins = Pins(self.redis)
        self.rates = Rates(self.redis)
        self.streams = Streams(self.redis)
        self.registry = Registry(self.redis)
        self.notifier = Notifier(self.results)
        self.memory = MemoryBudget(self.redis)
        self.view = ClusterView(self.registry, self.queues)
        self.cluster, self.now = self.view.cluster, self.view.now

    @property
    def answered(self) -> float:
        """When the more silent server last answered. If neither has, 0: the URL may be wrong."""
        return min(filter(None, (self.redis.answered, self.results.answered)), default=0.0)

    def be_patient(self, seconds: float) -> None:
        """For this long, commands wait out an outage in place of failing."""
        self.redis.patient_until = self.results.patient_until = time.monotonic() + seconds

    def give_up(self) -> None:
        """Redis has gone for good, so nobody is to wait for it to come back."""
        self.redis.answered = self.results.answered = 0.0

    def close(self) -> None:
        self.notifier.close()
        for client in (self.redis, self.results):
            client.connection_pool.disconnect()
