"""How a peer runs the model. It reaches each of the peer's processes in a variable."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Self

CALLERS = 32
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
LOADED = "The model is loaded."

_VARIABLE = "PEER_RECIPE"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Recipe:
    """The defaults are sentence-transformers' own."""

    source: str
    device: str
    is_best: bool = False
    precision: str = "fp32"
    onnx_file: str | None = None
    processes: int = 1
    job_batch: int = 32
    group_batch: int = 32

    @classmethod
    def inherited(cls) -> Self:
        return cls(**json.loads(os.environ[_VARIABLE]))

    def variables(self) -> dict[str, str]:
        found = {_VARIABLE: json.dumps(asdict(self))}
        if self.is_best:
            found["OMP_NUM_THREADS"] = found["RAYON_NUM_THREADS"] = str(self.threads)
        return found

    @property
    def is_on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def threads(self) -> int:
        return cores() // self.processes

    @property
    def group(self) -> int:
        """The most requests that a server may batch. With more, one process takes them all."""
        return max(2, CALLERS // self.processes)

    @property
    def backend(self) -> str:
        if not self.onnx_file:
            return f"torch {self.precision}"
        level = self.onnx_file.removesuffix(".onnx").partition("_")[2]
        return f"ONNX {level}".strip()

    def __str__(self) -> str:
        processes = "1 process" if self.processes == 1 else f"{self.processes} processes"
        return f"{self.backend}, batches of {self.job_batch}, {processes}"
