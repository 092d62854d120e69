"""--split against LangChain's splitter and `encode`: `python -m benchmarks.passages [TEXTS]`."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from langchain_text_splitters import RecursiveCharacterTextSplitter
from sentence_transformers import SentenceTransformer

from batchwell import Client
from benchmarks import inputs
from benchmarks.bench import Lines, lowest_cosine, print_table, race, ratio, serving

_TOKENS, _OVERLAP = 256, 32


def measure(documents: list[str], rounds: int, folder: Path) -> Lines:
    source, file = inputs.encoder(folder), folder / "in.parquet"
    pq.write_table(pa.table({"text": documents}), file)
    model = SentenceTransformer(source)
    with serving(f'kind = "embed"\nsource = "{source}"') as service:
        runners: dict[str, Callable[[], pa.Table]] = {
            "Batchwell": partial(_ours, service.client, file),
            "LangChain": partial(_theirs, model, file),
        }
        found = {name: run() for name, run in runners.items()}  # This also warms each up.
        seconds = race(runners, rounds)
    some = found["Batchwell"][:64].to_pydict()
    assert lowest_cosine(some["output"], model.encode(some["passage"])) > 0.999
    details, cut = [], {}
    for name, table in found.items():
        lengths = list(map(len, model.tokenizer(table["passage"].to_pylist())["input_ids"]))
        cut[name] = sum(length > model.max_seq_length for length in lengths)
        median = statistics.median(seconds[name])
        details.append(
            f"{name} {median:.1f} s for {len(table):,} passages, {sum(lengths):,} tokens"
        )
    what = f"Splitting and embedding {len(documents):,} documents, against LangChain and encode"
    yield what, ratio(seconds["LangChain"], seconds["Batchwell"]), "> 1x", "; ".join(details)
    yield "Passages truncated", str(cut["Batchwell"]), "0", f"LangChain {cut['LangChain']}"


def _ours(client: Client, file: Path) -> pa.Table:
    output = file.with_name("ours.parquet")
    client.run(file, output, "it", split=_TOKENS, overlap=_OVERLAP, overwrite=True)
    return pq.read_table(output)


def _theirs(model: Any, file: Path) -> pa.Table:
    splitter = RecursiveCharacterTextSplitter.from_huggingface_tokenizer(
        model.tokenizer,
        chunk_size=_TOKENS - model.tokenizer.num_special_tokens_to_add(),
        chunk_overlap=_OVERLAP,
    )
    documents = pq.read_table(file)["text"].to_pylist()
    passages = [passage for document in documents for passage in splitter.split_text(document)]
    vectors = model.encode(passages)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    table = pa.table({"passage": passages, "output": column})
    pq.write_table(table, file.with_name("theirs.parquet"))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.passages")
    parser.add_argument(
        "texts", type=Path, nargs="?", help="JSON Lines of documents. Default: Python's help topics"
    )
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    documents = inputs.texts(given.texts) if given.texts else list(topics.values())
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        print_table(measure(documents, given.rounds, Path(folder)))


if __name__ == "__main__":
    main()
