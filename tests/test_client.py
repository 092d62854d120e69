import asyncio
import json
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import column, until

from batchwell import Client, PredictorError, RedisUnavailableError, ResultTimeoutError
from batchwell.launch import children
from batchwell.system.ports import free_port


def test_threads_sharing_a_client_each_get_their_own_answers(shared):
    batches = [[caller] * (300 if caller % 50 == 0 else 2) for caller in range(400)]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda b: shared.client.infer(b, timeout=60), batches)) == batches


def test_coroutines_wait_without_blocking_the_loop(shared):
    gate = shared.gate()

    async def main():
        async with Client(shared.url) as client:
            asks = [client.ainfer([row], "probe", gate.params, timeout=60) for row in range(100)]
            held = asyncio.gather(*asks)
            assert await client.ainfer(["free"] * 300, timeout=60) == ["free"] * 300
            assert not held.done()
            gate.open()
            assert [column(got) for got in await held] == [[row] for row in range(100)]
            with pytest.raises(PredictorError):
                await client.ainfer(["raise"], "probe", timeout=60)

    try:
        asyncio.run(main())
    finally:
        gate.open()


def test_infer_leaves_nothing_in_redis_even_after_a_timeout(site):
    with pytest.raises(ResultTimeoutError):
        site.client.infer([bytes(100_000)], timeout=0.1)
    site.worker()
    for rows in ([1], [bytes(100_000)], [1] * 50):
        site.client.infer(rows, timeout=60)
    until(lambda: not site.keys())


def test_it_works_in_gunicorn_workers_forked_after_use(shared):
    shared.write(
        "web.py",
        """
        import json, os
        from batchwell import Client
        from tasks import infer

        client = Client()
        client.infer(["before the fork"], timeout=60)
        infer.delay(["before the fork"]).get(timeout=60)

        def app(environ, respond):
            rows = [environ["PATH_INFO"]]
            got = client.infer(rows, timeout=60) + infer.delay(rows).get(timeout=60)
            respond("200 OK", [])
            return [json.dumps([os.getpid(), got]).encode()]
        """,
    )
    port = free_port()
    flags = ["--preload", "--workers=2", "--threads=4", f"--bind=127.0.0.1:{port}"]
    server = shared.start("gunicorn", *flags, "web:app")
    until(lambda: children.is_listening(port))
    pids = set()

    def get(row):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{row}", timeout=60) as reply:
            pid, got = json.load(reply)
        assert got == [f"/{row}"] * 2
        pids.add(pid)

    with ThreadPoolExecutor(8) as pool:
        until(lambda: list(pool.map(get, range(80))) and len(pids) == 2)
    children.stop([server])
    assert "Traceback" not in server.log()


def test_it_is_harmless_in_an_application_with_its_own_celery_and_names(site):
    site.worker()
    site.write("client.py", "raise SystemExit('the application has its own client.py')")
    site.write(
        "tasks.py",
        """
        from celery import Celery, shared_task
        app = Celery("theirs")
        app.conf.task_always_eager = True

        @shared_task
        def add(a, b):
            return a + b
        """,
    )
    script = f"""
        import celery, tasks
        from batchwell import Client
        with Client({site.url!r}) as client:
            print([len(client.infer([1] * rows, timeout=60)) for rows in (1, 50)])
        print(celery.current_app.main, tasks.add.delay(1, 2).get(), tasks.app.conf.broker_url)
        print([t for t in tasks.app.tasks if "batchwell" in t], tasks.app.conf.accept_content)
    """
    theirs = {"BATCHWELL_REDIS_URL": None, "CELERY_BROKER_URL": "memory://"}
    lines = site.python(script, **theirs).splitlines()
    assert lines == ["[1, 50]", "theirs 3 memory://", "[] ('json',)"]


@pytest.fixture
def refusing_url():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"redis://:hunter2@127.0.0.1:{held.getsockname()[1]}/0"


def test_an_unreachable_redis_is_a_typed_error_without_the_password(refusing_url):
    with Client(refusing_url) as client:
        for call in (lambda: client.infer([1]), lambda: client.job("id")):
            with pytest.raises(RedisUnavailableError, match=r"refused.*batchwell up") as caught:
                call()
            assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "command",
    ["celery -A tasks worker -Q gpu0", "batchwell status", "batchwell doctor", "batchwell up"],
)
def test_commands_say_that_redis_is_unreachable(site, refusing_url, command):
    done = site.run(*command.split(), BATCHWELL_REDIS_URL=refusing_url)
    said = done.stdout + done.stderr
    assert done.returncode == 1
    assert "Cannot use Redis at redis://127.0.0.1" in said
    assert "hunter2" not in said
    assert "Traceback" not in said
