"""`python -m tasks ...` is `celery -A tasks ...`, even beside an application's own tasks.py."""

import atexit
import gc
import sys

from worker_config.celery_ext.app import run_command

atexit.register(gc.freeze)  # Collecting every module would delay the exit.
# Python has imported this package by now, so Celery's search finds it first.
run_command(["--app", "tasks", *sys.argv[1:]])
