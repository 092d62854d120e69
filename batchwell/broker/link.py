"""One process's connections to Redis, and the stores behind them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import kombu.exceptions
import redis
from celery.app import backends
from kombu.pools import ProducerPool

from batchwell.broker.routing import Router
from batchwell.environment import redacted
from batchwell.errors import BatchwellError, ConfigError, RedisUnavailableError
from batchwell.store.bells import Bells
from batchwell.store.payloads import Payloads
from batchwell.store.presence import Presence
from batchwell.store.records import Records

if TYPE_CHECKING:
    from batchwell.broker.app import App

# Made only as needed. A thread that sends a job from inside a user's group holds two at once.
_MAX_PRODUCERS = 1024


class Link:
    def __init__(self, app: "App") -> None:
        self._urls = urls = app.urls
        self.separate_results = urls.results != urls.broker
        self.redis = _connect(app, urls.broker)
        self.results = _connect(app, urls.results) if self.separate_results else self.redis
        self.payloads = Payloads(self.redis)
        self.records = Records(self.redis)
        self.presence = Presence(self.redis)
        self.bells = Bells(self.results)
        self.router = Router(self.presence, self.redis)
        connections = app.connection_for_write().Pool(_MAX_PRODUCERS)
        self.producers = ProducerPool(connections, limit=_MAX_PRODUCERS)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turn the failures of redis-py and kombu into one error that says what to do."""
        try:
            yield
        except (redis.RedisError, kombu.exceptions.OperationalError) as error:
            where = " and ".join(dict.fromkeys(map(redacted, self._urls)))
            raise RedisUnavailableError(
                f"Cannot use Redis at {where}: {str(error).rstrip('.')}. {_advice(error)}"
            ) from None

    def close(self) -> None:
        self.bells.close()
        self.producers.force_close_all()
        self.producers.connections.force_close_all()
        for client in (self.redis, self.results):
            client.connection_pool.disconnect()


def _connect(app: "App", url: str) -> redis.Redis:
    # Celery's backend reads every form of URL that its broker does, which redis-py does not.
    try:
        backend, url = backends.by_url(url, app.loader)
        return backend(app=app, url=url).client
    except BatchwellError:
        raise
    except ValueError as error:
        raise ConfigError(f"Cannot use the Redis URL {redacted(url)}: {error}") from None


def _advice(error: Exception) -> str:
    if isinstance(error, redis.AuthenticationError):
        return "Check the password in BATCHWELL_REDIS_URL."
    if isinstance(error, redis.ResponseError):
        return "Run `batchwell doctor` to check its settings."
    return "Start one with `batchwell up`, or point BATCHWELL_REDIS_URL at yours."
