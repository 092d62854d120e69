"""Embeds the docstrings of Python's standard library as one job, then searches them by meaning."""

import ast
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from batchwell import Client
from client.local import LocalCluster

QUERIES = ["delete a folder and everything in it", "are two files the same?", "pick one at random"]


def docstrings() -> Iterator[tuple[str, str]]:
    """Each public function's and class's name, and the first paragraph of its docstring."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
                continue
            if text := ast.get_docstring(node):
                yield f"{path.stem}.{node.name}", " ".join(text.split("\n\n")[0].split())


def main() -> None:
    console = Console(markup=False, highlight=False)
    names, texts = zip(*docstrings(), strict=True)
    console.print("Starting Redis and a worker. The first run downloads the model, 90 MB.")
    with LocalCluster() as cluster, Client(cluster.url) as client:
        started = time.monotonic()
        job = client.submit(texts)
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as bar:
            line = bar.add_task("Embedding", total=len(texts))
            while (progress := job.progress()).state == "pending":
                bar.update(line, completed=progress.done)
                time.sleep(0.2)
            vectors = job.get()
            bar.update(line, completed=len(vectors))
        console.print(f"{len(vectors):,} rows in {time.monotonic() - started:.1f} s")
        for query, vector in zip(QUERIES, client.infer(QUERIES), strict=True):
            console.print(f"\n{query}", style="bold")
            scores = vectors @ vector
            for row in np.argsort(-scores)[:3]:
                found = f"  {scores[row]:.2f}  {names[row]}: {texts[row]}"
                console.print(found, no_wrap=True, overflow="ellipsis")


if __name__ == "__main__":
    main()
