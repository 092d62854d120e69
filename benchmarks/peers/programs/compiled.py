"""The model in OpenVINO and ONNX Runtime, quantised as their guides say, with no server."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.peers.programs import pipe
from benchmarks.peers.recipe import Recipe, cores

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then sends nothing.

_BATCHES = (4, 8, 16, 32)
_NAMES = ["input_ids", "attention_mask"]

Inputs = dict[str, np.ndarray]
Run = Callable[[Inputs], np.ndarray]


class _Whole(torch.nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        return self.encoder(features)["sentence_embedding"]


class Runtimes:
    """Each core runs a batch of its own, of rows that are about equally long."""

    def __init__(self, source: str) -> None:
        self._encoder = SentenceTransformer(source, device="cpu")
        self._pool = ThreadPoolExecutor(cores())
        self._jobs: dict[str, Callable[[list[str]], np.ndarray]] = {}

    def __call__(self, name: str | None, texts: list[str]) -> object:
        """With no name, it calibrates and tunes each runtime on the texts, and names them."""
        if name:
            return self._jobs[name](texts)
        for runtime, run in self._built(self._batches(texts, 2)[1]).items():
            size = min(_BATCHES, key=partial(self._seconds, run, texts))
            self._jobs[f"{runtime}, batches of {size}"] = partial(self._job, run, size)
        return list(self._jobs)

    def _built(self, sample: list[Inputs]) -> dict[str, Run]:
        import nncf
        import onnxruntime
        import openvino
        from onnxruntime.quantization import quantize_dynamic

        example = tuple(torch.from_numpy(sample[0][name]) for name in _NAMES)
        example[1][-1, -1] = 0  # With no padding, the trace would leave the mask out.
        axes = {name: {0: "rows", 1: "tokens"} for name in _NAMES}
        whole, file, small = _Whole(self._encoder).eval(), "model.onnx", "int8.onnx"
        torch.onnx.export(whole, example, file, input_names=_NAMES, dynamic_axes=axes, dynamo=False)
        quantize_dynamic(Path(file), Path(small), per_channel=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session, core = onnxruntime.InferenceSession(small, options), openvino.Core()
        quantized = nncf.quantize(
            core.read_model(file), nncf.Dataset(sample), model_type=nncf.ModelType.TRANSFORMER
        )

        def in_openvino(model: Any) -> Run:
            """It takes 16 bits by itself where the processor has them."""
            compiled = core.compile_model(model, "CPU", {"NUM_STREAMS": cores()})
            request = cache(lambda thread: compiled.create_infer_request())
            return lambda inputs: request(threading.get_ident()).infer(inputs)[0]

        usual = core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        return {
            f"OpenVINO {usual}": in_openvino(core.read_model(file)),
            "OpenVINO int8": in_openvino(quantized),
            "ONNX Runtime int8": lambda inputs: session.run(None, inputs)[0],
        }

    def _batches(self, texts: list[str], size: int) -> tuple[np.ndarray, list[Inputs]]:
        limit = self._encoder.max_seq_length
        rows = self._encoder.tokenizer(texts, truncation=True, max_length=limit)["input_ids"]
        order, batches = np.argsort([-len(row) for row in rows]), []
        for start in range(0, len(order), size):
            part = [rows[at] for at in order[start : start + size]]
            mask = np.arange(len(part[0])) < np.array([[len(row)] for row in part])
            ids = np.full(mask.shape, self._encoder.tokenizer.pad_token_id)
            ids[mask] = np.concatenate(part)
            batches.append(dict(zip(_NAMES, (ids, mask.astype(np.int64)), strict=True)))
        return order, batches

    def _job(self, run: Run, size: int, texts: list[str]) -> np.ndarray:
        order, batches = self._batches(texts, size)
        return np.concatenate(list(self._pool.map(run, batches)))[np.argsort(order)]

    def _seconds(self, run: Run, texts: list[str], size: int) -> float:
        self._job(run, size, texts)  # Kernels are compiled for each new shape.
        started = time.perf_counter()
        self._job(run, size, texts)
        return time.perf_counter() - started


if __name__ == "__main__":
    pipe.answer(Runtimes(Recipe.inherited().source))
