"""What a worker and its predictor process say to each other, over a socket pair."""

import select
import socket
import struct
import threading
from collections.abc import Sequence

import msgspec
import numpy as np

from batchwell.config.settings import ModelSettings
from batchwell.data.choice import Choice
from batchwell.data.failures import Failure, RowError
from batchwell.data.signature import Signature, Sketch
from batchwell.data.wire import Buffer
from batchwell.data.work import WorkKind


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Load(_Message, frozen=True):
    model: str
    settings: ModelSettings
    device: str
    folder: str
    """The config file's, which relative paths and imports start from."""
    read_roots: list[str] = []


class Run(_Message, frozen=True):
    """Followed by an encoded batch."""

    ticket: int
    """Names this run in every later message about it."""
    kind: WorkKind
    rows: int
    params: bytes
    first_row: int
    """This batch's place in its job, for naming a bad row."""
    threads: int | None
    deadline: float | None
    is_partial: bool
    is_careful: bool
    """After a crash: prepare and run each row by itself, so that the next crash names one."""
    errors: list[RowError]
    """Rows that have taken the blame for a crash, and are left out."""


class Drop(_Message, frozen=True):
    ticket: int


class Credit(_Message, frozen=True):
    """A stream's pieces of this weight have been stored, so the predictor may make as many more."""

    ticket: int
    weight: int


class Drain(_Message, frozen=True):
    """Hand back whatever has not begun."""


class Grant(_Message, frozen=True):
    """The rows of the last `Ask` may begin."""


# The rest come from the predictor process.


class Ready(_Message, frozen=True):
    precision: str | None
    revision: str
    streams: bool
    signature: Signature | None
    choice: Choice | None = None
    shared_rows: int = 0
    sketch: Sketch | None = None
    example: bytes | None = None
    """The predictor's example row, as an encoded batch."""
    kind: str | None = None
    slots: int = 0


class Loading(_Message, frozen=True):
    stage: str


class LoadFailed(_Message, frozen=True):
    cause: str
    traceback: str | None = None


class Began(_Message, frozen=True):
    """The predictor is about to be called."""

    number: int
    tickets: list[int]
    row: int | None
    """If the call has only one row: that row's index in its run."""
    is_prepare: bool
    waiting: str | None = None
    """Why the call cannot go on just now."""


class AllBegun(_Message, frozen=True):
    """From a predictor whose rows finish alone: this run has no row left to fill a free slot."""

    ticket: int


class Ask(_Message, frozen=True):
    """So many rows want to begin, under the model's `max_rows_per_s`."""

    rows: int


class Ended(_Message, frozen=True):
    number: int
    rows: int
    """0 unless a micro-batch has been through the model."""
    seconds: float
    """The time that it took, multiplied by the `part` of the device that it had."""
    prepared_rows: int = 0
    part: float = 1.0
    tokens: int = 0
    """All that the model was given, padding included."""
    padding: int = 0


class Broke(_Message, frozen=True):
    """A call has left the device unusable."""

    cause: str
    outline: str


class Raised(_Message, frozen=True):
    """For the worker's log: a traceback with no messages, as they may quote a row."""

    outline: str


class Shrunk(_Message, frozen=True):
    """The model ran out of memory, and this is its new budget."""

    tokens: int


class Piece(_Message, frozen=True):
    """Followed by an encoded [row, piece]."""

    ticket: int


class Done(_Message, frozen=True):
    """Followed by the encoded outputs of the rows that have no error."""

    ticket: int
    errors: list[RowError]
    truncated: list[int]
    started: float | None
    """When its first micro-batch began, by `time.monotonic`."""
    model_s: float


class Returned(_Message, frozen=True):
    """After `Drain`: this run was not begun."""

    ticket: int


class Failed(_Message, frozen=True):
    ticket: int
    failure: Failure


Message = (
    (Load | Run | Drop | Credit | Drain | Grant)
    | (Loading | Ready | LoadFailed)
    | (Ask | Began | AllBegun | Ended | Broke | Raised | Shrunk)
    | (Piece | Done | Returned | Failed)
)

_SMALL_BYTES = 2**15
_LENGTHS = struct.Struct("<IQ")
_decode = msgspec.msgpack.Decoder(Message).decode


class Pipe:
    """Any thread may send, and one receives. Large bodies are neither joined nor copied."""

    def __init__(self, connection: socket.socket) -> None:
        # While Celery reconnects, it gives every new socket of its process a timeout.
        connection.setblocking(True)
        self._socket = connection
        self._sending = threading.Lock()
        self._unsent: list[Buffer] = []
        self._unread = memoryview(b"")
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, message: Message, body: Sequence[Buffer] = (), can_wait: bool = False) -> None:
        """A message that `can_wait` is held until the next, or `flush`, which saves a wake-up."""
        head, size = msgspec.msgpack.encode(message), sum(map(len, body))
        is_small = size <= _SMALL_BYTES
        with self._sending:
            self._unsent += [_LENGTHS.pack(len(head), size), head, *(body if is_small else ())]
            if not can_wait:
                self._send_unsent()
            for piece in () if is_small else body:
                self._socket.sendall(piece)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def flush(self) -> None:
        with self._sending:
            self._send_unsent()

    def receive(self) -> tuple[Message, memoryview]:
        """Raises ConnectionError once the other side has gone."""
        head, body = _LENGTHS.unpack(self._read(_LENGTHS.size))
        return _decode(self._read(head)), self._own(body)

    def is_readable(self, timeout: float) -> bool:
        return bool(self._unread or self._poller.poll(timeout * 1000))

    def close(self) -> None:
        self._socket.close()

    def _send_unsent(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent:
            self._socket.sendall(b"".join(unsent))

    def _read(self, size: int) -> memoryview:
        if not self._unread:  # Small messages come several at a time.
            self._unread = memoryview(self._socket.recv(_SMALL_BYTES))
        if size > len(self._unread):
            return self._own(size)
        found, self._unread = self._unread[:size], self._unread[size:]
        return found

    def _own(self, size: int) -> memoryview:
        """The next bytes, in aligned memory that may be written to."""
        # Unlike a bytearray, this is not zeroed first, and takes huge pages when large.
        buffer, ready = np.empty(size, np.uint8).data, min(size, len(self._unread))
        buffer[:ready], self._unread = self._unread[:ready], self._unread[ready:]
        rest = buffer[ready:]
        while rest:
            received = self._socket.recv_into(rest, len(rest), socket.MSG_WAITALL)
            if not received:
                raise ConnectionResetError("the other side has closed the pipe")
            rest = rest[received:]
        return buffer
