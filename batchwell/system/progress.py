"""Lets a long call of a model say that it is getting on, so that it is not taken for a hang."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str | None], None]] = ContextVar("listener", default=lambda _: None)
"""Set by the thread or the task that makes the call."""


def report(waiting: str | None = None) -> None:
    """Start the call's `timeout_s` again. It raises if nobody wants the call's outputs any more.

    `waiting` is a sentence that tells people why the call cannot go on. It stands until the call
    reports again or ends.
    """
    listener.get()(waiting)
