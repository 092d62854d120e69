"""Shows a file job as it goes: a bar on a terminal, and now and then a line in a log."""

import datetime
import time
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from batchwell import JobReport
from batchwell.files import figures
from client.preview import Preview, Trial
from client.terminal import printable

_LOG_EVERY_S = 10.0


class Display:
    def __init__(self, console: Console, preview: Preview | Trial) -> None:
        self.console, self.preview = console, preview
        self._bar = Progress(
            BarColumn(None),
            TextColumn("{task.description}", markup=False, table_column=Column()),  # It may wrap.
            console=console,
            transient=True,
            expand=True,
        )
        self._line = self._bar.add_task("")
        self._logged = float("-inf")
        self.last: JobReport | None = None

    def show_loading(self, line: str) -> None:
        with suppress(OSError):
            self.console.print(printable(line), soft_wrap=True)

    def show(self, report: JobReport) -> None:
        last, self.last = self.last, report
        with suppress(OSError):  # A full log disk is no reason to stop.
            self._show(report, last)

    def _show(self, report: JobReport, last: JobReport | None) -> None:
        for note in report.notes[len(last.notes) if last else 0 :]:
            self.console.print(printable(note), soft_wrap=True)
        if report.resumed and not (last and last.resumed):
            self.console.print(f"Resuming after {report.resumed:,} rows.")
        if report.state == "starting" or report.has_ended:
            self.close()
        elif self.console.is_interactive:
            self._bar.update(
                self._line, description=line(report), completed=report.done, total=report.total
            )
            self._bar.start()
        elif time.monotonic() - self._logged >= _LOG_EVERY_S or _begins_to_wait(report, last):
            self._logged = time.monotonic()
            self.console.print(line(report))

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def _begins_to_wait(report: JobReport, last: JobReport | None) -> bool:
    return bool(report.waiting and not (last and last.waiting))


def line(report: JobReport) -> str:
    doing = {"waiting": figures.waiting(report), "writing": "writing the output"}
    parts = [
        f"{rows(report)} rows",
        f"{figures.rate(report.rows_per_s)} rows/s",
        figures.tokens(report),
        doing.get(report.state) or (time_left(report) and f"{time_left(report)} left"),
        f"{report.failed:,} failed" if report.failed else "",
    ]
    return ", ".join(filter(None, parts))


def rows(report: JobReport) -> str:
    return f"{report.done:,}" + ("" if report.total is None else f" of {report.total:,}")


def time_left(report: JobReport) -> str:
    if report.state != "running" or report.total is None or not report.rows_per_s:
        return ""
    seconds = round(max(report.total - report.done, 0) / report.rows_per_s)
    return str(datetime.timedelta(seconds=seconds))
