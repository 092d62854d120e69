"""The process that drives a gateway's batches. It is apart, so that it never slows live callers.

The first line of standard input is the store's location. Each later byte says that it has changed,
and the end says that the gateway has gone.
"""

import logging
import os
import sys

from batchwell.batch_api.runner import Runner
from batchwell.batch_api.store import BatchStore
from batchwell.celery_ext.app import App
from batchwell.storage.places import Place
from batchwell.system.processes import exit_now
from batchwell.system.threads import Periodic


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    location = os.fsdecode(sys.stdin.buffer.readline()).removesuffix("\n")
    runner = Runner(App("batches"), BatchStore(Place.at(location)))
    Periodic("look for batches", runner.step).start()
    while sys.stdin.buffer.read(1):
        runner.wake()
    exit_now(0)


main()
