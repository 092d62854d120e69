"""python -m benchmarks.int8_answers TEXTS.jsonl [MODEL ...]: int8 against fp32, on unseen text.

Both run in this process, on the file's texts and on long and odd ones that are made from them.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from batchwell.testing import InProcess
from benchmarks import bench, inputs

# Cyrillic, Greek, Arabic, Devanagari, kana, Chinese, emoji and ASCII's punctuation.
_ALPHABETS = (0x430, 0x3B1, 0x627, 0x915, 0x3042, 0x4E00, 0x1F600, 0x21)


class Model(NamedTuple):
    source: str
    rows: int
    compare: Callable[[Any, Any], str]
    params: dict[str, Any] | None = None


def _cosine(found: Any, exact: Any) -> str:
    return f"lowest cosine {bench.lowest_cosine(found, exact):.5f}"


def _same(found: Any, exact: Any, view: Callable[[Any], Any]) -> str:
    return f"{sum(view(a) == view(b) for a, b in zip(found, exact, strict=True)):,} the same"


def _spans(entities: Any) -> Any:
    return [(each["label"], each["start"], each["end"]) for each in entities]


def _scores(found: Any, exact: Any) -> str:
    return f"scores within {np.abs(found - exact).max():.2f}, of a range of {np.ptp(exact):.1f}"


MODELS = {
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", 3000, _cosine),
    "e5": Model("intfloat/e5-small-v2", 600, _cosine),
    "multilingual": Model(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 600, _cosine
    ),
    "mpnet": Model("sentence-transformers/all-mpnet-base-v2", 300, _cosine),
    "classify": Model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        300,
        partial(_same, view=lambda row: row["label"]),
    ),
    "entities": Model("dslim/distilbert-NER", 300, partial(_same, view=_spans)),
    "rerank": Model(
        "cross-encoder/ms-marco-MiniLM-L6-v2", 600, _scores, {"query": "Where is my new card?"}
    ),
}


def _varied(texts: list[str], count: int) -> list[str]:
    """Half are as they are, one in a hundred is long, and the rest are fragments or noise."""
    draw = random.Random(1)
    ways: list[Callable[[str], str]] = [
        lambda text: draw.choice(text.split() or [""]),
        lambda text: text[: draw.randrange(30)].upper(),
        lambda text: text[:40][::-1],
        lambda text: draw.randbytes(draw.randint(1, 12)).hex(),
        lambda text: "".join(
            chr(first + draw.randrange(15)) for first in draw.choices(_ALPHABETS, k=2) * 4
        ),
    ]
    long = [" ".join(draw.choices(texts, k=30)) for _ in range(count // 100)]
    odd = [draw.choice(ways)(draw.choice(texts)) for _ in range(count // 2 - len(long))]
    return [*draw.sample(texts, count // 2), *long, *odd]


def measure(model: Model, texts: list[str], rounds: int) -> tuple[str, ...]:
    rows, found = _varied(texts, model.rows), {}
    loaded = {name: InProcess(model.source, precision=name) for name in ("fp32", "int8")}

    def run(name: str) -> None:
        found[name] = loaded[name].infer(rows, model.params)

    seconds = bench.race({name: partial(run, name) for name in loaded}, rounds)
    answers = f"{len(rows):,} rows: {model.compare(found['int8'], found['fp32'])}"
    return model.source.partition("/")[2], answers, bench.ratio(*seconds.values())


def main() -> None:
    given = bench.parser("benchmarks.int8_answers", MODELS).parse_args()
    texts = inputs.texts(given.texts)
    lines = (measure(MODELS[name], texts, given.rounds) for name in given.measures or MODELS)
    bench.print_table(lines, ("Model", "Answers", "Speed"))


if __name__ == "__main__":
    main()
