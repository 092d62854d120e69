"""Prints a translation piece by piece."""

import sys

from batchwell import Client

with Client() as client:
    for _, piece in client.stream(sys.argv[1:2], model="translator"):
        print(piece, end="", flush=True)
    print()
