"""A peer's processes: quiet unless they fail, and gone afterwards."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from batchwell.launch import children
from benchmarks.peers.recipe import LOADED

_ROOT = Path(__file__).parents[2]
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_LOG_TAIL = 4000
_REAPING_S = 5


class Launched(NamedTuple):
    processes: list[children.Child]
    log: Path

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        children.wait_until(is_ready, self.processes)

    def wait_for_models(self, count: int) -> None:
        """A server may answer as soon as its first process can."""
        self.wait_until(lambda: self.log.read_text(errors="replace").count(LOADED) >= count)


def program(python: Path, name: str, *arguments: object) -> list[str]:
    module = f"benchmarks.peers.programs.{name}"
    return [str(python.absolute()), "-m", module, *map(str, arguments)]


@contextmanager
def launch(
    commands: Sequence[list[str]], variables: Mapping[str, str], **options: Any
) -> Iterator[Launched]:
    env = {**os.environ, **_NO_TELEMETRY, **variables, "PYTHONPATH": str(_ROOT)}
    # A folder of their own, as some leave files where they run.
    with tempfile.TemporaryDirectory(prefix="peer-") as folder:
        launched = Launched([], Path(folder, "log"))
        try:
            with launched.log.open("ab") as log:
                options = {"env": env, "cwd": folder, "stdout": log, "stderr": log} | options
                for command in commands:
                    launched.processes.append(children.Child("A peer", command, **options))
            yield launched
        except Exception:
            print(launched.log.read_text(errors="replace")[-_LOG_TAIL:], file=sys.stderr)
            raise
        finally:
            _stop_all(launched.processes)


def _stop_all(leaders: list[children.Child]) -> None:
    """Ray's workers, for one, leave its process group and linger after it."""
    running = [psutil.Process(leader.pid) for leader in leaders if leader.poll() is None]
    descendants = [found for leader in running for found in leader.children(recursive=True)]
    children.stop(leaders)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, _REAPING_S)
