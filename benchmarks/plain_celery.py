"""The peer: Celery around sentence-transformers, as its tutorial would have you write it."""

import os
import sys
from functools import cache
from typing import Any

from celery import Celery

from batchwell.settings import DEFAULT_SOURCE


@cache
def _model() -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(DEFAULT_SOURCE)


def make_app(url: str) -> Celery:
    app = Celery("plain", broker=url, backend=url, set_as_current=False)
    app.conf.accept_content = ["json", "pickle"]

    @app.task(name="embed", shared=False)
    def embed(texts: list[str]) -> list[list[float]]:
        return _model().encode(texts).tolist()

    @app.task(name="join", shared=False)
    def join(parts: list[list[Any]]) -> list[Any]:
        return [row for part in parts for row in part]

    @app.task(name="corners", serializer="pickle", shared=False)
    def corners(images: Any) -> list[float]:
        return images[:, -1, -1, -1].tolist()

    return app


if __name__ == "__main__":
    make_app(os.environ["PLAIN_CELERY_URL"]).start(sys.argv[1:])
