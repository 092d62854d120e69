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


def can_compile() -> bool:
    return processor_has("avx2") and bool(shutil.which("gcc"))


@cache
def kernels() -> ctypes.CDLL:
    """A call releases the GIL. OpenMP's threads are torch's own, as it has loaded that library."""
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        file = f"{folder}/kernels.so"
        command = ["gcc", *_FLAGS, _TARGET, "-o", file, *map(str, _SOURCES), "-lm"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"gcc failed: {' '.join(done.stderr.split())}")
        return ctypes.CDLL(file)
