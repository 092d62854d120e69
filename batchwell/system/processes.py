"""What child processes ask of the system, and how they end."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_prctl = getattr(_libc, "prctl", None)

_T = TypeVar("_T")

supervised = threading.Event()
"""Set in a predictor process: if it exits, its worker starts another and reruns its work."""


class PerProcess(Generic[_T]):
    """A value made on first use. A forked child makes its own, and leaves its parent's alone."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make
        self._by_pid: dict[int, _T] = {}

    def get(self) -> _T:
        # No lock, which a fork could inherit while it was held. Of two threads, the first wins.
        pid = os.getpid()
        return (
            self._by_pid[pid] if pid in self._by_pid else self._by_pid.setdefault(pid, self._make())
        )

    def pop(self) -> _T | None:
        return self._by_pid.pop(os.getpid(), None)


def die_with_parent(by: signal.Signals) -> None:
    """Have Linux send this process `by` when the thread that started it ends, even by SIGKILL."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, int(by))


def reuse_freed_memory() -> None:
    """Stop glibc returning freed tensors to the system, which makes the next call page-fault."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**27)


def how_it_ended(returncode: int) -> str:
    if returncode >= 0:
        return f"exit status {returncode}"
    return f"signal {-returncode}, {signal.strsignal(-returncode)}"


def exit_now(status: int) -> NoReturn:
    """Leave without waiting for other threads, such as a predictor's own."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
