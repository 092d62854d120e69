"""The peers that are libraries. Each is a program that answers calls on a pipe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from benchmarks.peers.launch import launch, program
from benchmarks.peers.peer import Peer
from benchmarks.peers.recipe import Recipe


@contextmanager
def calling(name: str, python: Path, recipe: Recipe) -> Iterator[Callable[..., Any]]:
    ours, theirs = Pipe()
    command = program(python, name, theirs.fileno())
    with launch([command], recipe.variables(), pass_fds=[theirs.fileno()]) as launched, ours:
        theirs.close()

        def call(*arguments: object) -> Any:
            ours.send(arguments)
            while not ours.poll(1):
                launched.processes[0].require_running()
            return ours.recv()

        yield call


@contextmanager
def library(name: str, python: Path, recipe: Recipe) -> Iterator[Peer]:
    with calling(name, python, recipe) as call:
        yield Peer(call)
