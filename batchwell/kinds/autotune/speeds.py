"""Times a model, and keeps the figures on disk so that later starts need not.

<cache>/speeds/<digest>.json    {"a comparison": {"what was run": tokens a second}}
    The digest is of the hardware, the software and the model's shapes. Any file may be deleted.
"""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
import torch
import transformers
from filelock import lock_descriptor

from batchwell import __version__
from batchwell.config import environment
from batchwell.system import stages
from batchwell.system.processor import processor_name

Speeds = dict[str, float]
"""Speeds from one sitting, as the machine's load varies. A run that failed has 0."""

_MOST_TURNS, _ENOUGH_S = 10, 0.15


def least_seconds(run: Callable[[int], object], is_cpu: bool = False) -> float:
    """The fastest of a few calls of `run(turn)`, since other load can only slow a call down."""
    clock = time.thread_time if is_cpu else time.perf_counter  # Other models may be loading.
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < _MOST_TURNS and sum(seconds[1:]) < _ENOUGH_S):
        started = clock()
        run(len(seconds))
        seconds.append(clock() - started)
    return min(seconds)


class SpeedCache:
    """One model's speeds on one device."""

    def __init__(self, model: Any, device: torch.device, variant: str = "") -> None:
        self._path = environment.cache() / "speeds" / f"{_digest(model, device)}{variant}.json"
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "") if device.type == "cuda" else ""
        self._lock = self._path.with_name(f"{device.type}{card.replace('/', '-')}.lock")

    def recall(
        self, comparison: str, measure: Callable[[], Speeds], works: Callable[[str], bool]
    ) -> Speeds:
        """Processes take turns to measure on a device, so replicas choose alike.

        A fault may pass, so each run that failed is tried again. If one `works`, all are measured.
        """
        if (found := self._read().get(comparison)) and all(found.values()):
            return found
        with ExitStack() as stack:
            with suppress(OSError):  # With a cache that cannot be written, every start measures.
                self._path.parent.mkdir(parents=True, exist_ok=True)
                lock_descriptor(stack.enter_context(self._lock.open("w")).fileno())
            found = self._read().get(comparison)
            if not found or any(works(run) for run, speed in found.items() if not speed):
                stages.announce("timing the runtimes, on this first start only")
                found = measure()
                with suppress(OSError):
                    known = msgspec.json.encode(self._read() | {comparison: found})
                    self._path.write_bytes(msgspec.json.format(known))
        return found

    def _read(self) -> dict[str, Speeds]:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=dict[str, Speeds])
        return {}


def _digest(model: Any, device: torch.device) -> str:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    hardware = (card, processor_name(), torch.backends.cpu.get_cpu_capability(), os.cpu_count())
    software = (__version__, torch.__version__, transformers.__version__, torch.get_num_threads())
    shapes = (type(model).__name__, [weights.shape for weights in model.parameters()])
    return hashlib.sha256(repr((hardware, software, shapes)).encode()).hexdigest()[:24]
