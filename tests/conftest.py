import gc
import os
import signal
import urllib.request
from contextlib import closing, suppress
from unittest import mock

import fsspec
import pytest
from harness import PROBE, ROOT, new_site, program
from hypothesis import HealthCheck, settings

from batchwell.launch import children
from batchwell.launch.redis_server import private_redis
from batchwell.system.ports import free_port

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=80,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# No test may find the developer's own Redis, config or GPUs.
for name in list(os.environ):
    if name.startswith(("BATCHWELL_", "CELERY_", "FLOWER_", "OMP_")):
        del os.environ[name]
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["BATCHWELL_CACHE"] = str(ROOT / ".pytest_cache/batchwell")
os.environ["XDG_DATA_HOME"] = str(ROOT / ".pytest_cache/data")
# Several tests share the cores, and torch's idle threads would spin on them.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and the tests that send it would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


# These start first, so that no long file is left running alone at the end. They alternate between
# files that keep the cores busy and files that mostly wait.
_LONGEST = [
    "manual",
    "worker_faults",
    "foreign_app",
    "text_kinds",
    "redis_faults",
    "batch_faults",
    "packaging",
    "deployments",
    "transcribe",
    "local",
    "chat_engine",
    "chat_url",
    "chat",
    "predict_row",
    "openai_chat",
    "embed",
    "resume",
    "postgres_faults",
    "postgres_updates",
    "capacity",
    "run_command",
    "reload",
    "commands",
    "up",
    "shared_storage",
    "streaming",
    "compose",
    "gateway_clients",
    "cancel",
    "passing_values",
    "reference_answers",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests import torch and more, which each garbage collection would otherwise walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    rank = {f"test_{name}": place for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


@pytest.fixture(scope="session", autouse=True)
def own_redis():
    """The Redis that `tasks.infer` uses in this process."""
    port = free_port()
    os.environ["BATCHWELL_REDIS_URL"] = url = f"redis://127.0.0.1:{port}/0"
    with private_redis(port):
        yield url


@pytest.fixture(scope="module")
def shared(own_redis, tmp_path_factory):
    """Two workers, for tests that change nothing about them.

    Starting them for each module costs less than leaving them to idle through the whole suite.
    """
    with new_site(tmp_path_factory.mktemp("shared"), own_redis) as site:
        site.configure(
            f"""
            default_model = "echo"
            [models.echo]
            predictor = "predictors:Echo"
            [models.second]
            predictor = "predictors:Scaled"
            options = {{ scale = 2.0 }}
            queues = ["gpu1"]
            {PROBE}"""
        )
        site.workers("gpu0", "gpu1")
        yield site


@pytest.fixture
def site(tmp_path):
    """A Redis of the test's own, and no worker yet."""
    with new_site(tmp_path) as site:
        yield site


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    # Chromium would otherwise call its maker's hosts.
    quiet = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=quiet)


@pytest.fixture
def brief_timing(monkeypatch):
    """For real workers that load a large model for the first time."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/brief_timing"), prepend=os.pathsep)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A MinIO server, and the variables that lead to it."""
    port = free_port()
    url, key = f"http://127.0.0.1:{port}", "test-key-1234"
    server = children.Child(
        "MinIO",
        [
            program("minio"),
            "server",
            "--quiet",
            "--address",
            f"127.0.0.1:{port}",
            tmp_path_factory.mktemp("s3"),
        ],
        env={
            "HOME": str(tmp_path_factory.mktemp("home")),
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": key,
            "MINIO_ROOT_PASSWORD": key,
        },
    )

    def is_ready():
        with suppress(OSError), urllib.request.urlopen(f"{url}/minio/health/cluster"):
            return True

    variables = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": key,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    try:
        children.wait_until(is_ready, [server])
        with mock.patch.dict(os.environ, variables):
            # An instance that an earlier module made would lead to that module's server.
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            store = fsspec.filesystem("s3", use_listings_cache=False)
            store.mkdir("bucket")
            yield store
    finally:
        children.stop([server])


@pytest.fixture(scope="session")
def postgres_server():
    from benchmarks.postgres_server import private_postgres

    program("postgres-pgvector")
    with private_postgres("fsync=off") as url:
        yield url


@pytest.fixture
def database(postgres_server):
    """An empty database, in which pgvector can be installed."""
    from postgres import Database

    with closing(Database(postgres_server)) as database:
        yield database
