"""Small real predictors that report what they see, or misbehave on request."""

import ctypes
import itertools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from batchwell import InputError, Predictor


def wait_at(gate):
    Path(gate).with_suffix(".reached").touch()
    while not Path(gate).exists():
        time.sleep(0.01)


class Echo(Predictor):
    def predict(self, batch):
        return batch


class Scaled(Predictor):
    example = np.zeros(2)

    def __init__(self, scale):
        self.scale = scale
        self.stream = object()  # As a CUDA stream would be, which is no hook.

    def predict(self, batch, offset=0):
        return np.asarray(batch) * self.scale + offset


class TooLong(InputError):
    pass


class OddShape(ValueError):
    pass


class ApiKeyError(RuntimeError):
    pass


class Probe(Predictor):
    def __init__(self, load_gate=None):
        self._load_gate = load_gate
        self._calls = itertools.count()

    def load(self, device):
        self._device = device
        if self._load_gate:
            wait_at(self._load_gate)

    def predict(self, batch, gate=None, sleep=0.0, returns=None, label=None, log=None):
        if log:
            with Path(log).open("a") as calls:
                print(json.dumps(batch), file=calls)
        if gate:
            wait_at(gate)
        time.sleep(sleep + len(batch) * float(os.environ.get("PROBE_ROW_S", 0)))
        for row in batch:
            _misbehave(row)
        if returns:
            return {"too few": batch[1:], "none": None, "objects": [object() for _ in batch]}[
                returns
            ]
        torch = sys.modules.get("torch")
        seen = {
            "call": next(self._calls),
            "size": len(batch),
            "label": label,
            "pid": os.getpid(),
            "tag": os.environ.get("PROBE_TAG"),
            "device": self._device,
            "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "threads": torch and torch.get_num_threads(),
        }
        return [seen | {"row": row} for row in batch]


def _misbehave(row):
    match row:
        case "raise":
            raise ValueError("cannot read a secret row")
        case "refuse":
            raise TooLong("this row is too long")
        case "odd shape":
            raise OddShape
        case "no key":
            raise ApiKeyError
        case ["quote", text]:
            raise RuntimeError(f"cannot read {text[:40]!r}")
        case ["say", *words]:
            raise RuntimeError(" ".join(words))
        case "segfault":
            os.kill(os.getpid(), 11)
        case "oom-kill":
            os.kill(os.getpid(), 9)
        case "hang":
            ctypes.PyDLL(None).sleep(600)  # In native code that keeps the GIL.


class Prepares(Probe):
    """Misbehaves in `prepare`, as an image decoder might."""

    def prepare(self, batch):
        for row in batch:
            _misbehave(row)
        return batch


class SlowToLoad(Probe):
    def load(self, device):
        super().load(device)
        if Path("slow").exists():
            time.sleep(5)  # Celery would kill a process of its own pool after 4 s.
            wait_at("loaded")
        assert not Path("unloadable").exists(), "the weights have gone"


class Card(Probe):
    """Raises torch's own errors, as a GPU with room for five rows would."""

    is_broken = False

    def load(self, device):
        import torch

        super().load(device)
        self._torch = torch

    def predict(self, batch, log=None):
        outputs = super().predict(batch, log=log)
        self.is_broken |= "assert" in batch
        if self.is_broken:
            raise self._torch.AcceleratorError("CUDA error: device-side assert triggered")
        if len(batch) > 5 or "huge" in batch:
            raise self._torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return outputs


class TorchProbe(Probe):
    def load(self, device):
        import torch

        super().load(device)
        # Celery's own pool processes are daemonic, and may not have children.
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4


class Padded(Probe):
    """Rows are texts, and cost their length. `prepare` waits at a gate named by a row."""

    def prepare(self, batch):
        for row in batch:
            if row.startswith("/"):
                wait_at(row)
        return [row.upper() for row in batch]

    def cost(self, row):
        return len(row)


class FailsToLoad(Echo):
    def load(self, device):
        raise FileNotFoundError("weights.bin is missing")


class DiesLoading(Echo):
    def load(self, device):
        os._exit(7)


class FailsToWarm(Probe):
    example = "raise"


class Vectors(Predictor):
    """Each text "row N" gives [N, 2N]. It keeps 20 characters, and refuses texts with "bad"."""

    def __init__(self, precision=None):
        self.precision = precision

    def is_truncated(self, row):
        return len(row) > 20

    def predict(self, batch, scale=1, row_s=0.0, log=None, gate=None):
        if any("bad" in text for text in batch):
            raise ValueError("a bad text")
        numbers = [int(text.split()[1]) for text in batch]
        if gate and max(numbers) >= 100:
            wait_at(gate)
        if log:
            with Path(log).open("a") as calls:
                print(json.dumps(numbers), file=calls)
        time.sleep(row_s * len(batch))
        return np.outer(numbers, [scale, 2 * scale]).astype(np.float32)


class HeldVectors(Vectors):
    """For a batch, whose lines have no parameters. Rows from 100 on wait for the file "open"."""

    def load(self, device):
        self.revision = Path("revision").read_text() if Path("revision").exists() else "1"

    def predict(self, batch):
        return super().predict(batch, scale=int(self.revision), log="calls", gate="open")


class Divides(Predictor):
    """It fails in two places, with messages that differ from row to row."""

    def predict(self, batch):
        pairs = list(zip(map(int, batch["a"]), map(int, batch["b"]), strict=True))
        for a, _ in pairs:
            if a < 0:
                raise ValueError(f"cannot take {'minus ' * -a}one")
        return [a // b for a, b in pairs]


class Describes(Predictor):
    def predict(self, batch):
        return [{"type": type(row).__name__, "size": len(row)} for row in batch]


class Counts(Echo):
    """Streams the numbers below each row. A negative row's stream ends in an error."""

    def stream(self, batch, log=None, pause=0.0, size=0, salted=False):
        salt = os.getpid() if salted else 0
        try:
            for number in range(max(map(abs, batch))):
                time.sleep(pause)
                if log:
                    Path(log).write_text(json.dumps(number))
                for index, row in enumerate(batch):
                    if number < abs(row):
                        yield index, bytes(size) if size else number + salt
            if min(batch) < 0:
                raise ValueError("a negative row")
        finally:
            if log:
                Path(log).with_suffix(".closed").touch()


class Unpacks(Predictor):
    """Cuts each text's UTF-16 at two units, as JavaScript would."""

    def predict(self, batch):
        return [row.encode("utf-16-le")[:4].decode("utf-16-le", "surrogatepass") for row in batch]

    def stream(self, batch):
        error = TooLong("cannot use it")
        error.row = {"text": "odd", "numpy": np.int64(0)}[batch[0]]
        raise error


class Weighted(Predictor):
    """Answers each row with the number in its weights file."""

    def __init__(self, weights=None):
        self._weights = weights

    def load(self, device):
        self._weight = int(Path(self._weights or self.source / "weight").read_text())

    def predict(self, batch, row_s=0.0, slow_while=None):
        time.sleep(0.5 if slow_while and Path(slow_while).exists() else row_s * len(batch))
        return [self._weight] * len(batch)


class Ragged(Predictor):
    """An output is as wide as the widest row beside it. A row of 3 fills a micro-batch."""

    def cost(self, row):
        return 1024 if row == 3 else 1

    def predict(self, batch):
        time.sleep(0.003)
        return np.ones((len(batch), max(batch)))


class Promotes(Echo):
    def prepare(self, batch):
        time.sleep(0.002 * len(batch))
        return np.array(batch)


class Sums(Predictor):
    example = np.zeros(2, np.float32)

    def predict(self, batch):
        return {"sum": batch.sum(1), "dtype": [batch.dtype.name] * len(batch)}


class Weighs(Describes):
    example = b"bytes"


class Quotes(Predictor):
    def predict(self, batch):
        raise ValueError(batch[0])


class Adds(Predictor):
    example = {"a": 1, "b": 2}  # noqa: RUF012

    def predict(self, batch):
        return [row["a"] + row["b"] for row in batch]


class Waits(Predictor):
    """Its service time is known."""

    example = 1

    def predict(self, batch, call_s=0.0, row_s=0.0, log=None):
        if log:
            with Path(log).open("a") as calls:
                print(json.dumps(batch), file=calls)
        time.sleep(call_s + row_s * len(batch))
        return batch
