"""Redis as people run it. Each set-up serves a request and a job, and keeps its secrets."""

import json
import os
import subprocess
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis
from harness import PROBE, column, new_site, program, until

from batchwell import Client, ConfigError, RedisUnavailableError
from batchwell.config.address import Address
from batchwell.launch import children
from batchwell.launch.redis_server import RedisServer, private_redis
from batchwell.system.ports import free_port

SECRET = "hunter2"
PASSWORD, ENCODED = f"{SECRET}/@:;?", f"{SECRET}%2F%40%3A%3B%3F"

# Everything that a worker will tell about itself.
INSPECT = """
    from tasks import app
    ask = app.control.inspect(timeout=60, limit=1)
    print(ask.stats(), ask.conf(with_defaults=True), ask.report())
"""


@pytest.fixture
def port():
    return free_port()


def require_service(site):
    worker, port = site.worker(), free_port()
    command = ["celery", "-A", "tasks", "flower", f"--port={port}"]
    flower = site.start(*command, FLOWER_UNAUTHENTICATED_API="true")
    for rows in (["x" * 100_000], list(range(40))):
        assert column(site.client.infer(rows, timeout=60)) == rows
    until(lambda: children.is_listening(port))

    def page(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", timeout=60) as reply:
            return reply.read().decode()

    until(lambda: "gpu0" in page("api/workers?refresh=1") and "gpu0" in page("api/queues/length"))
    waiting = site.client.submit([1], queue="gpu9")
    until(lambda: waiting.id in page("api/tasks"))
    assert waiting.cancel()
    said = [site.run("batchwell", *words) for words in (["status", "--json"], ["doctor"])]
    assert [done.returncode for done in said] == [0, 0]
    assert json.loads(said[0].stdout)["workers"]
    said += [site.python(INSPECT), page("broker"), worker.log(), flower.log()]
    assert SECRET not in str(said)
    assert "Traceback" not in str(said)


def test_a_password(tmp_path, port):
    url = f"redis://:{ENCODED}@127.0.0.1:{port}/3"
    with private_redis(port, "--requirepass", PASSWORD), new_site(tmp_path, url) as site:
        require_service(site)
        with pytest.raises(RedisUnavailableError, match="Check the password") as caught:
            Client(url.replace("%3F", "")).infer([1])
        assert SECRET not in str(caught.value)


def test_a_redis_that_is_reading_its_data_is_not_said_to_be_missing(tmp_path, port):
    with private_redis(port, "--dir", str(tmp_path)), redis.Redis("127.0.0.1", port) as admin:
        admin.mset({str(key): os.urandom(1024) for key in range(1000)})
        admin.save()
    slowly = ["--key-load-delay", "100000", "--loading-process-events-interval-bytes", "1024"]
    server = RedisServer(tmp_path, port, *slowly).start()
    try:
        until(lambda: children.is_listening(port))
        with pytest.raises(RedisUnavailableError, match="once it has read its data"):
            Client(f"redis://127.0.0.1:{port}/0").infer([1])
    finally:
        children.stop([server])


def test_an_acl_user_who_is_held_to_a_prefix(tmp_path, port):
    url = f"redis://team:{ENCODED}@127.0.0.1:{port}/0?prefix=team"
    with private_redis(port):
        admin = redis.Redis(port=port, host="127.0.0.1")
        rules = f"on >{PASSWORD} ~team:* &* +@all -@dangerous +info"
        admin.execute_command("ACL", "SETUSER", "team", *rules.split())
        with new_site(tmp_path, url) as site:
            require_service(site)
            assert {key.partition(b":")[0] for key in admin.scan_iter()} == {b"team"}
            assert admin.acl_log() == []
            other = site.run("batchwell", "status", BATCHWELL_REDIS_URL=f"redis://127.0.0.1:{port}")
            assert "No worker is up" in other.stdout


def test_tls_with_the_certificate_checked(tmp_path, port):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    flags = f"--tls-port {port} --tls-cert-file {certificate} --tls-key-file {key}"
    flags += f" --tls-ca-cert-file {certificate} --requirepass {SECRET}"
    url = f"rediss://:{SECRET}@127.0.0.1:{port}/0"
    files = f"ssl_ca_certs={certificate}&ssl_certfile={certificate}&ssl_keyfile={key}"
    with private_redis(0, *flags.split()), new_site(tmp_path, f"{url}?{files}") as site:
        require_service(site)
        with pytest.raises(RedisUnavailableError, match=r"CERTIFICATE.*ssl_ca_certs"):
            Client(url).infer([1])


def test_a_unix_socket(tmp_path, port):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        url = f"redis+socket://:{SECRET}@{folder}/redis.sock?db=2"
        flags = ("--unixsocket", f"{folder}/redis.sock", "--requirepass", SECRET)
        with private_redis(port, *flags), new_site(tmp_path, url) as site:
            require_service(site)


def test_valkey(tmp_path, port):
    with (
        private_redis(port, program=program("valkey-server")),
        new_site(tmp_path, f"redis://127.0.0.1:{port}/0") as site,
    ):
        assert "valkey_version" in site.redis.info()
        require_service(site)


def test_a_job_outlives_a_sentinel_failover(tmp_path, port):
    replica_port, sentinel_port, absent_port = (free_port() for _ in range(3))
    hosts = ";".join(f"sentinel://:{SECRET}@127.0.0.1:{p}" for p in (sentinel_port, absent_port))
    url = f"{hosts}/1?master_name=main&sentinel_password={SECRET}-too"
    secured = ("--requirepass", SECRET, "--masterauth", SECRET, "--repl-diskless-sync-delay", "0")
    with ExitStack() as stack:
        master = stack.enter_context(private_redis(port, *secured))
        replica_of = ("--replicaof", "127.0.0.1", str(port))
        stack.enter_context(private_redis(replica_port, *secured, *replica_of))
        direct = redis.Redis("127.0.0.1", port, password=SECRET)
        until(lambda: direct.info().get("slave0", {}).get("state") == "online")
        site = stack.enter_context(new_site(tmp_path, url))
        site.configure(f"lease_s = 4\n{PROBE}")
        site.write(
            "sentinel.conf",
            f"""
            bind 127.0.0.1
            port {sentinel_port}
            requirepass {SECRET}-too
            sentinel monitor main 127.0.0.1 {port} 1
            sentinel auth-pass main {SECRET}
            sentinel down-after-milliseconds main 3000
            sentinel failover-timeout main 5000
            """,
        )
        sentinel = site.start(program("redis-server"), "sentinel.conf", "--sentinel")
        until(lambda: "+slave" in sentinel.log())
        require_service(site)

        gate, rows = site.gate(), list(range(80))
        job = site.client.submit(rows, params=gate.params)
        until(lambda: site.redis.zcard("batchwell:leases") == 2)
        written = direct.info()["master_repl_offset"]
        until(lambda: direct.info()["slave0"]["offset"] >= written)
        with ThreadPoolExecutor() as pool:
            wait = pool.submit(job.get, 80)
            master.kill()
            gate.open()
            assert column(wait.result()) == rows
        assert "+switch-master" in sentinel.log()
        until(lambda: site.run("celery", "-A", "tasks", "inspect", "ping").returncode == 0)
        assert all(SECRET not in log.read_text() for log in tmp_path.glob("[12].log"))


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        (f"redis://:{SECRET}/x@host", "percent-encoded"),
        (f"redis://:12#{SECRET}@host", "percent-encoded"),
        (f"redis://:12?{SECRET}@host", "percent-encoded"),
        (f"redis://:{SECRET}@host?prefx=a", "Did you mean 'prefix'"),
        (f"redis://:{SECRET}@host?ssl_ca_certs=a", "rediss://"),
        (f"sentinel://:{SECRET}@host", "master_name"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        Address.parse(url)
    assert SECRET not in str(caught.value)
