"""sentence-transformers, run as a recipe says."""

import os
from functools import cache
from typing import Any

import numpy as np

from benchmarks.peers.recipe import DTYPES, LOADED, Recipe


def load(recipe: Recipe) -> Any:
    threads = recipe.threads if recipe.is_best else None
    return _model(recipe.source, recipe.device, recipe.precision, recipe.onnx_file, threads)


def encode(recipe: Recipe, texts: list[str], batch: int | None = None) -> np.ndarray:
    vectors = load(recipe).encode(
        texts, batch_size=batch or recipe.job_batch, show_progress_bar=False
    )
    return vectors.astype(np.float32, copy=False)


def encode_requests(recipe: Recipe, requests: list[list[str]]) -> list[bytes]:
    """A server's batch in one call, so that its rows are sorted together."""
    texts = [text for request in requests for text in request]
    size = recipe.group_batch if len(texts) == len(requests) else recipe.job_batch
    ends = np.cumsum([len(request) for request in requests])
    return [part.tobytes() for part in np.split(encode(recipe, texts, size), ends[:-1])]


@cache
def _model(
    source: str, device: str, precision: str, onnx_file: str | None, threads: int | None
) -> Any:
    # Here, as they take seconds, and a server's front end has no use for them.
    import torch
    from sentence_transformers import SentenceTransformer

    if threads:
        torch.set_num_threads(threads)
    if onnx_file:
        options = _onnx_options(onnx_file, device, threads)
        model = SentenceTransformer(source, device=device, backend="onnx", model_kwargs=options)
    else:
        model = SentenceTransformer(source, device=device).to(getattr(torch, DTYPES[precision]))
    os.write(2, f"{LOADED}\n".encode())
    return model


def onnx_provider(device: str) -> str:
    return "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"


def _onnx_options(file: str, device: str, threads: int | None) -> dict[str, Any]:
    import onnxruntime

    session = onnxruntime.SessionOptions()
    session.intra_op_num_threads = threads or 0
    return {"file_name": file, "provider": onnx_provider(device), "session_options": session}
