"""A file job's first few results, so that its user sees at once what the model made."""

from typing import TYPE_CHECKING, Any

from rich.table import Column, Table

from client.terminal import printable

if TYPE_CHECKING:
    from batchwell.files.inflight.outcome import Outcome

_ROWS, _ITEMS = 3, 4
_INPUT_CHARACTERS, _OUTPUT_CHARACTERS = 40, 120


class Preview:
    def __init__(self) -> None:
        self._rows: list[tuple[str, str]] = []

    def add(self, done: "Outcome") -> None:
        for input, output in done.first_results(_ROWS - len(self._rows)):
            self._rows.append(
                (_line(input or "", _INPUT_CHARACTERS), _line(_brief(output), _OUTPUT_CHARACTERS))
            )

    def table(self) -> Table | None:
        table = Table(Column("Input", no_wrap=True), "Output", box=None, pad_edge=False)
        for row in self._rows:
            table.add_row(*row)
        return table if self._rows else None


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
