"""Refuses options that do not go with --split, before any row is read."""

from typing import Protocol

from batchwell.errors import InputError
from batchwell.files.prompts.template import Template


class _Options(Protocol):
    @property
    def split(self) -> int | None: ...
    @property
    def overlap(self) -> int: ...
    @property
    def pool(self) -> str | None: ...
    @property
    def prompt(self) -> str | None: ...
    @property
    def by_reference(self) -> bool: ...
    @property
    def output(self) -> str: ...


def check(plan: _Options) -> None:
    if plan.split is None:
        if plan.overlap or plan.pool:
            flag = "--overlap" if plan.overlap else "--pool"
            raise InputError(f"{flag} is for passages. Give their length too, as in --split 256.")
        return
    if plan.overlap >= plan.split:
        raise InputError(f"--overlap is {plan.overlap}, and must be below --split, {plan.split}.")
    if plan.by_reference:
        raise InputError("Files are split where the job runs. For --by-reference, give --paths.")
    if plan.prompt is not None and len(names := Template.of(plan.prompt).names) > 1:
        raise InputError(
            "With --split a prompt has one place, for the passage, as in 'Summarise: {text}'. "
            f"This one has {len(names)}: {', '.join(names)}."
        )
    if plan.output.lower().endswith(".npy") and not plan.pool:
        raise InputError(
            "A .npy file cannot say which passage a vector is of. Write to .parquet or .jsonl, or "
            "give --pool mean for one vector a document."
        )
