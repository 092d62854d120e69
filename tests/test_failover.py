"""The primary steps down behind one address, and every open connection stays on it."""

import sys
import time
from contextlib import ExitStack, closing

import pytest
import redis
from harness import PROBE, column, new_site, program, until
from relay import Relay

from batchwell import Client, RedisUnavailableError
from batchwell.celery_ext.app import App
from batchwell.launch.redis_server import private_redis
from batchwell.system.ports import free_port

ROWS = list(range(40))


@pytest.mark.parametrize("server", ["redis-server", "redis-server-6.2"])
def test_callers_the_gateway_and_workers_all_move_to_the_new_primary(tmp_path, server):
    old_port, new_port = free_port(), free_port()
    with ExitStack() as stack:
        for port in (old_port, new_port):
            flags = ("--repl-diskless-sync-delay", "0")
            stack.enter_context(private_redis(port, *flags, program=program(server)))
        old, new = (redis.Redis("127.0.0.1", port) for port in (old_port, new_port))
        new.replicaof("127.0.0.1", old_port)
        relay = stack.enter_context(closing(Relay(old_port)))
        site = stack.enter_context(new_site(tmp_path, f"redis://127.0.0.1:{relay.port}/0"))
        # A gather that only the spare could send would outlast the test's patience.
        site.configure(f"lease_s = 200\n{PROBE}")
        worker, http = site.start_worker(), site.gateway()
        site.await_ready(worker)

        def require_service():
            for rows in (["one"], ROWS):
                assert column(site.client.infer(rows, timeout=60)) == rows
                assert column(http.infer(rows).json()["outputs"]) == rows

        require_service()
        until(lambda: new.exists("batchwell:workers"))
        new.replicaof("no", "one")
        relay.lead_to(new_port)
        old.replicaof("127.0.0.1", new_port)
        until(lambda: old.info().get("master_link_status") == "up")

        require_service()
        until(lambda: not old.pubsub_channels("batchwell:bell:*"))
        with new.pubsub(ignore_subscribe_messages=True) as events:
            events.psubscribe("*celeryev/worker.heartbeat")
            until(events.get_message)
        ping = (sys.executable, "-P", "-m", "tasks", "inspect", "ping")
        until(lambda: site.run(*ping).returncode == 0)
        reconnects = worker.log().count("Redis has failed over")
        time.sleep(2.5)
        assert 0 < worker.log().count("Redis has failed over") == reconnects


def test_a_caller_that_only_reads_leaves_an_old_primary_that_shows_no_worker(site):
    port = free_port()
    with (
        private_redis(port),
        closing(Relay(port)) as relay,
        App.for_caller(f"redis://127.0.0.1:{relay.port}/0") as app,
    ):
        assert not app.store.cluster().workers
        site.worker()
        relay.lead_to(site.redis.connection_pool.connection_kwargs["port"])
        redis.Redis("127.0.0.1", port).replicaof("127.0.0.1", free_port())
        until(lambda: app.store.cluster().workers)


def test_an_address_that_stays_on_a_replica_is_named_as_the_cause(site):
    site.redis.replicaof("127.0.0.1", free_port())
    with Client(site.url) as client, pytest.raises(RedisUnavailableError, match="at the primary"):
        client.submit([1])


def test_celery_does_not_take_a_refusal_for_a_lost_connection(site):
    site.redis.config_set("min-replicas-to-write", 1)
    with App.for_caller(site.url) as app, pytest.raises(RedisUnavailableError, match="NOREPLICAS"):
        app.backend.set_chord_size("group", 1)
    assert site.redis.info("errorstats")["errorstat_NOREPLICAS"]["count"] == 1
