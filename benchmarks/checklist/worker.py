"""A worker binds its card and answers a Celery task, and the commands and pages describe it."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from urllib.request import urlopen

from sentence_transformers import SentenceTransformer

from batchwell.system.ports import LOOPBACK, free_port
from benchmarks import inputs
from benchmarks.bench import Lines, Service, serving
from benchmarks.checklist.host import DEVICE, HAS_GPU
from benchmarks.verdicts import COSINE, Verdict, agreement, attempt

_DELAY = "import sys, tasks; print(tasks.infer.delay(sys.argv[1:]).get(60).tolist())"


def worker(folder: Path) -> Lines:
    source, texts = inputs.encoder(folder), inputs.texts(None)[:20]
    with serving(f'kind = "embed"\nsource = "{source}"') as service:

        def delay() -> Verdict:
            assert service.device == DEVICE, f"the worker is on {service.device}"
            vectors = json.loads(_python(service, "-c", _DELAY, *texts))
            reference = SentenceTransformer(source, device="cpu").encode(texts)
            return agreement(vectors, reference), f"on {service.device}"

        def status() -> Verdict:
            (found,) = json.loads(command(service, "status", "--json"))["workers"]
            return _memory(found["memory"] and found["memory"]["used"])

        def doctor() -> Verdict:
            lines = command(service, "doctor").splitlines()
            return "ok", " ".join(" ".join(line.split()) for line in lines if "CUDA" in line)

        @cache
        def gateway() -> str:
            service.cluster.start_gateway(port := free_port())
            return f"http://{LOOPBACK}:{port}"

        def metrics() -> Verdict:
            lines = _get(f"{gateway()}/metrics").splitlines()
            used = [line for line in lines if line.startswith("batchwell_gpu_memory_used_bytes")]
            return _memory(float(used[0].split()[-1]) if used else None)

        def page() -> Verdict:
            (found,) = json.loads(_get(f"{gateway()}/pages/status.json"))["workers"]
            return _memory(found["memory"] and found["memory"]["used"])

        yield attempt("`infer.delay`, against the CPU's vectors", delay, COSINE)
        yield attempt("`doctor` finds no problem", doctor)
        for what, check in {"`status`": status, "the metrics": metrics, "the page": page}.items():
            yield attempt(f"The card's memory in {what}", check)


def command(service: Service, *arguments: str) -> str:
    """What `batchwell` prints."""
    return _python(service, "-m", "client", *arguments)


def _python(service: Service, *arguments: str) -> str:
    variables = os.environ | {"BATCHWELL_REDIS_URL": service.cluster.url, "COLUMNS": "200"}
    done = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True)
    said = (done.stdout + done.stderr).decode()
    assert not done.returncode, f"exit status {done.returncode}: {said[-150:]!r}\n{said}"
    return done.stdout.decode()


def _get(url: str) -> str:
    with urlopen(url, timeout=20) as answer:
        return answer.read().decode()


def _memory(used: float | None) -> Verdict:
    assert bool(used) == HAS_GPU, f"it shows {used}"
    return f"{used / 2**30:.1f} GiB" if used else "none", ""
