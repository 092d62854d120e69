"""Reads and writes the files of file jobs, for the tests."""

import csv
import json

from batchwell.files import plan
from batchwell.files.arrow import cells, tables
from batchwell.files.input.source import Source


def read(path, notes=None, transcribes=False, **options):
    """The rows as a job would see them. A row with a fault has it under "fault"."""
    to_do = plan.make(path, "unused.parquet", **options)
    note = ([] if notes is None else notes).append
    source = Source(to_do, note=note, transcribes=lambda: transcribes)
    table = tables.join(list(source.fragments()))
    names = tables.users_columns(table)
    columns = {name: cells.values(cells.plain(table[name])) for name in names}
    rows = [{name: columns[name][at] for name in names} for at in range(len(table))]
    for at, fault in tables.faults_of(table).items():
        rows[at]["fault"] = fault
    return rows


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def numbered(path, count):
    return write_csv(path, [{"id": f"{n:05}", "text": f"row {n}"} for n in range(count)])


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def beside(output, ending):
    return output.with_name(f"{output.name}.{ending}")


def committed(output):
    try:
        return json.loads((beside(output, "partial") / "manifest.json").read_text())["counts"][
            "rows"
        ]
    except FileNotFoundError:
        return 0


def vectors(count):
    """What the Vectors predictor makes of `numbered`."""
    return [[n, 2 * n] for n in range(count)]
