"""For the tests of --update: models that log what they get, and jobs that read that log."""

from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
from harness import FILE_MODELS, new_site

PREDICTORS = """
import json, random
from pathlib import Path
import numpy as np
from batchwell import Predictor

class Logs(Predictor):
    def __init__(self, temperature=0):
        self.temperature = temperature

    def predict(self, batch, log, temperature=None, seed=None):
        rows = list(zip(*batch.values())) if isinstance(batch, dict) else batch
        rows = [row if isinstance(row, str) else str(np.array(row).tolist()) for row in rows]
        with open(log, "a") as calls:
            print(json.dumps(rows), file=calls)
        if Path(f"{log}.fails").exists() and any("flaky" in row for row in rows):
            raise ValueError("not today")
        if self.temperature or temperature:
            return [random.random() for _ in rows]
        sizes = np.array([len(row) for row in rows], np.float32)
        echoes = [f"-{row}" for row in rows]
        return {"echo": echoes, "score": 1 / sizes, "pair": np.outer(sizes, [1, 0.1])}
"""
MODELS = f"""{FILE_MODELS}
[models.logs]
predictor = "mine:Logs"
[models.samples]
predictor = "mine:Logs"
options = {{ temperature = 0.7 }}
"""


@contextmanager
def logging_site(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("update")) as site:
        site.write("mine.py", PREDICTORS)
        site.configure(f'read_roots = ["{tmp_path_factory.getbasetemp()}"]\n{MODELS}')
        site.worker()
        yield site


class Jobs:
    def __init__(self, site, folder):
        self.site, self.folder, self.log = site, folder, site.log()

    def run(self, rows, name="out.parquet", model=None, params=None, **options):
        """Sets `seen` to what the model got."""
        if isinstance(rows, list):
            rows = [{"id": at, "text": r} if isinstance(r, str) else r for at, r in enumerate(rows)]
            pq.write_table(pa.Table.from_pylist(rows), rows := self.folder / "in.parquet")
        before, params = len(self.log.rows()), self.log.params | (params or {})
        output = name if "://" in name else f"{self.folder}/{name}"
        report = self.site.client.run(rows, output, model, params, **options)
        self.seen = self.log.rows()[before:]
        return report

    def update(self, *arguments, **options):
        return self.run(*arguments, update=True, **options)

    def column(self, name="output"):
        return pq.read_table(self.folder / "out.parquet")[name].to_pylist()


def texts(*numbers):
    return [f"row {n}" for n in numbers]


def vectors(*numbers):
    return [[n, 2 * n] for n in numbers]
