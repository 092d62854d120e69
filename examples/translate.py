"""Adds a column of German to a CSV file. `batchwell run` takes the same options."""

import sys

from batchwell import Client

with Client() as client:
    input, output = sys.argv[1:]
    params = {"num_beams": 4}
    report = client.run(input, output, "translator", params, column="text", output_column="german")
    print(f"Translated {report.done:,} rows.")
