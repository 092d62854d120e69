"""Predictors whose rows finish alone. A row says what it is to do."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from batchwell import InputError, Predictor
from batchwell.system import progress


class Rows(Predictor):
    """A row ["gate", path] stays in flight until that file exists."""

    example = "warm"

    async def load(self, device):
        self._loop, self._in_flight = asyncio.get_running_loop(), 0

    async def predict_row(self, row, log=None, sleep=0.0):
        assert asyncio.get_running_loop() is self._loop
        self._in_flight += 1
        seen = {"row": row, "beside": self._in_flight, "pid": os.getpid(), "at": time.time()}
        try:
            _note(log, ["began", row])
            await asyncio.sleep(sleep)
            await _obey(row)
            return seen
        except asyncio.CancelledError:
            _note(log, ["stopped", row])
            raise
        finally:
            self._in_flight -= 1


def _note(log, event):
    if log:
        with Path(log).open("a") as file:
            print(json.dumps([event]), file=file)


async def _obey(row):
    match row:
        case ["gate" | "away" as kind, path]:
            while not Path(path).exists():
                progress.report("The server is away." if kind == "away" else None)
                await asyncio.sleep(0.01)
        case "raise":
            raise ValueError("no such row")
        case "refuse":
            raise InputError("this row is too long")
        case "cancel itself":
            raise asyncio.CancelledError
        case "exit":
            sys.exit(3)
        case "hang":
            await asyncio.sleep(600)
        case "block":
            time.sleep(600)
        case "segfault":
            os.kill(os.getpid(), 11)


class Doubles(Predictor):
    def prepare(self, batch):
        return {"x": np.asarray(batch["x"]) * 2}

    async def predict_row(self, row):
        return await asyncio.to_thread(np.full, 3, row["x"])


class Stamps(Predictor):
    def predict(self, batch):
        if "exit" in batch:
            sys.exit(3)
        return [{"at": time.time()} for _ in batch]
