"""A pipeline's steps as its config gives them, checked and put in order."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

import msgspec

from batchwell.errors import suggest

INPUT = "input"
"""Stands for the caller's batch."""


class Step(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    combine: Literal["mean", "vote"] | None = None
    input: str | list[str] | dict[str, str] = INPUT
    """A step's name, or NAME.COLUMN. Several become named columns."""
    params: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if (self.model is None) == (self.combine is None):
            raise ValueError("a step has either a model or a combine")
        if not self.input or (self.combine and isinstance(self.input, str)):
            raise ValueError("a step needs an input, and one that combines needs a list of them")

    @property
    def reads(self) -> list[str]:
        """The steps that it waits for."""
        return [name.partition(".")[0] for name in named(self.input).values()]


class Graph(NamedTuple):
    steps: dict[str, Step]
    """Ordered so that each step comes after those that it reads."""
    output: str | list[str]

    @classmethod
    def of(cls, given: list[str] | dict[str, Step] | None, output: str | list[str] | None) -> Self:
        steps = _of_sequence(given) if isinstance(given, list) else given
        if not steps or not any(step.model for step in steps.values()):
            raise ValueError("a pipeline needs steps, and a model among them")
        if bad := [name for name in steps if name == INPUT or "." in name]:
            raise ValueError(f"a step cannot be named {bad[0]!r}")
        reads = {name: step.reads for name, step in steps.items()}
        unread = [name for name in steps if not any(name in read for read in reads.values())]
        output = output or (unread[0] if len(unread) == 1 else unread)
        last = [name.partition(".")[0] for name in named(output).values()]
        order = in_order({INPUT: [], **reads, "its output": last}, "step")
        return cls({name: steps[name] for name in order if name in steps}, output)

    @property
    def models(self) -> list[str]:
        return sorted({step.model for step in self.steps.values() if step.model})

    @property
    def first_model(self) -> str | None:
        """The first that is given the caller's batch as it is."""
        return next((step.model for step in self.steps.values() if step.input == INPUT), None)


def named(inputs: str | list[str] | dict[str, str]) -> dict[str, str]:
    """A step's inputs, by the names that they will have as columns."""
    if isinstance(inputs, dict):
        return inputs
    return {name: name for name in ([inputs] if isinstance(inputs, str) else inputs)}


def in_order(needs: Mapping[str, Iterable[str]], what: str) -> list[str]:
    for name, needed in needs.items():
        for unknown in set(needed) - needs.keys():
            known = suggest(unknown, (each for each in needs if " " not in each))
            raise ValueError(f"{name} names an unknown {what} {unknown!r}. {known}")
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"its {what}s form a cycle: {' -> '.join(error.args[1])}") from None


def _of_sequence(models: list[str]) -> dict[str, Step]:
    steps: dict[str, Step] = {}
    last = INPUT
    for number, model in enumerate(models, 1):
        name = model.replace(".", "_")
        name = f"{name}_{number}" if name in (*steps, INPUT) else name
        steps[name], last = Step(model=model, input=last), name
    return steps
