"""Calls the predictor in models/lengths.py."""

from batchwell import Client

with Client() as client:
    print(client.infer(["four", "three"], model="lengths"))
