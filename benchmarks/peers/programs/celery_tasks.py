"""Celery around sentence-transformers. Callers import this too, for `make_app`."""

import sys
from typing import Any

from celery import Celery

from benchmarks.peers.programs import encoder
from benchmarks.peers.recipe import CALLERS, Recipe


def make_app(url: str, is_best: bool = False) -> Celery:
    app = Celery("plain", broker=url, backend=url, set_as_current=False)
    app.conf.accept_content = ["json", "msgpack", "pickle"]
    if is_best:
        app.conf.task_serializer = app.conf.result_serializer = "msgpack"
        app.conf.broker_pool_limit = CALLERS

    @app.task(name="embed", shared=False)
    def embed(texts: list[str]) -> list[list[float]]:
        return encoder.encode(Recipe.inherited(), texts).tolist()

    @app.task(name="embed_bytes", shared=False)
    def embed_bytes(texts: list[str]) -> bytes:
        return encoder.encode(Recipe.inherited(), texts).tobytes()

    @app.task(name="join", shared=False)
    def join(parts: list[list[Any]]) -> list[Any]:
        return [row for part in parts for row in part]

    @app.task(name="corners", serializer="pickle", shared=False)
    def corners(images: Any) -> list[float]:
        return images[:, -1, -1, -1].tolist()

    return app


def main(url: str, way: str, *flags: str) -> None:
    if is_best := way == "best":
        encoder.load(Recipe.inherited())
    make_app(url, is_best).start(["--quiet", "worker", *flags])


if __name__ == "__main__":
    main(*sys.argv[1:])
