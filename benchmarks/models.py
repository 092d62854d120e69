"""Real models through the service: their answers, requests beside a job, and a folder of images."""

import itertools
import json
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import transformers
from sentence_transformers import SentenceTransformer

from batchwell import Client
from benchmarks import inputs
from benchmarks.bench import Bench, Lines, lowest_cosine, race, rates, ratio, serving

_SINGLES = 300
_PIPELINE_BATCHES = (8, 32)


def accuracy(bench: Bench) -> Lines:
    encoder = SentenceTransformer(bench.source)
    reference = encoder.encode(bench.texts)
    targets = {"auto": ">= 0.999", "fp32": ">= 0.99999"}
    targets |= {"int8": ">= 0.999"} if encoder.device.type == "cpu" else {}
    for precision, target in targets.items():
        with serving(bench.embedding(f'precision = "{precision}"')) as service:
            started = time.perf_counter()
            vectors = service.client.infer(bench.texts)
            speed, choice = len(vectors) / (time.perf_counter() - started), service.served().choice
        assert choice
        detail = f"{len(vectors):,} rows at {choice.precision}, {speed:,.0f} a second"
        lowest = f"{lowest_cosine(vectors, reference):.6f}"
        yield f"Lowest cosine to sentence-transformers, `{precision}`", lowest, target, detail


def latency(bench: Bench) -> Lines:
    idle: list[float] = []
    busy: list[float] = []
    with serving(bench.embedding()) as service:
        client = service.client
        client.infer(bench.texts[: bench.rows])
        served = service.served()
        micro_batch_s = (served.seconds_per_row or 0) * served.rows / served.micro_batches
        filling = list(itertools.islice(itertools.cycle(bench.texts), 100 * bench.rows))
        for turn in range(bench.rounds):
            sample = bench.texts[turn : _SINGLES : bench.rounds]
            idle += _one_by_one(client, sample)
            filler = client.submit(filling)
            while not filler.progress().done:
                time.sleep(0.05)
            busy += _one_by_one(client, sample)
            assert filler.progress().state == "pending", "the job ended too soon to fill the worker"
            filler.forget()
            client.infer(bench.texts[:300])  # A job behind it, so the worker is idle after this.
    idle_ms, busy_ms = (np.percentile(seconds, 95) * 1e3 for seconds in (idle, busy))
    yield (
        "A request's p95 while a job fills the worker",
        f"{busy_ms:.0f} ms",
        f"<= {idle_ms + 1e3 * micro_batch_s:.0f} ms",
        f"idle p95 {idle_ms:.0f} ms, mean micro-batch {micro_batch_s * 1e3:.0f} ms",
    )


def images(bench: Bench) -> Lines:
    source, folder, output = (
        inputs.resnet(bench.folder),
        bench.folder / "jpegs",
        bench.folder / "out.jsonl",
    )
    folder.mkdir(exist_ok=True)
    for number, jpeg in enumerate(inputs.jpegs(bench.rows // 8)):
        (folder / f"{number:06}.jpg").write_bytes(jpeg)
    paths = sorted(map(str, folder.iterdir()))
    pipeline = transformers.pipeline("image-classification", source, top_k=1)
    labels: dict[object, list[str]] = {}

    def theirs(size: int) -> None:
        labels[size] = [best["label"] for (best,) in pipeline(paths, batch_size=size)]

    def ours() -> None:
        service.client.run(folder, output, overwrite=True)
        labels["ours"] = [
            json.loads(line)["output_label"] for line in output.read_text().splitlines()
        ]

    with serving(f'kind = "classify-image"\nsource = "{source}"') as service:
        pipeline(paths[:8], batch_size=8)
        runners = {f"batches of {size}": partial(theirs, size) for size in _PIPELINE_BATCHES}
        seconds = race({"Batchwell": ours, **runners}, bench.rounds)
    same = np.mean(np.array(labels["ours"]) == labels[_PIPELINE_BATCHES[0]])
    against = ratio(min((seconds[name] for name in runners), key=sum), seconds["Batchwell"])
    detail = f"{rates(len(paths), seconds, 'images/s')}; {same:.1%} of labels the same"
    yield "A folder of JPEGs through ResNet-50, against the pipeline", against, ">= 1.5x", detail


def _one_by_one(client: Client, texts: list[str]) -> Iterator[float]:
    # Random gaps, or each request would arrive at the same point of a micro-batch.
    for text, gap in zip(texts, np.random.default_rng(0).uniform(0, 0.1, len(texts)), strict=True):
        time.sleep(gap)
        started = time.perf_counter()
        client.infer([text])
        yield time.perf_counter() - started
