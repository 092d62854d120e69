"""`batchwell run` on three rows, against a plain script: `python -m benchmarks.start`."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from batchwell.config.settings import DEFAULT_SOURCE
from benchmarks.bench import print_table, race, spread

_TEXTS = ["A first sentence.", "A second one, a little longer.", "And a third."]
_SCRIPT = f"""
from sentence_transformers import SentenceTransformer
SentenceTransformer({DEFAULT_SOURCE!r}).encode({_TEXTS!r})
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start")
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    ours = [sys.executable, "-m", "client", "run", "in.txt", "-o", "out.parquet", "--overwrite"]
    commands = {
        "Batchwell": [*ours, "--private", "--model", DEFAULT_SOURCE],
        "sentence-transformers": [sys.executable, "-c", _SCRIPT],
    }
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        Path(folder, "in.txt").write_text("\n".join(_TEXTS))
        run = partial(subprocess.run, cwd=folder, capture_output=True, check=True)
        runners = {name: partial(run, command) for name, command in commands.items()}
        race(runners, 1)  # The model is downloaded, and its runtimes timed.
        seconds = race(runners, rounds)
    longer = [ours - theirs for ours, theirs in zip(*seconds.values(), strict=True)]
    detail = ", ".join(f"{name} {spread(each)} s" for name, each in seconds.items())
    print_table([("Seconds longer, on three rows", spread(longer), "<= 3", detail)])


if __name__ == "__main__":
    main()
