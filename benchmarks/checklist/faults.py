"""A worker's model really runs out of memory, and really trips a device-side assert."""

import os
import resource
from pathlib import Path
from typing import Any

import psutil
import torch

from batchwell import Predictor
from benchmarks.bench import Lines, serving
from benchmarks.checklist.host import HAS_GPU
from benchmarks.verdicts import Verdict, attempt

_ROOM, _ROW_BYTES = 2**31, 2**27
_TABLE = 100


class Fragile(Predictor):
    """Looks each row up in a table. It gives itself little memory, to leave the rest to others."""

    def load(self, device: str) -> None:
        self._table = torch.arange(_TABLE, device=device) * 2
        if self._table.is_cuda:
            torch.cuda.set_per_process_memory_fraction(_ROOM / torch.cuda.mem_get_info()[1])
        else:
            limit = psutil.Process().memory_info().data + _ROOM
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    def predict(self, batch: Any, row_bytes: int = 0, **params: Any) -> Any:
        device = self._table.device
        held = [torch.empty(row_bytes, dtype=torch.uint8, device=device) for _ in batch]
        found = self._table[torch.tensor(batch, device=device)].tolist()
        return [{"value": value, "pid": os.getpid(), "beside": len(held)} for value in found]


def faults(folder: Path) -> Lines:
    rows = list(range(64))
    with serving(f'predictor = "{__name__}:Fragile"\nchunk_rows = {len(rows)}') as service:
        infer = service.client.infer

        def full() -> Verdict:
            (first, *_) = infer(rows, timeout=60)
            found = infer(rows, params={"row_bytes": _ROW_BYTES}, timeout=60)
            assert [row["value"] for row in found] == [2 * row for row in rows], "wrong answers"
            assert {row["pid"] for row in found} == {first["pid"]}, "the process was replaced"
            before, after = first["beside"], infer(rows, timeout=60)[0]["beside"]
            assert 1 < after <= _ROOM // _ROW_BYTES < before, f"{before} rows, and then {after}"
            return "ok", f"micro-batches of {before} rows, and then of {after}"

        def broken() -> Verdict:
            before = infer([0], timeout=60)[0]["pid"]
            found = infer([1, _TABLE, 3], partial=True, timeout=120)
            assert list(found.errors) == [1], f"rows {list(found.errors)} failed"
            assert [row["value"] for row in found.outputs] == [2, 6], "wrong answers"
            # A CPU raises an ordinary error.
            is_replaced = infer([0], timeout=120)[0]["pid"] != before
            assert is_replaced == HAS_GPU, f"whether the process was replaced: {is_replaced}"
            return "ok", str(found.errors[1]).partition("\n")[0][:120]

        yield attempt("Out of memory halves the micro-batch", full)
        yield attempt("An index out of range fails one row", broken)
