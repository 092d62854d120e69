import json
import urllib.request

import psutil
import pytest
from harness import until

from batchwell import PredictorError
from batchwell.launch import children


def test_flower_shows_busy_workers_queues_and_summaries_and_no_data(site):
    worker, gate, port = site.worker(), site.gate(), children.free_port()
    name = site.report(worker).name
    command = ["celery", "-A", "tasks", "flower", f"--port={port}"]
    flower = site.start(*command, FLOWER_UNAUTHENTICATED_API="true")
    until(lambda: children.is_listening(port))

    def page(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", timeout=60) as reply:
            text = reply.read().decode()
        assert "secret" not in text
        return text

    def api(path):
        return json.loads(page(f"api/{path}"))

    sockets = psutil.Process(flower.pid).net_connections()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    until(lambda: api("workers?status=1").get(name))
    with pytest.raises(PredictorError, match="secret"):
        site.client.infer(["raise"], timeout=60)
    job = site.client.submit(["secret"] * 36, params=gate.params | {"label": "secret"})
    gate.await_arrival()
    until(lambda: api(f"workers?refresh=1&workername={name}")[name].get("active"))
    until(lambda: api("workers?status=1")[name])
    depths = {queue["name"]: queue["messages"] for queue in api("queues/length")["active_queues"]}
    assert (depths["gpu0"], depths["batchwell.bulk.probe"]) == (0, 1), "a job counts once"
    assert ">args<" in page("tasks")
    assert name in page(f"worker/{name}")
    gate.open()
    job.get(60)

    until(lambda: api("tasks").get(job.id, {}).get("state") == "SUCCESS")
    shown = {(t["name"], t["state"], t["args"], t["result"]) for t in api("tasks").values()}
    assert shown == {
        ("batchwell.infer", "FAILURE", "1 row, probe", None),
        ("batchwell.chunk", "SUCCESS", "8 rows, probe", "8 rows"),
        ("batchwell.chunk", "SUCCESS", "4 rows, probe", "4 rows"),
        ("batchwell.gather", "SUCCESS", "36 rows, probe", "36 rows"),
    }
