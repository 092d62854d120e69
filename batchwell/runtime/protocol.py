"""What a worker and its predictor process say to each other, over a socket pair."""

import select
import socket
import struct
import threading
from collections.abc import Sequence

import msgspec
import numpy as np

from batchwell.runtime.scheduler import Lane
from batchwell.settings import ModelSettings
from batchwell.signature import Signature
from batchwell.wire import Buffer, RowError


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
    lane: Lane
    rows: int
    params: bytes
    first_row: int
    """This batch's place in its job, for naming a bad row."""
    threads: int | None
    deadline: float | None
    is_partial: bool
    tries_every_row: bool
    is_stream: bool
    is_careful: bool
    """After a crash: prepare and run each row by itself, so that the next crash names one."""
    errors: list[RowError]
    """Rows that have taken the blame for a crash, and are left out."""


class Drop(_Message, frozen=True):
    ticket: int


class Credit(_Message, frozen=True):
    """Pieces of this weight have been stored, and so many more may be made."""

    ticket: int
    weight: int


class Drain(_Message, frozen=True):
    """Hand back whatever has not begun."""


# The rest come from the predictor process.


class Ready(_Message, frozen=True):
    precision: str | None
    revision: str
    streams: bool
    signature: Signature | None


class Began(_Message, frozen=True):
    """The predictor is about to be called."""

    number: int
    tickets: list[int]
    row: int | None
    """Its place in the run, if the call has only one."""


class Ended(_Message, frozen=True):
    number: int
    rows: int
    """0 unless a micro-batch has been through the model."""
    seconds: float


class Broke(_Message, frozen=True):
    """A call has left the device unusable."""

    number: int
    cause: str


class Shrunk(_Message, frozen=True):
    tokens: int


class Piece(_Message, frozen=True):
    """Followed by an encoded [row, piece]."""

    ticket: int


class Done(_Message, frozen=True):
    """Followed by the encoded outputs of the rows that have no error."""

    ticket: int
    errors: list[RowError]
    truncated: list[int]


class Returned(_Message, frozen=True):
    ticket: int


class Failed(_Message, frozen=True):
    ticket: int | None
    """None if it is the model's loading that failed."""
    kind: str
    message: str


Message = (Load | Run | Drop | Credit | Drain) | (
    Ready | Began | Ended | Broke | Shrunk | Piece | Done | Returned | Failed
)

_LENGTHS = struct.Struct("<IQ")
_decode = msgspec.msgpack.Decoder(Message).decode


class Pipe:
    """Any thread may send, and one receives. Bodies pass through without being joined or copied."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, message: Message, body: Sequence[Buffer] = ()) -> None:
        head = msgspec.msgpack.encode(message)
        size = sum(map(len, body))
        with self._sending:
            self._socket.sendall(_LENGTHS.pack(len(head), size) + head)
            for piece in body:
                self._socket.sendall(piece)

    def receive(self) -> tuple[Message, memoryview]:
        """Raises ConnectionError once the other side has gone."""
        head, body = _LENGTHS.unpack(self._read(_LENGTHS.size))
        return _decode(self._read(head)), self._read(body)

    def is_readable(self, timeout: float) -> bool:
        return bool(self._poller.poll(timeout * 1000))

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> memoryview:
        # Unlike a bytearray, this is not zeroed first, and takes huge pages when large.
        buffer = rest = np.empty(size, np.uint8).data
        while rest:
            received = self._socket.recv_into(rest, len(rest), socket.MSG_WAITALL)
            if not received:
                raise ConnectionResetError("the other side has closed the pipe")
            rest = rest[received:]
        return buffer
