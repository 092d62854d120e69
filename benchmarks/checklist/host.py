"""The device that the items run on, and the software around it."""

import os
import platform
from importlib import metadata
from pathlib import Path

import torch

from batchwell.launch import devices
from batchwell.system.processor import processor_name
from benchmarks.bench import Lines
from benchmarks.verdicts import Verdict, attempt

# By the driver, as for a worker. If torch cannot use the card, items fail and do not take the CPU.
DEVICE = devices.bind("gpu0").torch_name
HAS_GPU = DEVICE != "cpu"


def describe(folder: Path) -> Lines:
    import sentence_transformers  # Its first import is slow, and would count against another item.

    versions = [f"{name} {metadata.version(name)}" for name in ("transformers", "celery")]
    versions += [f"sentence-transformers {sentence_transformers.__version__}"]
    versions += [f"Python {platform.python_version()}"]
    yield "Software", f"torch {torch.__version__}", "", ", ".join(versions)
    yield attempt("Device", _device)


def _device() -> Verdict:
    assert HAS_GPU or not torch.cuda.is_available(), "torch sees a GPU, but NVML does not"
    name = torch.cuda.get_device_name() if HAS_GPU else "no GPU, so this is a rehearsal"
    return name, f"{os.cpu_count()} cores of {processor_name()}"
