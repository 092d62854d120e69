"""python -m benchmarks.libraries TEXTS.jsonl [KIND ...]: a worker against transformers' best.

The library runs in process, at the batch size at which it was fastest. Both are at fp32.
"""

import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image

from benchmarks import bench, inputs

_BATCH_SIZES = (1, 4, 16, 64)
_LABELS = ["banking", "politics", "sport", "travel"]


class Match(NamedTuple):
    source: str
    rows: list[Any]
    theirs: Callable[..., Any]
    """Takes the rows and a `batch_size`."""
    compare: Callable[[Any, Any], tuple[str, str]]
    """Gives the figure and its target."""
    settings: str = ""


def entities(texts: list[str]) -> Match:
    source = "dslim/distilbert-NER"
    run = transformers.pipeline("token-classification", source, aggregation_strategy="first")

    def spans(rows: Any, label: str) -> list[Any]:
        return [[(each[label], each["start"], each["end"]) for each in row] for row in rows]

    def compare(ours: Any, theirs: Any) -> tuple[str, str]:
        return _same(spans(ours, "label"), spans(theirs, "entity_group"))

    return Match(source, texts[:48], run, compare)


def zero_shot(texts: list[str]) -> Match:
    source = "cross-encoder/nli-MiniLM2-L6-H768"
    run = transformers.pipeline("zero-shot-classification", source, candidate_labels=_LABELS)

    def compare(ours: Any, theirs: Any) -> tuple[str, str]:
        return _same([row["label"] for row in ours], [row["labels"][0] for row in theirs])

    return Match(source, texts[:12], run, compare, f"options.labels = {_LABELS}")


def embed_image(texts: list[str]) -> Match:
    source = "facebook/dinov2-small"
    pipeline = transformers.pipeline("image-feature-extraction", source)

    def run(rows: list[bytes], batch_size: int) -> Any:
        images = [Image.open(io.BytesIO(row)) for row in rows]
        return np.vstack(pipeline(images, pool=True, batch_size=batch_size))

    def compare(ours: Any, theirs: Any) -> tuple[str, str]:
        return f"lowest cosine {bench.lowest_cosine(ours, theirs):.6f}", ">= 0.999"

    return Match(source, inputs.jpegs(16), run, compare)


def _same(ours: list[Any], theirs: list[Any]) -> tuple[str, str]:
    share = np.mean([a == b for a, b in zip(ours, theirs, strict=True)])
    return f"{share:.1%} the same", ">= 99.5%"


KINDS = {"entities": entities, "zero-shot": zero_shot, "embed-image": embed_image}


def best_batch_size(match: Match) -> int:
    """Larger sizes are tried until one is clearly slower, as padding only grows from there."""
    match.theirs(match.rows[:2], batch_size=1)
    seconds: dict[int, float] = {}
    for size in _BATCH_SIZES:
        timed = bench.race({"": partial(match.theirs, match.rows, batch_size=size)}, rounds=1)
        (seconds[size],) = timed[""]
        if seconds[size] > 1.2 * min(seconds.values()) or size >= len(match.rows):
            break
    return min(seconds, key=seconds.__getitem__)


def measure(kind: str, texts: list[str], rounds: int) -> bench.Lines:
    match, found = KINDS[kind](texts), {}
    size = best_batch_size(match)
    model = f'kind = "{kind}"\nsource = "{match.source}"\nprecision = "fp32"\n{match.settings}'
    with bench.serving(model) as service:
        ways: dict[str, Callable[[Any], Any]] = {
            "Batchwell": service.client.infer,
            "library": partial(match.theirs, batch_size=size),
        }
        service.client.infer(match.rows[:8])

        def run(name: str) -> None:
            found[name] = ways[name](match.rows)

        seconds = bench.race({name: partial(run, name) for name in ways}, rounds)
    yield f"`{kind}`: answers", *match.compare(*found.values()), f"{len(match.rows):,} rows"
    rates = f"{bench.rates(len(match.rows), seconds, 'rows/s')} in batches of {size}"
    yield f"`{kind}`: speed", bench.ratio(seconds["library"], seconds["Batchwell"]), ">= 1x", rates


def main() -> None:
    arguments = bench.parser("benchmarks.libraries", KINDS).parse_args()
    texts = inputs.texts(arguments.texts)
    bench.print_table(
        line
        for kind in arguments.measures or KINDS
        for line in measure(kind, texts, arguments.rounds)
    )


if __name__ == "__main__":
    main()
