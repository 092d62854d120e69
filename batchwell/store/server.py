"""A Redis client that knows the key prefix, waits out outages, and raises Batchwell's errors."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

import hiredis
import redis

from batchwell.config.address import Address
from batchwell.errors import BatchwellError, OverloadedError, RedisUnavailableError

REDIS_ERRORS = (RedisUnavailableError, OverloadedError)
"""What a command raises if Redis is out of reach, or full."""

_T = TypeVar("_T")
_RETRY_S = 0.1
# After a failover, connections to the old primary that other threads hold come back one by one.
_FAILOVER_S = 1.0

_PRELUDE = """
local function key(name) return KEYS[1] .. name end

local clock
local function now()
    clock = clock or redis.call('TIME')
    return clock[1] + clock[2] / 1e6
end

-- A full Redis never refuses a delete, and lets a script go on writing after its first write. So a
-- script that starts with this can make the small writes that bring accepted work to an end.
local function even_if_full() redis.call('DEL', key('batchwell:nothing')) end
"""


class Server(redis.Redis):
    """A command that is retried may run twice, so every write in this folder is safe to repeat."""

    def __init__(self, address: Address) -> None:
        super().__init__(connection_pool=address.pool())
        self.address = address
        self.patient_until = 0.0
        """Until then, by `time.monotonic`, commands are repeated until Redis answers."""
        self.answered = 0.0
        """When Redis last answered a command, by `time.monotonic`."""
        self.failovers = 0
        """It rises whenever the server turns out to be a replica. Other connections should then
        be made again, as the address may lead to a new primary."""

    def __repr__(self) -> str:
        return f"<Server {self.address}>"

    def key(self, name: str) -> str:
        return self.address.prefix + name

    def lua(self, shared: str = "") -> Callable[..., Any]:
        """A function that runs a script with its ARGV. Scripts may use the prelude and `shared`."""
        compiled = cache(lambda script: self.register_script(_PRELUDE + shared + script))

        def run(script: str, *arguments: Any, after: tuple[Any, ...] | None = None) -> Any:
            """`after` is a command to send before it, in the same round trip."""
            source, given = compiled(script), (1, self.address.prefix, *arguments)
            call = ("EVALSHA", source.sha, *given)
            try:
                return self.exchange(*([after, call] if after else [call]))
            except redis.exceptions.NoScriptError:
                # This loads it too. After a separate load, Redis might restart and forget it again.
                return self.exchange(("EVAL", source.script, *given))

        return run

    def exchange(self, *commands: tuple[Any, ...]) -> Any:
        """The last command's raw reply. This skips redis-py's client, which doubles the cost."""
        return self._run(partial(self._exchange, commands))

    def _exchange(self, commands: tuple[tuple[Any, ...], ...]) -> Any:
        packed, unread = b"".join(map(hiredis.pack_command, commands)), len(commands)
        connection = self.connection_pool.get_connection()
        try:
            connection.send_packed_command([packed])
            while unread := unread - 1:
                connection.read_response()
            return connection.read_response()
        except BaseException as error:
            # Unless Redis has only refused the last command, a reply may be left unread.
            if unread or not isinstance(error, redis.ResponseError):
                connection.disconnect()
            raise
        finally:
            self.connection_pool.release(connection)

    def execute_command(self, *arguments: Any, **options: Any) -> Any:
        execute = super().execute_command
        return self._run(lambda: execute(*arguments, **options))

    def in_one_trip(self, *commands: tuple[Any, ...]) -> list[Any]:
        def execute() -> list[Any]:
            pipe = self.pipeline(transaction=False)
            for command in commands:
                pipe.execute_command(*command)
            # redis-py's own message would quote the command, and with it the caller's data.
            replies = pipe.execute(raise_on_error=False)
            if error := next((r for r in replies if isinstance(r, Exception)), None):
                raise error
            return replies

        return self._run(execute)

    def statistics(self, *sections: str) -> dict[str, Any]:
        """The reply to INFO. It is empty if an ACL forbids that command."""

        def ask() -> Any:
            with suppress(redis.ResponseError):
                return redis.Redis.execute_command(self, "INFO", *sections)
            return {}

        return self._run(ask)

    def explain(self, error: Exception) -> BatchwellError:
        """The error of redis-py or kombu as one that says what to do."""
        if isinstance(error, redis.ResponseError) and "'maxmemory'" in str(error):
            return OverloadedError.after(
                OverloadedError.retry_after_s,
                f"Redis at {self.address} is full. Raise its maxmemory, or forget old results.",
            )
        # Sentinel's error goes on to list its connections, with all their options.
        cause = str(error).partition(" : <")[0].rstrip(".")
        return RedisUnavailableError(
            f"Cannot use Redis at {self.address}: {cause}. {_advice(error)}"
        )

    def has_moved(self) -> bool:
        """Whether the address now leads to another server. Only a write finds that out."""
        failovers = self.failovers
        with suppress(*REDIS_ERRORS):
            self.delete(self.key("batchwell:nothing"))
            return self.failovers != failovers
        return False

    def _run(self, execute: Callable[[], _T]) -> _T:
        gives_up = 0.0
        while True:
            try:
                reply = execute()
            except redis.exceptions.NoScriptError:
                raise  # Whoever ran the script catches it, and loads the script.
            except redis.RedisError as error:
                if _is_from_a_replica(error):
                    self.connection_pool.disconnect(inuse_connections=False)
                    self.failovers += 1
                    gives_up = gives_up or time.monotonic() + _FAILOVER_S
                if not _may_pass(error) or time.monotonic() >= max(self.patient_until, gives_up):
                    raise self.explain(error) from None
            else:
                self.answered = time.monotonic()
                return reply
            time.sleep(_RETRY_S)


def _is_from_a_replica(error: Exception) -> bool:
    kinds = (redis.ReadOnlyError, redis.exceptions.MasterDownError)
    # Redis 6.2 wraps an error inside a script in its own. A blocked read is told UNBLOCKED.
    replies = ("READONLY", "MASTERDOWN", "UNBLOCKED")
    return isinstance(error, kinds) or any(reply in str(error) for reply in replies)


def _may_pass(error: redis.RedisError) -> bool:
    kinds = (redis.ConnectionError, redis.TimeoutError)
    # A disk that is full, a slow script, and too few replicas.
    is_passing = any(reply in str(error) for reply in ("MISCONF", "BUSY", "NOREPLICAS"))
    return isinstance(error, kinds) or is_passing or _is_from_a_replica(error)


def _advice(error: Exception) -> str:
    if isinstance(error, redis.AuthenticationError):
        return "Check the password in BATCHWELL_REDIS_URL."
    if "CERTIFICATE" in str(error):
        return "Name the authority that signed it in the URL: ?ssl_ca_certs=/path/ca.pem."
    if isinstance(error, redis.BusyLoadingError):
        return "It has just started. Try again once it has read its data."
    if _is_from_a_replica(error):
        return "Point BATCHWELL_REDIS_URL at the primary."
    if isinstance(error, redis.ResponseError):
        return "Run `batchwell doctor` to check its settings."
    return "Start one with `batchwell up`, or point BATCHWELL_REDIS_URL at yours."
