"""Finds the passages nearest to a question, and has a reranker pick the best of them."""

import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import batchwell

CANDIDATES, SHOWN = 20, 3


def main(path: str, question: str) -> None:
    index = pq.read_table(path, columns=["path", "passage", "output"]).drop_null()
    vectors = np.stack(index["output"].to_numpy())
    with batchwell.local(Path(__file__).with_name("models") / "search.toml") as client:
        (asked,) = client.infer([question], "embedder")
        hits = index.take(np.argsort(-(vectors @ asked))[:CANDIDATES]).to_pylist()
        scores = client.infer([hit["passage"] for hit in hits], "reranker", {"query": question})
    for at in np.argsort(scores)[::-1][:SHOWN]:
        print(f"{scores[at]:5.1f} {hits[at]['path']}: {' '.join(hits[at]['passage'].split())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
