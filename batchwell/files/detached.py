"""Hands a file job to a worker, so that it goes on without the process that asked for it."""

import time
import warnings
from contextlib import suppress
from typing import Any

import msgspec

from batchwell.celery_ext.app import App
from batchwell.errors import BatchwellError, ConfigError, InputError, RedisUnavailableError
from batchwell.files.plan import STDIN, Plan, first_report
from batchwell.files.postgres_options import NOT_DETACHED
from batchwell.results.waiter import Deadline
from batchwell.store.reports import JobReport

# The caller waits this long for the first commit, so that most mistakes are reported to it.
_WATCH_S = 20.0


def start(app: App, plan: Plan, pydantic_model: Any = None) -> JobReport:
    if STDIN in plan.input:
        raise InputError("A detached job cannot read this command's standard input.")
    if plan.has_postgres:
        raise InputError(NOT_DETACHED)
    if pydantic_model:
        name = pydantic_model.__name__
        warnings.warn(
            f"A detached job gets only the JSON Schema of {name}, and not its validators or "
            f"defaults. If that will do, give schema={name}.model_json_schema().",
            RuntimeWarning,
            stacklevel=3,
        )
    store, report = app.store, first_report(plan)
    report.state, report.detached = "queued", True
    cluster = store.cluster()
    if not any(worker.runs_files for worker in cluster.workers):
        raise ConfigError(
            "No worker takes detached jobs. Set read_roots and write_roots in their config."
        )
    cluster.resolve(plan.model, None)
    store.reports.publish(report, "", cluster.terms.retention_s)
    app.send_file_job(report.id, msgspec.json.encode(plan).decode())
    deadline = Deadline(_WATCH_S)
    while not (report.committed > report.resumed or report.has_ended or deadline.has_passed):
        time.sleep(0.1)
        with suppress(RedisUnavailableError):  # The job has been accepted, and will go on.
            report = store.reports.get(report.id) or report
    if report.state == "failed":
        raise BatchwellError(report.error)
    return report
