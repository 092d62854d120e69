"""Every runtime that this device offers, by itself. A worker would pass over one that fails."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from batchwell.config.settings import ModelSettings
from batchwell.kinds.accel import transfers
from batchwell.kinds.accel.graphs import Forward, Graphs
from batchwell.kinds.accel.packed import Packed
from batchwell.kinds.autotune import precision, speeds
from batchwell.kinds.autotune.tuning import STOCK
from batchwell.kinds.embed import Embedder
from batchwell.kinds.hf import pretrained
from batchwell.kinds.hf.pretrained import Tokens
from benchmarks.bench import Bench, Lines, serving
from benchmarks.verdicts import COSINE, Verdict, agreement, attempt

# Those that graphs replay, and one beyond them.
_ROWS = (1, 3, 20, 200)


def checks(bench: Bench) -> Lines:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    settings = ModelSettings(kind="embed", source=bench.source)
    embedder = Embedder(settings, bench.folder)
    embedder.load(str(device))
    model = pretrained.model("AutoModel", embedder.fetch()[0], settings, unused="pooler")
    texts = bench.texts[: max(_ROWS)]
    reference = SentenceTransformer(bench.source, device="cpu").encode(texts)

    def check(build: Callable[[], Forward], may_wait: bool) -> Verdict:
        """On two threads at once, as in a worker."""
        forward, rows = build(), embedder.prepare(texts)
        with ThreadPoolExecutor(2) as pool:
            found = list(
                pool.map(partial(embedder.outputs, forward), (rows[:n] for n in _ROWS * 2))
            )
        figure = agreement(torch.cat(found), np.vstack([reference[: len(each)] for each in found]))
        if not may_wait:  # With a number of layers, it replays no graph.
            with transfers.running(device), _refusing_to_wait(device):
                forward(Packed(rows, device), model.config.num_hidden_layers)
        return figure, gain_of(forward, rows) if isinstance(forward, Graphs) else ""

    def gain_of(graphs: Graphs, rows: list[Tokens]) -> str:
        assert graphs.captured, "it has captured no graph"
        size, layers = len(graphs.captured[-1].frame.ids), model.config.num_hidden_layers
        with transfers.running(device):
            packed = Packed(_first(rows, size * 3 // 4), device)
            replay = speeds.least_seconds(lambda _: transfers.fetch(graphs(packed)[0]))
            launch = speeds.least_seconds(lambda _: transfers.fetch(graphs(packed, layers)[0]))
        return f"largest graph {size:,} tokens: {replay * 1e3:.2f} ms, against {launch * 1e3:.2f}"

    def two_replicas() -> Verdict:
        with serving(bench.embedding("replicas = 2")) as service:
            vectors = service.client.infer(texts * 4)[-len(texts) :]
            return agreement(vectors, reference), f"on {service.device}"

    for name in ("fp32", *precision.fast_precisions(device)):
        for runtime, build in embedder.runtimes(model, name).items():
            what = f"Lowest cosine, {runtime} at {name} on {device}"
            yield attempt(what, partial(check, build, may_wait=runtime == STOCK), COSINE)
    yield attempt("Lowest cosine, two replicas", two_replicas, COSINE)


def _first(rows: list[Tokens], tokens: int) -> list[Tokens]:
    """As many as have that many tokens, and at least one."""
    return rows[: max(int((np.cumsum(list(map(len, rows))) <= tokens).sum()), 1)]


@contextmanager
def _refusing_to_wait(device: torch.device) -> Iterator[None]:
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")
