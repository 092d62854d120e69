"""Imported by the fork server alone. It imports once what every worker and command would."""

import gc
import signal
import sys
from importlib import import_module

from batchwell.system.processes import die_with_parent

die_with_parent(signal.SIGKILL)
sys.modules["flower.command"] = None  # As `python -m tasks worker` hides it.
import_module("celery.bin.celery")
del sys.modules["flower.command"]
for name in (
    "batchwell.files.job",
    "client.capacity.measuring",
    "client.run",
    "forked",
    "worker_config.celery_ext.app",
    "worker_config.celery_ext.infer",
    "worker_config.celery_ext.worker",
):
    import_module(name)
gc.freeze()
