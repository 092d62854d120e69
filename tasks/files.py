"""A detached file job. It runs in a child process, so that the worker stays light."""

import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from batchwell.errors import RedisUnavailableError
from batchwell.store import names
from batchwell.store.records import Stale
from batchwell.system.processes import die_with_parent, how_it_ended
from tasks.base import app
from worker_config.celery_ext import endings
from worker_config.runner import Requeue

if TYPE_CHECKING:
    from worker_config.node.host import Host

_FINAL = ("done", "failed", "cancelled")
_MAX_STARTS = 3
_LOOK_EVERY_S = 0.2


@app.task(name=names.FILE, acks_late=True, ignore_result=True, shared=False)
def file(id: str, plan: str) -> None:
    """If this worker dies, the lease lapses, and another resumes from the checkpoint."""
    assert app.host
    reports, lease = app.store.reports, file.request.properties.get("lease")
    for _ in range(_MAX_STARTS):
        report = reports.get(id)
        if report is None or report.state in _FINAL:  # With no report, it waited past retention_s.
            break
        status = _run(app.host, id, plan, lease)
    if (report := reports.get(id)) and report.state not in _FINAL:
        report.state = "failed"
        report.error = f"Its process on {app.host.name} ended with {how_it_ended(status)}."
        report.error_summary = report.error
        reports.publish(report, "", app.host.settings.retention_s, takes_over=True)
    (endings.of_file_job(report) if report else endings.revoked()).show(file.request)


def _run(host: "Host", id: str, plan: str, lease: str | None) -> int:
    _require(lease)
    roots = (str(host.folder), host.settings.read_roots, host.settings.write_roots)
    command = [sys.executable, "-P", "-m", "batchwell.files"]
    # A file, since a pipe holds only 64 KiB, and `communicate` stops filling it at a timeout.
    with tempfile.TemporaryFile() as order:
        order.write(msgspec.json.encode([id, plan, *roots]))
        order.seek(0)
        process = subprocess.Popen(
            command,
            stdin=order,
            start_new_session=True,
            # Before its imports, as it would outlive a worker that died during them.
            preexec_fn=lambda: die_with_parent(signal.SIGKILL),
        )
    with process:
        try:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_LOOK_EVERY_S)
                if file.is_revoked:
                    app.store.reports.ask_to_stop(id)
                if host.state == "stopping":
                    raise Requeue
                _require(lease)
        finally:
            process.kill()
    return process.returncode


def _require(lease: str | None) -> None:
    """A worker that froze has lost the job, and must not take it back from the one that has it."""
    with suppress(RedisUnavailableError):
        if lease and not app.store.queues.is_held(lease):
            raise Stale
