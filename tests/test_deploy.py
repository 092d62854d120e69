"""The files in deploy/, as far as they can be tried with no cluster."""

import re
import signal

import pytest
import yaml
from harness import FILE_MODELS, ROOT, Http, until
from prometheus_client.parser import text_string_to_metric_families
from rows import json_lines, numbered

from batchwell.config import settings
from batchwell.launch import children
from batchwell.system.ports import free_port
from client.gateway import server

FOLDER = ROOT / "deploy/kubernetes"
OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each
    for name in ("workers", "gateway", "autoscaling")
    for each in yaml.safe_load_all((FOLDER / f"{name}.yaml").read_text())
}
WORKER, GATEWAY = (
    OBJECTS["Deployment", f"batchwell-{name}"]["spec"]["template"] for name in ("worker", "gateway")
)
SCALER = OBJECTS["ScaledObject", "batchwell-worker"]["spec"]
(SCRAPE,) = OBJECTS["ServiceMonitor", "batchwell"]["spec"]["endpoints"]
SLURM = ROOT / "deploy/slurm.sbatch"


def test_the_objects_name_one_another():
    service, monitor = OBJECTS["Service", "batchwell"], OBJECTS["ServiceMonitor", "batchwell"]
    assert service["spec"]["selector"] == GATEWAY["metadata"]["labels"]
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    (port,), (container,) = service["spec"]["ports"], GATEWAY["spec"]["containers"]
    assert container["ports"] == [{"name": port["targetPort"], "containerPort": 8000}]
    assert SCRAPE["port"] == port["name"]
    assert ("Deployment", SCALER["scaleTargetRef"]["name"]) in OBJECTS
    (config,) = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["configMapGenerator"]
    assert WORKER["spec"]["volumes"][0]["configMap"]["name"] == config["name"]
    assert settings.load(FOLDER / config["files"][0]).models


def test_the_gateways_grace_period_outlasts_its_shutdown():
    _, pause = GATEWAY["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    needed = int(pause) + server._GRACE_S + server._ERROR_REPLIES_S
    assert GATEWAY["spec"]["terminationGracePeriodSeconds"] > needed


def test_the_pods_commands_probes_and_metrics_work_from_no_worker_up(site):
    (worker,), (gateway,) = WORKER["spec"]["containers"], GATEWAY["spec"]["containers"]
    secret = {"redis-url": site.url, "api-key": "key"}

    def variables(container):
        return {
            each["name"]: each.get("value") or secret[each["valueFrom"]["secretKeyRef"]["key"]]
            for each in container["env"]
        }

    def is_ready():
        probe = worker["readinessProbe"]["exec"]["command"]
        return site.run(*probe, **variables(worker)).returncode == 0

    def samples(name, **labels):
        key = secret[SCRAPE["authorization"]["credentials"]["key"]]
        text = http.get("/metrics", headers={"Authorization": f"Bearer {key}"}).text
        every = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return [s for s in every if s.name == name and labels.items() <= s.labels.items()]

    port = free_port()
    command = [*gateway["command"], "--host=127.0.0.1", f"--port={port}"]
    http = Http(site.start(*command, **variables(gateway)), port, "http")
    until(lambda: children.is_listening(port))
    for probe in ("readinessProbe", "livenessProbe"):
        assert http.get(gateway[probe]["httpGet"]["path"]).status_code == 200
    assert not is_ready()

    queries = {trigger["name"]: trigger["metadata"]["query"] for trigger in SCALER["triggers"]}
    metric = {name: re.search(r"batchwell_\w+", query)[0] for name, query in queries.items()}
    assert http.infer([1], headers={"Authorization": "Bearer key"}).status_code == 503
    assert samples(metric["refused"], status="503", route="POST:/v1/infer")
    gate = site.gate()
    job = site.client.submit([1], params=gate.params)
    until(lambda: sum(sample.value for sample in samples(metric["waiting"])) == 1)

    process = site.start(*worker["command"], **variables(worker) | {"BATCHWELL_DEVICE": "cpu"})
    until(is_ready)
    gate.await_arrival()
    until(lambda: any(sample.labels["worker"] for sample in samples(metric["busy"])))
    process.terminate()
    until(lambda: not is_ready())
    gate.open()
    assert (len(job.get(60)), process.wait(60)) == (1, 0)


def test_a_slurm_job_that_runs_out_of_time_queues_itself_and_resumes(site):
    site.configure(FILE_MODELS)
    site.write("scontrol", '#!/bin/sh\necho "$@" > requeued')
    (site.folder / "scontrol").chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "PATH": f"{site.folder}:{site.variables()['PATH']}"}
    gate, input = site.gate(), numbered(site.folder / "in.csv", 300)
    command = ["bash", SLURM, input, "-o", "out.jsonl", "--param", f"gate={gate.params['gate']}"]

    first = site.start(*command, **slurm)
    gate.await_arrival()
    first.send_signal(signal.SIGUSR1)
    assert first.wait(60) == 130
    assert (site.folder / "requeued").read_text() == "requeue 7\n"

    (site.folder / "requeued").unlink()
    gate.open()
    assert site.run(*command, **slurm).returncode == 0
    outputs = [row["output"] for row in json_lines(site.folder / "out.jsonl")]
    assert outputs == [[n, 2 * n] for n in range(300)]
    assert not (site.folder / "requeued").exists()


@pytest.mark.parametrize("flag", ["--restart", "--no-such-flag"])
def test_a_slurm_job_fails_with_a_wrong_flag(site, flag):
    done = site.run("bash", SLURM, "in.csv", "-o", "out.csv", flag)
    assert (done.returncode, flag in done.stderr) == (2, True)
