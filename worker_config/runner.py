"""What runs work on a worker: the `Runner` protocol, what it is handed, and what it returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

from batchwell.config.settings import ModelSettings
from batchwell.data.failures import RowError
from batchwell.data.wire import Buffer
from batchwell.data.work import WorkKind
from batchwell.errors import ModelLoadError
from batchwell.store.pins import Pin
from batchwell.store.records import Order
from batchwell.store.registry import ServedModel
from batchwell.timings import Timings

CHUNKS_PER_REPLICA = 2
"""One in the model, and one being fetched and prepared. With so few, a faster GPU takes more."""

LAST_S = 15.0
"""How long a worker that is stopping goes on with work that may not end soon: a stream, or rows
that wait for a server or for the rate limit. Then it leaves that work to another."""


class Sink(Protocol):
    def begin(self) -> None:
        """The stream starts, or starts again."""

    def put(self, pieces: Sequence[Buffer]) -> None:
        """Waits while the reader is too far behind."""


class Work(NamedTuple):
    """A request or a chunk. The worker passes its rows on without decoding them."""

    kind: WorkKind
    rows: int
    first_row: int
    params: bytes
    body: Sequence[Buffer]
    is_partial: bool
    deadline: float | None
    """By `time.monotonic`, which all processes on a host share."""
    check: Callable[[], object]
    """Called now and then while the work waits. It raises if the work is no longer wanted."""
    begin: Callable[[], object]
    """Called whenever a model starts on some of its rows. It does not block."""
    owner: str | None = None
    """For a chunk: the job whose pins it uses."""
    pin: Pin | None = None
    sink: Sink | None = None
    """Where a stream's pieces go."""
    sent: float | None = None
    """When it was sent, by `time.monotonic`. None if its message does not say."""
    on_all_begun: Callable[[], object] = lambda: None
    """Called if it has no row left to start, so that other work should be fetched behind it."""


class Outputs(NamedTuple):
    body: Buffer
    errors: list[RowError]
    truncated: list[int]
    started: float | None = None
    """When the model began on it, by `time.monotonic`. None if no row got so far."""
    model_s: float = 0.0
    steps: Sequence[Timings] = ()
    """From a pipeline: the timings of its steps, in place of `started` and `model_s`."""


class Requeue(Exception):
    """This worker will not run the work. Its message goes back to its queue, for another."""


class Prefetch(NamedTuple):
    """The worker holds up to so many messages from these queues, apart from all others."""

    queues: list[str]
    messages: int
    at_once: int = 1
    """How many it takes in one trip to Redis."""

    @classmethod
    def of_requests(cls, *queues: str) -> Self:
        """Many are held, so that they can merge into micro-batches."""
        return cls(list(queues), 128, 32)


class Runner(Protocol):
    """One version of one model on this worker. The defaults suit a runner that loads nothing."""

    settings: ModelSettings
    processes: int = 0
    """Its predictor processes, among which the worker divides its cores."""

    @property
    def status(self) -> "Status": ...

    def run(self, work: Work, threads: int | None) -> Outputs:
        """Block until the work is done. Many threads call it at once."""

    def report(self) -> ServedModel: ...

    def prefetches(self, own_queue: str) -> list[Prefetch]: ...

    def takes(self, order: Order) -> bool:
        """If not, the request is routed again."""
        return True

    def start(self) -> None:
        """Begin to load."""
        return

    def drain(self) -> None:
        """Finish the work that has begun, and requeue the rest."""

    def stop(self) -> None:
        """End at once."""
        return


class Status(NamedTuple):
    revisions: list[str]
    """One for each replica, and empty text until it has loaded. They differ only if a replica was
    restarted after its files had changed."""
    is_ready: bool = True
    """Whether any replica can take work."""
    is_loaded: bool = True
    """Whether every replica can."""
    load_error: ModelLoadError | None = None
    is_busy: bool = False
    wait_s: float = 0.0
    """How long a new request would wait."""
    example: bytes | None = None

    @property
    def revision(self) -> str | None:
        return self.revisions[0] or None
