"""The lines of a batch's output and error files, as OpenAI writes them."""

import secrets
from collections.abc import Iterable
from typing import Any, BinaryIO

import pyarrow as pa

from batchwell.data.tensors import as_json
from batchwell.errors import InputError
from batchwell.files.arrow.tables import ERROR, OUTPUT
from batchwell.files.output.destination import Destination
from batchwell.files.output.writers import Rows
from batchwell.files.plan import Plan

SCHEMA = pa.schema([(OUTPUT, pa.large_binary()), (ERROR, pa.binary())])
"""Every request has its line in `OUTPUT`. `ERROR` says which of the two files that belongs in."""


def answered(custom_id: str, status: int, body: Any) -> bytes:
    id = secrets.token_hex(16)
    response = {"status_code": status, "request_id": id, "body": body}
    return _line(id, custom_id, response, None)


def unanswered(custom_id: str, code: str, message: str) -> bytes:
    """For a request that never ran."""
    return _line(secrets.token_hex(16), custom_id, None, {"code": code, "message": message})


def _line(id: str, custom_id: str, response: Any, error: Any) -> bytes:
    fields = {"id": f"batch_req_{id}", "custom_id": custom_id, "response": response, "error": error}
    return as_json(fields) + b"\n"


def successes(table: pa.Table) -> list[bytes]:
    return table[OUTPUT].filter(table[ERROR].is_null()).to_pylist()


def failures(table: pa.Table) -> list[bytes]:
    return table[OUTPUT].filter(table[ERROR].is_valid()).to_pylist()


class ResultsFile(Destination):
    """The output of `batchwell run --format openai-batch`."""

    def __init__(self, plan: Plan) -> None:
        if not plan.output.lower().endswith((".jsonl", ".jsonl.gz", ".jsonl.zst", ".ndjson")):
            raise InputError("A batch's results are JSON Lines. End the output's name with .jsonl.")
        super().__init__(plan)
        self._write = _write_successes

    def _laid_out(self, table: pa.Table) -> pa.Table:
        return table

    def _error_lines(self, table: pa.Table) -> Iterable[bytes]:
        return failures(table)


def _write_successes(rows: Rows, file: BinaryIO) -> None:
    for table in rows.tables():
        file.write(b"".join(successes(table)))
