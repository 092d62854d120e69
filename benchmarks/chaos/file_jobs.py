"""File jobs: the command, run again whenever it is stopped; an update; and a detached job."""

import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwell import BatchwellError, ConfigError, RedisUnavailableError
from batchwell.launch.children import Child
from benchmarks.chaos.judging import PATIENCE_S, Refused, compare, judge
from benchmarks.rig import CHUNK_ROWS, Rig

_ROW_S, _WINDOW = 0.003, 6 * CHUNK_ROWS
# SIGKILL, and the status with which the command says that it may work later.
_RUN_AGAIN = (-9, 5)


class FileJobs:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self.command: Child | None = None

    def run_and_update(self, rows: Any) -> Counter[str]:
        """The update drops a third of the rows, adds a third, and reverses their order."""
        first, second = rows[np.arange(len(rows)) % 3 != 1], rows[np.arange(len(rows)) % 3 != 2]
        output = self._rig.folder / f"{rows[0]}.parquet"
        return self._run(first, output) + self._run(second[::-1], output, "--update")

    def detach(self, rows: Any) -> Counter[str]:
        client, output = self._rig.client, self._rig.folder / f"{rows[0]}.parquet"
        options: Any = {"column": "n", "window": _WINDOW, "detach": True}
        try:
            id = client.run(_input(rows, output), output, "known", {"row_s": _ROW_S}, **options).id
        except (RedisUnavailableError, ConfigError):  # The second is for when no worker is up.
            raise Refused from None
        ends, committed = time.monotonic() + PATIENCE_S, 0
        while time.monotonic() < ends:
            time.sleep(0.3)
            with suppress(RedisUnavailableError):
                (report,) = (job for job in client.jobs() if job.id == id)
                if report.state == "done":
                    return _judge_file(rows, output)
                if report.state in ("failed", "cancelled"):
                    raise BatchwellError(report.error)
                if report.committed > committed:
                    ends, committed = time.monotonic() + PATIENCE_S, report.committed
        raise TimeoutError(id)

    def _run(self, rows: Any, output: Path, *flags: str) -> Counter[str]:
        words = ["run", str(_input(rows, output)), "-o", str(output), "--column=n", *flags]
        words += [f"--param=row_s={_ROW_S}", f"--window={_WINDOW}"]
        while True:
            self.command = command = self._rig.start("A file job", ["client", *words])
            try:
                status = command.wait(PATIENCE_S)
            except subprocess.TimeoutExpired:
                command.kill()
                raise TimeoutError(output) from None
            if status == 0:
                return _judge_file(rows, output)
            if status not in _RUN_AGAIN:
                raise BatchwellError(f"`batchwell run` exited with {status}.")
            if not flags and output.with_name(f"{output.name}.manifest.json").exists():
                words.append("--update")  # It may have been killed after it had finished.


def _input(rows: Any, output: Path) -> Path:
    pq.write_table(pa.table({"n": rows}), path := output.with_suffix(".in.parquet"))
    return path


def _judge_file(rows: Any, output: Path) -> Counter[str]:
    table = pq.read_table(output)
    kept = compare(rows.tolist(), table["n"].to_pylist())
    return kept + judge(rows, np.stack(table["output"].to_numpy()))
