"""Calls the pipeline in models/batchwell.toml as it would any model."""

import sys

from batchwell import Client

with Client() as client:
    for name, column in client.infer(sys.argv[1:], model="review").items():
        print(f"{name}: {column[0]}")
