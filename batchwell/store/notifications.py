"""Stores a result, and notifies the callers that wait for it.

batchwell:waiters:<result key>    set        the channels to notify; expires within a minute
batchwell:bell:<random>+          channel    one per waiting process; carries "<key>\\0<result>", or
                                             the key alone if the result is large or there is no +

Pub/sub can drop a notification, so waiters also poll.
"""

import threading
import time
from concurrent.futures import Future
from contextlib import closing
from typing import Any, NamedTuple
from uuid import uuid4

from redis import RedisError

from batchwell.store.server import Server
from batchwell.system.threads import Periodic

Notification = Future[bytes]
"""Its result is what has been stored, or empty if the waiter must fetch that."""

_IDLE_S = 30.0

LUA = """
local function add_waiter(result, channel)
    local waiters = key('batchwell:waiters:' .. result)
    redis.call('SADD', waiters, channel)
    redis.call('EXPIRE', waiters, 60)
end

local function notify(channel, result, value)
    local carries = #value <= 65536 and string.sub(channel, -1) == '+'
    redis.call('PUBLISH', channel, carries and result .. '\\0' .. value or result)
end

-- `sender` is the channel of a `Waiter`. No stock Celery backend listens for such a result.
local function store_and_notify(result, value, ttl, sender)
    local ALL, waiters = 1000000, key('batchwell:waiters:' .. result)
    redis.call('SET', result, value, 'EX', ttl)
    if sender then notify(sender, result, value) else redis.call('PUBLISH', result, value) end
    for _, channel in ipairs(redis.call('SPOP', waiters, ALL)) do
        if channel ~= sender then notify(channel, result, value) end
    end
end
"""

_SET_AND_NOTIFY = LUA + "even_if_full() store_and_notify(ARGV[1], ARGV[2], ARGV[3])"

_GET_OR_WAIT = (
    LUA
    + """
local value = redis.call('GET', ARGV[1])
if not value or ARGV[3] == 'again' then
    even_if_full()
    add_waiter(ARGV[1], ARGV[2])
end
return value
"""
)


class Waiter(NamedTuple):
    """A sender that keeps the id to itself, waits for the result, and then deletes it."""

    result_key: bytes
    channel: str


class Notifier:
    """One subscription and one thread, however many threads and coroutines wait."""

    def __init__(self, server: Server) -> None:
        self._server, self._lua = server, server.lua()
        self._channel = server.key(f"batchwell:bell:{uuid4().hex}+")
        self._lock = threading.Lock()
        self._waiting: dict[bytes, set[Notification]] = {}
        self._listener: Periodic | None = None
        self._listen_until = 0.0

    def store(self, key: bytes, value: bytes, ttl: int) -> None:
        self._lua(_SET_AND_NOTIFY, key, value, ttl)

    def watch(self, key: bytes, notification: Notification, again: bool) -> Any:
        """The value of `key`. If it has none, or with `again`, the next `store` is notified."""
        self.expect(key, notification)
        return self._lua(_GET_OR_WAIT, key, self._channel, "again" if again else "")

    def expect(self, key: bytes, notification: Notification) -> Waiter:
        """As `watch`, but it leaves telling Redis to the script that sends the work."""
        with self._lock:
            self._waiting.setdefault(key, set()).add(notification)
            self._listen_until = time.monotonic() + _IDLE_S
            if self._listener is None:
                self._listener = Periodic("listen for results", self._listen)
                self._listener.start()
        return Waiter(key, self._channel)

    def unwatch(self, key: bytes, notification: Notification) -> None:
        with self._lock:
            waiting = self._waiting.get(key, set())
            waiting.discard(notification)
            if not waiting:
                self._waiting.pop(key, None)

    def close(self) -> None:
        self._listen_until = 0.0

    def _listen(self) -> None:
        server, failovers = self._server, self._server.failovers
        try:
            with closing(server.pubsub()) as subscription:
                subscription.subscribe(self._channel)
                while time.monotonic() < self._listen_until and server.failovers == failovers:
                    if message := subscription.get_message(timeout=0.25):
                        self._notify(message)
        except (RedisError, OSError):
            time.sleep(0.25)  # The waiters meet the outage too, and report it.
        with self._lock:
            if self._listener and time.monotonic() >= self._listen_until:
                self._listener.stop()
                self._listener = None

    def _notify(self, message: dict[str, Any]) -> None:
        is_result = message["type"] == "message"
        key, _, value = message["data"].partition(b"\0") if is_result else (b"", b"", b"")
        with self._lock:
            # A new subscription wakes every waiter, as any result may have been stored before it.
            keys = [key] if is_result else list(self._waiting)
            due = [each for key in keys for each in self._waiting.pop(key, ())]
        for notification in due:
            notification.set_result(value)
