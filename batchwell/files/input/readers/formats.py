"""Tells a file's format from its first bytes, its name, or its text, and reads it."""

import zipfile
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.input.readers import arrays, delimited, header, ipc, json_rows, lines, parquet
from batchwell.files.input.readers.file import File
from batchwell.files.plan import OPENAI_BATCH

TABLES = {f".{name}": name for name in ("csv", "tsv", "json", "jsonl", "parquet", "xlsx", "npy")}
TABLES |= {".npz": "npz", ".ndjson": "jsonl", ".pq": "parquet", ".xlsm": "xlsx", ".tab": "tsv"}
TABLES |= dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow")

_PACKED = (".gz", ".gzip", ".zst", ".zstd")
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as .xlsx or CSV",
    b"BZh91AY": "packed with bzip2. Pipe it in: bzcat FILE | batchwell run -",
    b"\xfd7zXZ": "packed with xz. Pipe it in: xzcat FILE | batchwell run -",
}


def _workbook(file: File) -> Iterator[pa.Table]:
    from batchwell.files.input.readers import workbook  # openpyxl is slow to import.

    return workbook.read(file)


_READERS: dict[str, Callable[[File], Iterator[pa.Table]]] = {
    "csv": delimited.read,
    "tsv": delimited.read,
    "json": json_rows.read,
    "jsonl": json_rows.read,
    "lines": lines.read,
    OPENAI_BATCH: lines.read_any,
    "parquet": parquet.read,
    "arrow": ipc.read,
    "xlsx": _workbook,
    "npy": arrays.read_npy,
    "npz": arrays.read_npz,
}


def suffix_of(name: str) -> str:
    """.csv for reviews.CSV.gz."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in _PACKED else path.suffix


def read(file: File) -> Iterator[pa.Table]:
    format = file.plan.format or _by_start(file) or TABLES.get(file.suffix) or _by_text(file)
    return _READERS[format](file)


def _by_start(file: File) -> str | None:
    for start, what in _UNREADABLE.items():
        if file.start.startswith(start):
            raise InputError(f"it is {what}.")
    if file.start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(file.seekable) as archive:
            return "xlsx" if "[Content_Types].xml" in archive.namelist() else "npz"
    if file.start.startswith(b"\x93NUMPY"):
        return "npy"
    if file.start.startswith((ipc.FILE_MARK + bytes(2), ipc.MESSAGE_MARK)):
        return "arrow"
    return "parquet" if file.start.startswith(b"PAR1\x15") else None


def _by_text(file: File) -> str:
    """For standard input, .txt and names that say nothing. Excel saves tables as .txt too."""
    plan = file.plan
    if json_rows.begins(file.text.head):
        if file.suffix != ".txt" or plan.asked_columns:
            return "json"
        raise InputError("it could be JSON or plain lines. Give --format json or --format lines.")
    if plan.delimiter or plan.header_line is not None:
        return "csv"
    samples = delimited.samples(file)
    for sample in samples:
        row = header.with_asked_names(sample.rows, plan)
        if row and (row.line == 1 or row.span > 1):
            return "csv"
    for sample in samples:
        if sample.evenness < 0.9 or len(sample.rows) < 2 or sample.dialect.is_padded:
            continue
        if header.usual_names(sample.rows[0]):
            return "csv"
        raise InputError(
            f"it could be plain lines, or a table with {sample.dialect.delimiter!r} between its "
            "cells. Give --format lines or --format csv."
        )
    return "lines"
