"""Lets a long call of a model say that it is getting on, so that it is not taken for a hang."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[], None]] = ContextVar("listener", default=lambda: None)
"""Set by the thread that makes the call."""


def report() -> None:
    """Start the call's `timeout_s` again. It raises if nobody wants the call's outputs any more."""
    listener.get()()
