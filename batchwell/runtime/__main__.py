"""A predictor process: `python -m batchwell.runtime <socket's file descriptor>`."""

import faulthandler
import gc
import os
import signal
import socket
import sys

from batchwell.errors import BatchwellError
from batchwell.runtime import tracebacks
from batchwell.runtime.engine import Engine
from batchwell.runtime.model import LoadedModel, describe
from batchwell.runtime.protocol import (
    Credit,
    Drain,
    Drop,
    Grant,
    Load,
    LoadFailed,
    Loading,
    Pipe,
    Run,
)
from batchwell.runtime.row_engine import RowEngine
from batchwell.system import stages
from batchwell.system.processes import die_with_parent, exit_now, reuse_freed_memory, supervised
from batchwell.system.threads import Essential


def main() -> None:
    supervised.set()
    _leave_stopping_to_the_worker()
    if "OMP_WAIT_POLICY" not in os.environ:
        # OpenMP's threads spin this long for their next operator. At the default, which is thirty
        # times as long, they keep a core from the worker that is passing the answer on.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    faulthandler.enable(all_threads=False)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    # The worker learns of a crash when this socket closes, so no forked helper may hold it open.
    os.register_at_fork(after_in_child=connection.close)
    pipe = Pipe(connection)
    load, _ = pipe.receive()
    assert isinstance(load, Load)
    try:
        with stages.listening(lambda stage: pipe.send(Loading(stage))):
            model = _loaded(load)
    except BaseException as error:
        traceback = None if isinstance(error, BatchwellError) else tracebacks.whole(error)
        pipe.send(LoadFailed(describe(error), traceback))
        exit_now(1)
    engine = (RowEngine if model.slots else Engine)(model, pipe)
    pipe.send(model.ready())
    Essential(_receive, pipe, engine).start()
    Essential(engine.run).run()  # On the main thread, where the model was loaded.


def _loaded(load: Load) -> LoadedModel:
    """Freeze what loading made: each garbage collection would otherwise walk all of torch."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    model = LoadedModel(load)
    model.warm()
    gc.collect()
    gc.freeze()
    gc.set_threshold(*usual)
    reuse_freed_memory()
    return model


def _receive(pipe: Pipe, engine: Engine) -> None:
    try:
        while True:
            match pipe.receive():
                case Run() as run, body:
                    engine.accept(run, body)
                case Drop(ticket), _:
                    engine.queue.drop(ticket)
                case Credit(ticket, weight), _:
                    engine.queue.credit(ticket, weight)
                case Grant(), _:
                    engine.rate_limit.grant()
                case Drain(), _:
                    engine.queue.drain()
    except ConnectionError:
        exit_now(0)


def _leave_stopping_to_the_worker() -> None:
    die_with_parent(signal.SIGKILL)
    # systemd sends SIGTERM to every process at once, while the worker still has work to finish.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


if __name__ == "__main__":
    main()
