"""Stores a stream's pieces, each once however often its request is run.

A request that runs again makes its first pieces again. If they are the same, the stream goes on
after them. If not, it fails: the caller would otherwise get the halves of two different answers.
Each row is compared by itself, as a chat model's rows run side by side, in no fixed order.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from batchwell.data import wire
from batchwell.data.wire import Buffer
from batchwell.errors import CancelledError, LostError
from batchwell.store.records import Stale
from batchwell.store.streams import END, Mark, Streams
from worker_config.runner import LAST_S, Requeue

if TYPE_CHECKING:
    from worker_config.node.host import Host

_FULL_PAUSE_S = 0.05
_END_ROW = -1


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
        self._all = whole = Mark(*self._streams.stored(self._id))
        rows = self._streams.stored_by_row(self._id) if whole.weight else {}
        self._is_by_row = sum(mark.weight for mark in rows.values()) == whole.weight
        """False if a worker of release 0.1 stored some pieces. All rows then count as one."""
        self._stored = rows if self._is_by_row else {0: whole}
        self._made: dict[int, Mark] = {}

    def put(self, pieces: Sequence[Buffer]) -> None:
        self._leave_if_stopping()
        entries, marks = [], {}
        for piece in pieces:
            row = self._row_of(piece)
            if self._is_new(row, piece):
                self._all = _after(self._all, piece)
                entries.append((self._all.weight, piece))
                marks[row] = self._made[row]
        if entries:
            self._store(entries, marks if self._is_by_row else {})
        elif pieces:
            self._streams.note_replay(self._id, self._lease)  # Or its caller would time out.

    def _row_of(self, piece: Buffer) -> int:
        if not self._is_by_row:
            return 0
        return _END_ROW if piece == END else int(wire.loads(piece)[0])

    def _is_new(self, row: int, piece: Buffer) -> bool:
        """Raises if it shows that this run differs from an earlier one."""
        before, stored = self._made.get(row, Mark()), self._stored.get(row, Mark())
        made = self._made[row] = _after(before, piece)
        if is_new := before.weight >= stored.weight:
            differs = _END_ROW in self._stored
        else:
            differs = made.weight >= stored.weight and made != stored
        if piece == END:
            differs |= any(
                self._made.get(n, Mark()).weight < m.weight for n, m in self._stored.items()
            )
        if differs:
            raise LostError(
                "The stream was interrupted, and the model made other pieces the second time. "
                "Send the batch again. With a seed, a stream survives this."
            )
        return is_new

    def _leave_if_stopping(self) -> None:
        if self._host.state == "stopping":
            self._leaves = self._leaves or time.monotonic() + LAST_S
            if time.monotonic() > self._leaves:
                raise Requeue

    def _store(self, entries: list[tuple[int, Buffer]], marks: dict[int, Mark]) -> None:
        gives_up, ttl = time.monotonic() + self._patience_s, self._host.settings.retention_s
        stored = self._id, self._lease, entries, self._all.digest, marks, ttl
        while (answer := self._streams.append(*stored)) != "stored":
            self._check()
            if answer == "unwanted":
                raise Stale
            self._leave_if_stopping()
            if time.monotonic() > gives_up:
                raise CancelledError(
                    f"The stream's caller read nothing for {self._patience_s:g} s."
                )
            time.sleep(_FULL_PAUSE_S)


def _after(mark: Mark, piece: Buffer) -> Mark:
    return Mark(mark.weight + wire.weight(piece), hashlib.sha256(mark.digest + piece).digest())
