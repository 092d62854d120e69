"""The program's end of `over_pipe`."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection


def answer(function: Callable[..., object]) -> None:
    """Until the caller hangs up."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    # By way of an exit, so that a pool or a cluster is shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Connection(descriptor) as caller, suppress(EOFError):
        while True:
            caller.send(function(*caller.recv()))
