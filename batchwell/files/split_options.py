"""Refuses options that do not go with --split, before any row is read."""

from typing import Protocol

from batchwell.errors import InputError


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
    if plan.prompt is not None:
        raise InputError(
            "With --split the model gets each passage by itself, and so no --prompt. Give a chat "
            "model its instructions with --system, and another with --param prefix=TEXT."
        )
    if plan.output.lower().endswith(".npy") and not plan.pool:
        raise InputError(
            "A .npy file cannot say which passage a vector is of. Write to .parquet or .jsonl, or "
            "give --pool mean for one vector a document."
        )
