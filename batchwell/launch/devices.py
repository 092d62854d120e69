"""Which device a queue's name means on this host. It asks NVML, as torch would start CUDA."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pynvml

from batchwell.config import environment
from batchwell.errors import ConfigError
from batchwell.store.registry import Memory
from batchwell.system.processor import processor_name

VISIBLE = "CUDA_VISIBLE_DEVICES"


class Gpu(NamedTuple):
    number: int
    uuid: str
    name: str
    fault: str | None = None
    """Why the driver cannot reach it, as when it has fallen off the bus."""


@dataclass(frozen=True)
class Device:
    label: str
    """For people: "cuda:1" is the second card that this worker was allowed to see."""
    name: str
    variables: dict[str, str] = field(default_factory=dict)
    """Environment variables that make a predictor process see this device alone."""
    uuid: str | None = None

    @property
    def torch_name(self) -> str:
        return "cuda:0" if self.label.startswith("cuda") else "cpu"


class MemoryGauge:
    """Asks the driver once a second at most. A card that will not say has no reading."""

    def __init__(self, device: Device) -> None:
        self._uuid, self._asked = device.uuid, float("-inf")
        self._handle: Any = None
        self._reading: Memory | None = None

    def read(self) -> Memory | None:
        if self._uuid and time.monotonic() - self._asked > 1:
            self._asked = time.monotonic()
            try:
                if self._handle is None:
                    pynvml.nvmlInit()
                    self._handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
                found = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
                self._reading = Memory(found.used, found.total)
            except pynvml.NVMLError:
                self._reading = None
        return self._reading


def is_device_queue(queue: str) -> bool:
    return re.fullmatch(r"cpu|gpu\d+", queue) is not None


def installed_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
        try:
            return list(map(_gpu, range(pynvml.nvmlDeviceGetCount())))
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:
        # Falling back to the CPU would hide a broken driver behind a slow worker.
        raise ConfigError(
            f"NVIDIA's driver does not answer: {error}. Check `nvidia-smi`, "
            "or set BATCHWELL_DEVICE=cpu."
        ) from None


def newest_cuda() -> tuple[int, int]:
    """The newest release of CUDA that the driver supports. Ask only on a host with a GPU."""
    pynvml.nvmlInit()
    try:
        version = pynvml.nvmlSystemGetCudaDriverVersion()
    finally:
        pynvml.nvmlShutdown()
    return version // 1000, version % 1000 // 10


def _gpu(number: int) -> Gpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(number)
        return Gpu(number, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle))
    except pynvml.NVMLError as error:
        return Gpu(number, "", "", str(error))


def visible_entries(gpus: list[Gpu], variables: Mapping[str, str] = os.environ) -> list[str]:
    """What `gpu0`, `gpu1` and so on stand for, in CUDA's own notation."""
    if VISIBLE not in variables:
        return [str(gpu.number) for gpu in gpus]
    entries = []
    for entry in map(str.strip, variables[VISIBLE].split(",")):
        if not re.fullmatch(r"\d+|(GPU|MIG)-.+", entry):
            break  # As CUDA does: "-1" hides itself and all that follows.
        entries.append(entry)
    return entries


def fault_of(queue: str) -> str | None:
    """Why a worker on this queue could not use its device."""
    try:
        bind(queue)
    except ConfigError as error:
        return str(error)
    return None


def bind(queue: str) -> Device:
    wanted = environment.variable("DEVICE")
    if wanted and not re.fullmatch(r"cpu|cuda(:\d+)?", wanted):
        raise ConfigError(f'BATCHWELL_DEVICE must be "cpu" or like "cuda:0", not {wanted!r}.')
    if (wanted or queue) == "cpu":
        return _cpu("")
    index = int(re.sub(r"\D", "", wanted or queue) or 0)
    return choose(index, installed_gpus(), os.environ, insist=bool(wanted))


def choose(index: int, gpus: list[Gpu], variables: Mapping[str, str], insist: bool) -> Device:
    entries = visible_entries(gpus, variables)
    if not (gpus and entries):
        if insist:
            raise ConfigError("BATCHWELL_DEVICE asks for a GPU, but none is visible here.")
        # A predictor that drives some other kind of card still learns which one is its own.
        return _cpu(entries[index] if index < len(entries) else "")
    if index >= len(entries):
        raise ConfigError(
            f"There is no GPU {index}: this worker sees {len(entries)}, numbered from 0. "
            "In a container that is given one card, set BATCHWELL_DEVICE=cuda:0."
        )
    entry = entries[index]
    named = (gpu for gpu in gpus if entry == str(gpu.number) or gpu.uuid.startswith(entry))
    gpu = next(named, Gpu(index, entry, "a MIG slice") if entry.startswith("MIG-") else None)
    if gpu is None:
        raise ConfigError(f"{VISIBLE} names {entry}, but `nvidia-smi -L` lists no such GPU.")
    if gpu.fault:
        raise ConfigError(
            f"NVIDIA's driver cannot reach GPU {gpu.number}: {gpu.fault}. Check `nvidia-smi`. "
            "Workers on the other cards can start."
        )
    if any(each.fault for each in gpus):
        entry = gpu.uuid  # CUDA may leave a lost card out when it counts.
    # CUDA counts the fastest card first unless told to count as nvidia-smi does.
    order = variables.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return Device(f"cuda:{index}", gpu.name, {VISIBLE: entry, "CUDA_DEVICE_ORDER": order}, gpu.uuid)


def _cpu(visible: str) -> Device:
    return Device("cpu", processor_name(), {VISIBLE: visible})
