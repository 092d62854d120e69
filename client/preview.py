"""A file job's first few results, so that its user sees at once what the model made."""

import json
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.table import Column, Table

from client.terminal import printable

if TYPE_CHECKING:
    from batchwell.files.inflight.outcome import Exchange, Outcome
    from batchwell.files.plan import Plan

_ROWS, _ITEMS = 3, 4
_INPUT_CHARACTERS, _OUTPUT_CHARACTERS = 40, 120
_TRIAL_ROWS, _TRIAL_CHARACTERS = 20, 4000


class Preview:
    def __init__(self, most_rows: int = _ROWS) -> None:
        self._most_rows = most_rows
        self._rows: list[tuple[str, str]] = []

    def add(self, done: "Outcome") -> None:
        for input, output in done.first_results(self._most_rows - len(self._rows)):
            self._rows.append(
                (_line(input or "", _INPUT_CHARACTERS), _line(_brief(output), _OUTPUT_CHARACTERS))
            )

    def table(self) -> Table | None:
        table = Table(Column("Input", no_wrap=True), "Output", box=None, pad_edge=False)
        for row in self._rows:
            table.add_row(*row)
        return table if self._rows else None


class Trial:
    """A prompt on a few rows. Each is shown in full: what the model read, and what it answered."""

    def __init__(self, plan: "Plan") -> None:
        self._shows_json = plan.schema is not None
        self._blocks = [] if plan.system is None else [_block("System", plan.system)]
        self.has_rows = False

    @staticmethod
    def suits(plan: "Plan") -> bool:
        return plan.asks and plan.limit is not None and plan.limit <= _TRIAL_ROWS

    def add(self, done: "Outcome") -> None:
        self._blocks += ["\n".join(self._lines(each)) for each in done.exchanges()]
        self.has_rows = True

    def __str__(self) -> str:
        return "\n\n".join(self._blocks) + "\n"

    def _lines(self, each: "Exchange") -> Iterator[str]:
        yield f"Row {each.row}" + " is empty." * (each.input is None and not each.failure)
        if each.input is not None:
            yield _block("Prompt", str(each.input))
        if each.failure:
            if each.failure.answer is not None:
                yield _block("Answer", each.failure.answer)
            yield _block("Failed", each.failure.cause)
        elif each.input is not None and self._shows_json:
            yield _block("Answer", json.dumps(each.output, ensure_ascii=False, default=str))
        elif each.input is not None:
            yield _block("Answer", _brief(each.output))


def _block(label: str, text: str) -> str:
    """Every line is indented, so that no text can pass for another row's."""
    if (beyond := len(text) - _TRIAL_CHARACTERS) > 0:
        half = _TRIAL_CHARACTERS // 2
        text = f"{text[:half]}\n[{beyond:,} characters are not shown]\n{text[-half:]}"
    lines = textwrap.indent(printable(text), " " * (len(label) + 4))
    return f"  {label}: {lines.removeprefix(' ' * (len(label) + 4))}"


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_brief(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        rest = [f"... {len(value):,} in all"] * (len(value) > _ITEMS)
        return "[" + ", ".join([*map(_brief, value[:_ITEMS]), *rest]) + "]"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    return f"{value:.4g}" if isinstance(value, float) and abs(value) < 1000 else str(value)


def _line(text: str, most: int) -> str:
    return printable(" ".join(text[:most].split())) + "..." * (len(text) > most)
