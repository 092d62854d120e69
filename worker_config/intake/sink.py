"""Stores a stream's pieces, each once however often its request is run.

A request that runs again makes its first pieces again. If they are the same, the stream goes on
after them. If not, it fails: the caller would otherwise get the halves of two different answers.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from batchwell.data import wire
from batchwell.data.wire import Buffer
from batchwell.errors import CancelledError, LostError
from batchwell.store.records import Stale
from batchwell.store.streams import END, Streams
from worker_config.runner import LAST_S, Requeue

if TYPE_CHECKING:
    from worker_config.node.host import Host

_FULL_PAUSE_S = 0.05


class StreamSink:
    def __init__(
        self,
        streams: Streams,
        id: str,
        lease: str,
        host: "Host",
        model: str,
        check: Callable[[], object],
    ) -> None:
        self._streams, self._id, self._lease, self._check = streams, id, lease, check
        self._host, self._patience_s = host, host.models[model].timeout_s
        self._leaves: float | None = None

    def begin(self) -> None:
        self._weight, self._digest = 0, b""
        self._stored_weight, self._stored_digest = self._streams.stored(self._id)

    def put(self, pieces: Sequence[Buffer]) -> None:
        self._leave_if_stopping()
        entries = []
        for piece in pieces:
            is_repeat = self._weight < self._stored_weight
            self._weight += wire.weight(piece)
            self._digest = hashlib.sha256(self._digest + piece).digest()
            if not is_repeat:
                entries.append((self._weight, piece))
            elif (
                self._weight >= self._stored_weight or piece == END
            ) and self._digest != self._stored_digest:
                raise LostError(
                    "The stream was interrupted, and the model made other pieces the second time. "
                    "Send the batch again. With a seed, a stream survives this."
                )
        if entries:
            self._store(entries)
        elif pieces:
            self._streams.note_replay(self._id, self._lease)  # Or its caller would time out.

    def _leave_if_stopping(self) -> None:
        if self._host.state == "stopping":
            self._leaves = self._leaves or time.monotonic() + LAST_S
            if time.monotonic() > self._leaves:
                raise Requeue

    def _store(self, entries: list[tuple[int, Buffer]]) -> None:
        gives_up, ttl = time.monotonic() + self._patience_s, self._host.settings.retention_s
        while (
            answer := self._streams.append(self._id, self._lease, entries, self._digest, ttl)
        ) != "stored":
            self._check()
            if answer == "unwanted":
                raise Stale
            self._leave_if_stopping()
            if time.monotonic() > gives_up:
                raise CancelledError(
                    f"The stream's caller read nothing for {self._patience_s:g} s."
                )
            time.sleep(_FULL_PAUSE_S)
