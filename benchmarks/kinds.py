"""python -m benchmarks.kinds TEXTS.jsonl [KIND ...]: each kind against its library, in process."""

import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks import bench, inputs

_BATCH = 32


class Match(NamedTuple):
    source: str
    rows: Any
    theirs: Callable[[Any], Any]
    compare: Callable[[Any, Any], tuple[str, str]]
    """Gives the figure and its target."""
    settings: str = ""


def embed(texts: list[str], folder: Path) -> Match:
    source = "sentence-transformers/all-mpnet-base-v2"
    return Match(source, texts[:200], SentenceTransformer(source).encode, _cosine)


def classify(texts: list[str], folder: Path) -> Match:
    source = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    run = transformers.pipeline("text-classification", source, batch_size=_BATCH, truncation=True)
    return Match(source, texts[:200], run, _labels)


def rerank(texts: list[str], folder: Path) -> Match:
    source = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [list(pair) for pair in zip(texts[:400], texts[400:], strict=False)]
    return Match(source, pairs, CrossEncoder(source).predict, _difference)


def generate(texts: list[str], folder: Path) -> Match:
    """transformers has no translation pipeline. This is `generate` on padded batches."""
    source = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)

    def translate(rows: list[str]) -> list[str]:
        ids = model.generate(
            **tokenizer(rows, padding=True, return_tensors="pt"), max_new_tokens=128
        )
        return tokenizer.batch_decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    rows = [f"translate English to German: {text}" for text in texts if len(text) < 200][:96]
    return Match(source, rows, _in_batches(translate), _same, 'precision = "fp32"')


def classify_image(texts: list[str], folder: Path) -> Match:
    source, rows = inputs.RESNET, inputs.jpegs(64)
    run = transformers.pipeline("image-classification", source, batch_size=_BATCH, top_k=1)
    return Match(
        source,
        rows,
        lambda rows: [best for (best,) in run([Image.open(io.BytesIO(row)) for row in rows])],
        _labels,
    )


def torch_export(texts: list[str], folder: Path) -> Match:
    network, rows = _network()
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(network, (torch.tensor(rows[:2]),), dynamic_shapes=shapes)
    torch.export.save(program, path := folder / "network.pt2")
    run = torch.inference_mode()(lambda rows: network(torch.tensor(rows)).numpy())
    return Match(str(path), rows, _in_batches(run), _difference)


def onnx(texts: list[str], folder: Path) -> Match:
    (network, rows), path = _network(), str(folder / "network.onnx")
    example, axes = (torch.tensor(rows[:2]),), {"x": {0: "rows"}}
    torch.onnx.export(network, example, path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    session = onnxruntime.InferenceSession(path)
    return Match(
        path, rows, _in_batches(lambda rows: session.run(None, {"x": rows})[0]), _difference
    )


def _network() -> tuple[torch.nn.Module, Any]:
    torch.manual_seed(0)
    wide = [part for _ in range(4) for part in (torch.nn.Linear(2048, 2048), torch.nn.ReLU())]
    network = torch.nn.Sequential(torch.nn.Linear(64, 2048), *wide, torch.nn.Linear(2048, 8))
    return network.eval(), torch.randn(4096, 64).numpy()


def _in_batches(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda rows: [
        each for at in range(0, len(rows), _BATCH) for each in run(rows[at : at + _BATCH])
    ]


def _cosine(ours: Any, theirs: Any) -> tuple[str, str]:
    return f"lowest cosine {bench.lowest_cosine(ours, theirs):.6f}", ">= 0.999"


def _difference(ours: Any, theirs: Any) -> tuple[str, str]:
    return f"greatest difference {np.abs(ours - np.array(theirs)).max():.0e}", ""


def _labels(ours: Any, theirs: Any) -> tuple[str, str]:
    return _same(*([row["label"] for row in rows] for rows in (ours, theirs)))[0], ">= 99.5%"


def _same(ours: Any, theirs: Any) -> tuple[str, str]:
    return f"{np.mean([a == b for a, b in zip(ours, theirs, strict=True)]):.1%} the same", "100%"


KINDS = {"embed": embed, "classify": classify, "rerank": rerank, "generate": generate}
KINDS |= {"classify-image": classify_image, "torch": torch_export, "onnx": onnx}


def measure(kind: str, texts: list[str], rounds: int) -> Iterator[tuple[str, str, str, str]]:
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        match, found = KINDS[kind](texts, Path(folder)), {}
        with bench.serving(
            f'kind = "{kind}"\nsource = "{match.source}"\n{match.settings}'
        ) as service:
            ways: dict[str, Callable[[Any], Any]] = {
                "Batchwell": service.client.infer,
                "library": match.theirs,
            }
            for way in ways.values():
                way(match.rows[:8])

            def run(name: str) -> None:
                found[name] = ways[name](match.rows)

            seconds = bench.race({name: partial(run, name) for name in ways}, rounds)
    yield f"`{kind}`: answers", *match.compare(*found.values()), f"{len(match.rows):,} rows"
    speed = bench.ratio(seconds["library"], seconds["Batchwell"])
    yield f"`{kind}`: speed", speed, ">= 1x", bench.rates(len(match.rows), seconds, "rows/s")


def main() -> None:
    arguments = bench.parser("benchmarks.kinds", KINDS).parse_args()
    texts = inputs.texts(arguments.texts)
    bench.print_table(
        line
        for kind in arguments.measures or KINDS
        for line in measure(kind, texts, arguments.rounds)
    )


if __name__ == "__main__":
    main()
