"""`batchwell doctor`: checks this machine, the config, Redis and the workers, and says the fix."""

import runpy
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from batchwell import __version__
from batchwell.celery_ext.app import App
from batchwell.config import settings
from batchwell.errors import BatchwellError, RedisUnavailableError
from batchwell.launch import devices, redis_server
from batchwell.store.server import Server
from batchwell.system.processor import processor_name
from client import queue_depths
from worker_config.node.host import installed_versions

_OLDEST_REDIS = (6, 2)
_NEARLY_FULL = 0.8


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    text: str


def examine() -> Iterator[Finding]:
    for check in (_machine, _config, _cluster):
        try:
            yield from check()
        except BatchwellError as error:
            yield Finding("problem", str(error))
            if isinstance(error, RedisUnavailableError) and not redis_server.find_redis_server():
                yield Finding("warning", f"{redis_server.NOT_INSTALLED}.")


def _machine() -> Iterator[Finding]:
    installed = installed_versions()
    yield Finding("ok", ", ".join(map(" ".join, installed.items())))
    gpus = devices.installed_gpus()
    entries = devices.visible_entries(gpus) if gpus else []
    for number in range(len(entries)):
        if fault := devices.fault_of(queue := f"gpu{number}"):
            yield Finding("problem", f"{queue}: {fault}")
        else:
            yield Finding("ok", f"{queue} is {devices.bind(queue).name}")
    if not entries:
        yield Finding("ok", f"No GPU is visible: workers run on {processor_name()}")
    if "torch" not in installed:
        yield Finding("warning", "torch is not installed, so no built-in model can run here.")
    elif entries:
        yield _driver(_torchs_cuda(), *devices.newest_cuda())


def _torchs_cuda() -> str | None:
    """Read from its file, as importing torch takes seconds, and may fail with a wrong driver."""
    file = metadata.distribution("torch").locate_file("torch/version.py")
    return runpy.run_path(str(file))["cuda"]


def _driver(needed: str | None, major: int, minor: int) -> Finding:
    if needed is None:
        return Finding("problem", "This build of torch cannot use a GPU. Install a CUDA build.")
    found = f"torch is built for CUDA {needed}, and NVIDIA's driver supports CUDA {major}.{minor}"
    # A driver also runs the later minor releases of its CUDA.
    if int(needed.partition(".")[0]) <= major:
        return Finding("ok", found)
    return Finding("problem", f"{found}. Upgrade the driver, or install torch for CUDA {major}.")


def _config() -> Iterator[Finding]:
    path = settings.config_path()
    models = ", ".join(settings.load(path).models)
    yield Finding("ok", f"{path or 'The built-in config'} defines {models}")
    if Path("tasks.py").exists():
        yield Finding(
            "warning",
            "Here `celery -A tasks` means ./tasks.py. For a Batchwell worker, "
            "use `batchwell up` or `python -P -m tasks worker -Q gpu0`.",
        )


def _cluster() -> Iterator[Finding]:
    with App("batchwell") as app:
        for server in {s.address: s for s in (app.store.redis, app.store.results)}.values():
            yield from _redis(server)
        yield from _workers(app)


def _redis(server: Server) -> Iterator[Finding]:
    url = server.address
    server.ping()
    if not (info := server.statistics()):
        yield Finding("warning", f"Redis at {url} answers, but will not show its settings (INFO).")
        return
    version = str(info["redis_version"])
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_REDIS:
        yield Finding("problem", f"Redis at {url} is {version}. Upgrade to 6.2 or later.")
    else:
        yield Finding("ok", f"Redis {version} answers at {url}")
    limit, policy = info.get("maxmemory", 0), info.get("maxmemory_policy", "noeviction")
    if policy != "noeviction":
        yield Finding(
            "warning",
            f"maxmemory-policy is {policy}: a full Redis would drop work. Set it to noeviction.",
        )
    if limit and info["used_memory"] > limit * _NEARLY_FULL:
        share = info["used_memory"] / limit
        yield Finding("warning", f"Redis has used {share:.0%} of its maxmemory. Raise the limit.")
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield Finding("problem", "Redis cannot write to its disk, and so takes no work. Free some.")
    if info.get("evicted_keys"):
        yield Finding("warning", f"Redis has evicted {info['evicted_keys']:,} keys since it began.")
    if not info.get("aof_enabled"):
        yield Finding("warning", "appendonly is off: a restart of Redis loses work. Set it to yes.")


def _workers(app: App) -> Iterator[Finding]:
    workers = app.store.cluster().workers
    if not workers:
        yield Finding("warning", "No worker is up. Start one: `celery -A tasks worker -Q gpu0`.")
    read = queue_depths.read_by(workers)
    for worker in workers:
        yield Finding("ok", f"{worker.name} is {worker.state} with {', '.join(worker.models)}")
        if (theirs := worker.versions["batchwell"]) != __version__:
            yield Finding("warning", f"{worker.name} runs Batchwell {theirs}, not {__version__}.")
    for queue, _, depth, _ in queue_depths.survey(app, workers):
        if depth and queue not in read:
            yield Finding("warning", f"No worker reads {queue}, where {depth:,} messages wait.")
