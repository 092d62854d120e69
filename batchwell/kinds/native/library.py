"""Compiles the kernels. It takes about a second, so nothing is kept that could be out of date."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from batchwell.kinds.autotune.precision import processor_has

_SOURCES = sorted(Path(__file__).parent.glob("*.c"))
# Without -fno-strict-aliasing a multiply could not read floats and codes alike, as 32-bit words.
_FLAGS = ("-O3", "-fno-strict-aliasing", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
_TARGET = "-march=native"
_LONGEST_S = 60


def can_compile() -> bool:
    return processor_has("avx2") and bool(shutil.which("gcc"))


def kernels() -> ctypes.CDLL:
    """A call releases the GIL. OpenMP's threads are torch's own, as it has loaded that library."""
    if isinstance(found := _compiled(), str):
        raise RuntimeError(found)
    return found


@cache
def _compiled() -> ctypes.CDLL | str:
    """The library, or why there is none: the tuner asks several times, and a hung gcc is slow."""
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        file = f"{folder}/kernels.so"
        command = ["gcc", *_FLAGS, _TARGET, "-o", file, *map(str, _SOURCES), "-lm"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_LONGEST_S)
        except subprocess.TimeoutExpired:
            return f"gcc did not finish in {_LONGEST_S} s."
        if done.returncode:
            return f"gcc failed: {' '.join(done.stderr.split())}"
        try:
            return ctypes.CDLL(file)
        except OSError as error:
            return f"{error}. If that folder is mounted noexec, set TMPDIR to another."
