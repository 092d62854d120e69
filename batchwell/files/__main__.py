"""The process in which a worker runs a detached job, which the worker sends on standard input."""

import math
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from batchwell.celery_ext.app import App
from batchwell.config.roots import Roots
from batchwell.errors import BatchwellError
from batchwell.files import job, plan


def main() -> None:
    id, asked, folder, read_roots, write_roots = msgspec.json.decode(sys.stdin.buffer.read())
    access = job.Access(
        Roots.of("read_roots", read_roots, Path(folder)),
        Roots.of("write_roots", write_roots, Path(folder)),
    )
    with App("batchwell") as app:
        app.store.be_patient(math.inf)  # Nobody is there to run the command again.
        to_do = plan.loads(asked)
        with suppress(BatchwellError):  # The job's report holds the error.
            job.run(app, to_do, id=id, access=access)


main()
