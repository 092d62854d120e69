"""What a model is doing while it loads, for whoever is waiting for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[[str], object]] = []


def announce(stage: str) -> None:
    """`stage` is a few words for people, such as "timing the runtimes"."""
    for listener in _listeners:
        listener(stage)


@contextmanager
def listening(listener: Callable[[str], object]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
