"""Writing to pgvector against a plain binary COPY: `python -m benchmarks.postgres`."""

import argparse
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq

from batchwell.files.postgres.sink import PostgresSink
from benchmarks.bench import Lines, print_table, rates, ratio, serving, timed
from benchmarks.cheap import BATCH_ROWS
from benchmarks.postgres_server import private_postgres

_MODEL = f'predictor = "benchmarks.predictors:Vectors"\nmax_batch_rows = {BATCH_ROWS}'
_WIDTH = 384


def measure(rows: int, rounds: int) -> Lines:
    texts = [f"Ticket {row}: my card was declined{' again' * (row % 7)}." for row in range(rows)]
    vectors = np.zeros((rows, _WIDTH), np.float32)
    vectors[:, 0] = list(map(len, texts))
    seconds: dict[str, list[float]] = {"COPY": [], "writing": [], "whole job": []}
    with (
        private_postgres() as url,
        psycopg.connect(url, autocommit=True) as db,
        serving(_MODEL) as service,
        tempfile.TemporaryDirectory(prefix="batchwell-") as folder,
    ):
        pq.write_table(
            pa.table({"id": range(rows), "text": texts}), input := Path(folder, "in.parquet")
        )
        db.execute("CREATE EXTENSION vector")
        for _ in range(rounds):
            db.execute("DROP TABLE IF EXISTS plain, ours")
            db.execute("CHECKPOINT")
            seconds["COPY"].append(timed(_copy, db, texts, vectors))
            db.execute("CHECKPOINT")
            commits: list[float] = []
            with mock.patch.object(PostgresSink, "commit", _timing(PostgresSink.commit, commits)):
                whole = timed(service.client.run, input, url, "it", table="ours", key="id")
            seconds["writing"].append(sum(commits))
            seconds["whole job"].append(whole)
            same = "SELECT count(*) FROM plain NATURAL JOIN ours"
            assert db.execute(same).fetchone() == (rows,)
    detail = rates(rows, seconds, "rows/s")
    figure = ratio(seconds["COPY"], seconds["writing"])
    yield "Writing to pgvector against a binary COPY", figure, ">= 0.5x", detail
    figure = ratio(seconds["COPY"], seconds["whole job"])
    yield "The whole job, with a model that costs nothing, against that COPY", figure, "", ""


def _copy(db: psycopg.Connection[Any], texts: list[str], vectors: np.ndarray) -> None:
    """As pgvector's own guide loads a table, which has the same primary key as the job's."""
    db.execute("CREATE TABLE plain (id bigint PRIMARY KEY, text text, output vector(384))")
    head = struct.pack(">HH", _WIDTH, 0)
    with db.cursor().copy("COPY plain FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["int8", "text", "bytea"])
        for id, (text, vector) in enumerate(zip(texts, vectors.astype(">f4"), strict=True)):
            copy.write_row((id, text, head + vector.tobytes()))


def _timing(method: Callable[..., None], seconds: list[float]) -> Callable[..., None]:
    return lambda *arguments: seconds.append(timed(method, *arguments))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.postgres")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print_table(list(measure(given.rows, given.rounds)))


if __name__ == "__main__":
    main()
