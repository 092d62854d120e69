"""The flags of `batchwell serve`."""

from pathlib import Path
from typing import NamedTuple


class Options(NamedTuple):
    host: str
    port: int
    no_key: bool
    tls_cert: Path | None
    tls_key: Path | None
    max_body_bytes: int
    max_concurrency: int
    timeout_s: float
    flower_url: str
    access_log: bool
    files: str | None
    max_store_bytes: int
