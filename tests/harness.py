"""A private Redis, and the real commands run against it."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import forked
import psutil
import pytest
import requests

from batchwell import Client
from batchwell.config.address import Address
from batchwell.launch import children
from batchwell.launch.redis_server import private_redis
from batchwell.store.queues import Queues
from batchwell.store.registry import Registry
from batchwell.store.server import Server
from batchwell.system.ports import free_port

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
PATIENCE_S = 90

PROBE = """
[models.probe]
predictor = "predictors:Probe"
chunk_rows = 8
"""
FILE_MODELS = """
default_model = "vectors"
[models.vectors]
predictor = "predictors:Vectors"
"""
DESCRIBES = """
[models.describes]
predictor = "predictors:Describes"
"""
QUICK_LEASES = f"lease_s = 2\n{PROBE}"


def until(condition, timeout=PATIENCE_S):
    """The first true value of `condition`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.02 + waited / 20, 0.25))  # Polling takes the cores from what is awaited.
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def program(name):
    found = shutil.which(name, path=f"{BIN}{os.pathsep}{os.environ['PATH']}")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def column(outputs, name="row"):
    return [output[name] for output in outputs]


class Gate:
    """Holds a Probe's micro-batches inside the model until the test opens it."""

    def __init__(self, path):
        self._path = path
        self.params = {"gate": str(path)}

    def await_arrival(self):
        until(self._path.with_suffix(".reached").exists)

    def open(self):
        self._path.touch()

    def close(self):
        self._path.unlink()


class Log:
    """The micro-batches that Probes have been given, on any worker."""

    def __init__(self, path):
        self._path = path
        self.params = {"log": str(path)}
        path.touch()

    def calls(self):
        return [json.loads(line) for line in self._path.read_text().splitlines()]

    def rows(self):
        return [row for call in self.calls() for row in call]


class Http(requests.Session):
    """A caller of a gateway."""

    def __init__(self, process, port, scheme):
        super().__init__()
        self.process, self.port = process, port
        self.address = f"127.0.0.1:{port}"
        self.url = f"{scheme}://{self.address}"
        self.trust_env = False
        self.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=64))

    def request(self, method, path, **options):
        return super().request(method, self.url + path, **{"timeout": PATIENCE_S} | options)

    def infer(self, inputs, model=None, path="/v1/infer", headers=None, stream=False, **fields):
        body = {"inputs": inputs, "model": model, **fields}
        return self.post(path, json=body, headers=headers, stream=stream)

    def send_examples(self, *models):
        """Send the examples of the API's page, which must all work. Gives each model and path."""
        sent = []
        listed = self.get("/pages/docs.json").json()["models"]
        for model in (each for each in listed if not models or each["name"] in models):
            for path, body in model["bodies"].items():
                reply = self.post(path.format(model=model["name"], version=1), json=body)
                assert reply.ok and "event: error" not in reply.text, (path, body, reply.text)
                sent.append((model["name"], path))
        return sent


class Site:
    """A working directory, a Redis URL, and the processes started with them."""

    def __init__(self, folder, url, stack):
        self.folder, self.url = folder, url
        self.redis = Server(Address.parse(url))
        self.client = stack.enter_context(Client(url))
        self._started = []
        stack.callback(self._kill_all)
        shutil.copy(ROOT / "tests/predictors.py", folder)
        self.configure(PROBE)

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))

    def configure(self, text):
        self.write("batchwell.toml", text)

    def gate(self):
        return Gate(self.folder / f"gate-{time.monotonic_ns()}")

    def log(self):
        return Log(self.folder / f"log-{time.monotonic_ns()}")

    def variables(self, **changes):
        """This site's environment. None removes a variable."""
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        variables = os.environ | {"BATCHWELL_REDIS_URL": self.url, "PATH": path} | changes
        return {name: value for name, value in variables.items() if value is not None}

    def start(self, *command, **variables):
        log, name = self.folder / f"{len(self._started)}.log", " ".join(map(str, command))
        options = {"cwd": self.folder, "env": self.variables(**variables)}
        with log.open("wb") as output:
            if forked.can_run(command, variables):
                process = forked.Forked(name, command, **options, stdout=log, stderr=log)
            else:
                process = children.Child(name, command, **options, stdout=output, stderr=output)
        process.log = log.read_text
        self._started.append(process)
        return process

    def start_worker(self, queue="gpu0", *flags, app=None, **variables):
        """With `app`, by Celery's own command, which takes longer as it imports Flower."""
        celery = ["celery", "-A", app] if app else [sys.executable, "-P", "-m", "tasks"]
        return self.start(
            *celery, "worker", "-Q", queue, *flags, **{"PROBE_TAG": queue} | variables
        )

    def worker(self, *arguments, **options):
        return self.await_ready(self.start_worker(*arguments, **options))

    def workers(self, *queues):
        return [self.await_ready(worker) for worker in list(map(self.start_worker, queues))]

    def gateway(self, *flags, **variables):
        port = free_port()
        process = self.start("batchwell", "serve", f"--port={port}", *flags, **variables)
        until(lambda: process.require_running() or "Gateway: " in process.log())
        return Http(process, port, "https" if "--tls-cert" in flags else "http")

    def await_ready(self, worker, timeout=PATIENCE_S):
        def is_ready():
            worker.require_running()
            report = self.report(worker)
            return report and report.state == "ready"

        until(is_ready, timeout)
        time.sleep(0.06)  # The age at which a caller renews its view of the workers.
        return worker

    def reports(self):
        return Registry(self.redis).read()[1]

    def depth(self, queue):
        return Queues(self.redis).depths([], [queue])[queue]

    def report(self, worker):
        return next((report for report in self.reports() if report.pid == worker.pid), None)

    def keys(self, *kinds):
        """The keys that hold callers' work, or only those of these kinds."""
        kinds = kinds or ("batchwell:payload:", "batchwell:record:", "celery-task-meta-")
        return sorted(key for kind in kinds for key in self.redis.keys(f"{kind}*"))

    def run(self, *command, timeout=PATIENCE_S, **variables):
        options = {"cwd": self.folder, "env": self.variables(**variables), "timeout": timeout}
        if forked.can_run(command, variables):
            return forked.run(command, **options)
        return subprocess.run(command, **options, capture_output=True, text=True)

    def python(self, script, **variables):
        """What the script prints. It must end well, and say nothing on its way out."""
        done = self.run(sys.executable, "-c", textwrap.dedent(script), **variables)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    def _kill_all(self):
        for process in self._started:
            process.kill()
            process.wait()
            print(f"--- {process.name}\n{process.log()[-4000:]}")


@contextmanager
def new_site(folder, url=None):
    with ExitStack() as stack:
        if url is None:
            port = free_port()
            stack.enter_context(private_redis(port))
            url = f"redis://127.0.0.1:{port}/0"
        yield Site(folder, url, stack)


@contextmanager
def gateway_site(folder, config, *flags, **variables):
    """With one worker, and `http` for its gateway, which must log no failure of its own."""
    with new_site(folder) as site:
        site.configure(config)
        worker = site.start_worker()
        site.http = site.gateway(*flags, **variables)
        site.await_ready(worker)
        yield site
        assert "Traceback" not in (log := site.http.process.log()) and "error=" not in log
