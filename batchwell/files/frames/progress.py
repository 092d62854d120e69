"""A progress bar on standard error, if that is a terminal or a notebook's cell."""

import datetime
import sys
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from batchwell.files import figures
from batchwell.store.reports import JobReport

_FORMAT = "{percentage:3.0f}%|{bar}| {n:,} of {total:,} rows, {desc}"


def is_watched() -> bool:
    is_in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    return is_in_notebook or bool(sys.stderr and sys.stderr.isatty())


class Bar:
    """tqdm's plain bar, which a notebook shows without widgets."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._notes = 0

    def show(self, report: JobReport) -> None:
        with suppress(OSError):  # A closed terminal is no reason to stop.
            self._show(report)

    def _show(self, report: JobReport) -> None:
        # The last note of such a job is about its failed rows, which `map` reports itself.
        notes = report.notes[: -1 if report.state == "done" and report.failed else None]
        for note in notes[self._notes :]:
            tqdm.write(note, sys.stderr)
        self._notes = len(notes)
        if self._bar is None and report.has_ended and report.state != "done":
            return
        if self._bar is None:
            self._bar = tqdm(total=report.total, bar_format=_FORMAT, dynamic_ncols=True)
        self._bar.n, self._bar.total = report.done, report.total
        self._bar.set_description_str(_details(report))
        if report.has_ended:
            self._bar.close()


def _details(report: JobReport) -> str:
    counts = {"failed": report.failed, "empty": report.empty, "truncated": report.truncated}
    parts = [
        f"{figures.rate(report.rows_per_s)} rows/s",
        figures.tokens(report),
        *(f"{n:,} {what}" for what, n in counts.items() if n),
    ]
    if report.state in ("starting", "waiting"):
        parts.append(figures.waiting(report))
    elif report.state == "running" and report.rows_per_s and report.total:
        seconds = round((report.total - report.done) / report.rows_per_s)
        parts.append(f"{datetime.timedelta(seconds=seconds)} left")
    return ", ".join(filter(None, parts))
