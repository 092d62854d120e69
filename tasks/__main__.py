"""`python -m tasks ...` is `celery -A tasks ...`, even beside an application's own tasks.py."""

import sys

from celery.bin.celery import celery

# Python has imported this package by now, so Celery's search finds it first.
celery(["--app", "tasks", *sys.argv[1:]])
