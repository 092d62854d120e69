"""How child processes end."""

import ctypes
import os
import signal
import sys
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def die_with_parent(by: signal.Signals) -> None:
    """Have Linux send this process `by` when the thread that started it ends, even by SIGKILL."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, int(by))


def how_it_ended(returncode: int) -> str:
    if returncode >= 0:
        return f"exit status {returncode}"
    return f"signal {-returncode}, {signal.strsignal(-returncode)}"


def exit_now(status: int) -> NoReturn:
    """Leave without waiting for other threads, such as a predictor's own."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
