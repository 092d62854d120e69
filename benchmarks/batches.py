"""The Batches API: python -m benchmarks.batches TEXTS.jsonl [MEASURE ...]"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import openai
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from batchwell.config.settings import DEFAULT_SOURCE
from batchwell.launch import children
from batchwell.system.ports import LOOPBACK, free_port
from benchmarks import rig as rigs
from benchmarks.bench import Lines, lowest_cosine, parser, print_table, race, rates, ratio

ENDED = ("completed", "failed", "expired", "cancelled")

_PATH = "/v1/embeddings"
_EMBEDS = f'[models.it]\nkind = "embed"\nsource = "{DEFAULT_SOURCE}"'
_IS_FREE = '[models.it]\npredictor = "benchmarks.predictors:Vectors"'
_SPEED_LINES, _LARGE_BYTES = 8000, 200_000_000
_LINE_BYTES = (4000, 400)
"""OpenAI's two limits meet at the first: 50,000 lines in 200 MB."""


def client_of(port: int) -> openai.OpenAI:
    url = f"http://{LOOPBACK}:{port}/v1"
    return openai.OpenAI(base_url=url, api_key="any", max_retries=0)


def requests(inputs: Iterable[Any], model: str = "it") -> Iterator[bytes]:
    for number, input in enumerate(inputs):
        body = {"model": model, "input": input}
        line = {"custom_id": str(number), "method": "POST", "url": _PATH, "body": body}
        yield f"{json.dumps(line)}\n".encode()


def create(client: openai.OpenAI, file: Any, metadata: dict[str, str] | None = None) -> str:
    return client.batches.create(
        input_file_id=client.files.create(file=file, purpose="batch").id,
        endpoint="/v1/embeddings",
        completion_window="24h",
        metadata=metadata,
    ).id


def speed(texts: list[str], folder: Path, rounds: int) -> Lines:
    """From a file on disk to a file on disk, with the upload and the download."""
    texts = list(itertools.islice(itertools.cycle(texts), _SPEED_LINES))
    pq.write_table(pa.table({"text": texts}), table := folder / "texts.parquet")
    (file := folder / "requests.jsonl").write_bytes(b"".join(requests(texts)))
    vectors, results = folder / "vectors.parquet", folder / "results.jsonl"
    with rigs.running(1, _EMBEDS, fsync=None) as rig:
        client = _gateway(rig)
        command = [sys.executable, "-m", "client", "run", str(table), "-o", str(vectors)]
        variables = os.environ | {"BATCHWELL_REDIS_URL": rig.url}

        def run() -> None:
            subprocess.run(
                [*command, "--model=it", "--overwrite"],
                env=variables,
                check=True,
                capture_output=True,
            )

        rig.client.infer(texts[:1000], "it")
        runners = {"a batch": lambda: _batch(client, file, results), "batchwell run": run}
        seconds = race(runners, rounds)
    expected = np.stack(pq.read_table(vectors)["output"].to_numpy())
    assert lowest_cosine(list(_vectors(results)), expected) > 0.999
    figure = ratio(seconds["batchwell run"], seconds["a batch"])
    yield "A batch of embeddings", figure, ">= 0.9x", rates(len(texts), seconds, "rows/s")


def scale(texts: list[str], folder: Path, rounds: int) -> Lines:
    """With a model that costs nothing, so that only the batch's own work counts."""
    for line_bytes in _LINE_BYTES:
        counts = (_LARGE_BYTES // line_bytes // 10, _LARGE_BYTES // line_bytes)
        found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for _, count in itertools.product(range(rounds), counts):
            for name, value in _measure(texts, folder, count, line_bytes).items():
                found[name][count].append(value)
        for name, values in found.items():
            small, large = (values[count] for count in counts)
            what = f"{counts[1]:,} lines against {counts[0]:,}: {name}"
            target = {"time, s": "<= 11x", "Redis's peak, MB": ""}.get(name, "<= 1.25x")
            yield what, ratio(large, small), target, f"{median(large):.1f} and {median(small):.1f}"


def _measure(texts: list[str], folder: Path, count: int, line_bytes: int) -> dict[str, float]:
    plain = " ".join(text for text in texts if text.isascii() and json.dumps(text)[1:-1] == text)
    size = line_bytes - len(next(requests([""]))) - len(str(count))
    plain *= 2 + size // len(plain)
    starts = (n * size % (len(plain) - size) for n in range(count))
    with (file := folder / "requests.jsonl").open("wb") as lines:
        lines.writelines(requests(plain[start : start + size] for start in starts))
    with rigs.running(1, _IS_FREE, fsync=None) as rig:  # Anew, as peaks never fall.
        client, results = _gateway(rig), folder / "results.jsonl"
        (warm := folder / "warm.jsonl").write_bytes(next(requests(["a text"])))
        _batch(client, warm, results)
        began = time.perf_counter()
        _batch(client, file, results)
        seconds = time.perf_counter() - began
        assert sum(vector[0] == size for vector in _vectors(results)) == count
        (gateway,) = (psutil.Process(each.pid) for each in rig.gateways.values())
        memory: Any = rig.store.redis.info("memory")
        return {
            "time, s": seconds,
            "the gateway's peak, MB": rigs.peak_mb(gateway.pid),
            "its driver's peak, MB": rigs.peak_mb(gateway.children()[0].pid),
            "Redis's peak, MB": memory["used_memory_peak"] / 1e6,
        }


def _gateway(rig: rigs.Rig) -> openai.OpenAI:
    rig.start_gateway(port := free_port())
    client = client_of(port)

    def answers() -> bool:
        with suppress(openai.APIConnectionError):
            return client.batches.list() is not None
        return False

    children.wait_until(answers, list(rig.gateways.values()))
    return client


def _batch(client: openai.OpenAI, file: Path, results: Path) -> None:
    with file.open("rb") as content:
        id = create(client, content)
    while (batch := client.batches.retrieve(id)).status not in ENDED:
        time.sleep(0.2)
    assert batch.output_file_id and not batch.error_file_id, batch
    with client.files.with_streaming_response.content(batch.output_file_id) as response:
        response.stream_to_file(results)


def _vectors(results: Path) -> Iterator[list[float]]:
    with results.open("rb") as lines:
        for line in lines:
            yield json.loads(line)["response"]["body"]["data"][0]["embedding"]


def main() -> None:
    measures = {"speed": speed, "scale": scale}
    arguments = parser("benchmarks.batches", measures)
    if (given := arguments.parse_args()).texts is None:
        arguments.error("name a file of texts")
    texts = [json.loads(line)["text"] for line in given.texts.read_bytes().splitlines()]
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        chosen = (measures[name] for name in given.measures or measures)
        print_table(line for each in chosen for line in each(texts, Path(folder), given.rounds))


if __name__ == "__main__":
    main()
