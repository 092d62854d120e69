"""docker-compose.yml, as far as it can be tried without a container engine."""

import json
import subprocess
import urllib.error
import urllib.request
from base64 import b64encode

import pytest
from harness import ROOT, new_site, program, until

from batchwell.launch import children
from batchwell.system.ports import free_port

PASSWORDS = {"REDIS_PASSWORD": "forRedis", "FLOWER_PASSWORD": "forFlower"}


def compose(variables):
    command = [program("docker-compose"), "--env-file=/dev/null", "--profile=cpu", "config"]
    return subprocess.run(
        [*command, "--format=json"], cwd=ROOT, env=variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def services():
    return json.loads(compose(PASSWORDS).stdout)["services"]


@pytest.mark.parametrize("missing", PASSWORDS)
def test_there_is_no_default_password(missing):
    done = compose(PASSWORDS | {missing: ""})
    assert (done.returncode != 0, missing in done.stderr) == (True, True)


def test_ports_are_on_loopback_and_each_gpu_worker_has_its_card(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3
    for number in "01":
        (device,) = services[f"gpu{number}"]["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == [number]
    assert "deploy" not in services["cpu"]


def test_the_gateways_files_are_on_a_volume(services):
    (volume,) = services["gateway"]["volumes"]
    assert services["gateway"]["command"][-2:] == ["--files", volume["target"]]


def test_the_gateway_will_not_start_without_its_key(services, site):
    gateway = services["gateway"]
    done = site.run(
        *gateway["command"], BATCHWELL_API_KEY=gateway["environment"]["BATCHWELL_API_KEY"]
    )
    assert (done.returncode, "Set BATCHWELL_API_KEY" in done.stderr) == (1, True)


def test_the_services_own_commands_work_together_on_loopback(services, tmp_path):
    port, flower_port = free_port(), free_port()
    url = services["cpu"]["environment"]["BATCHWELL_REDIS_URL"]
    url = url.replace("redis:6379", f"127.0.0.1:{port}")
    here = {"BATCHWELL_REDIS_URL": url, "BATCHWELL_DEVICE": None, "FLOWER_ADDRESS": "127.0.0.1"}
    with new_site(tmp_path, url) as site:

        def start(name, *flags):
            service = services[name]
            return site.start(*service["command"], *flags, **service["environment"] | here)

        def is_healthy(name, *flags):
            _, command, *rest = services[name]["healthcheck"]["test"]
            variables = services[name]["environment"] | here
            return site.run(command, *flags, *rest, **variables).returncode == 0

        start("redis", "--bind", "127.0.0.1", "--port", str(port))
        until(lambda: is_healthy("redis", "-p", str(port)))
        assert not is_healthy("gpu0")
        for name in ("gpu0", "gpu1", "cpu"):
            start(name)
            until(lambda: is_healthy(name))  # noqa: B023
            assert site.client.infer([1], queue=name, timeout=60)[0]["row"] == 1
        assert "warning" not in site.run("batchwell", "doctor").stdout

        gateway_port = free_port()
        start("gateway", "--host=127.0.0.1", f"--port={gateway_port}", "--files=files")
        _, *check = services["gateway"]["healthcheck"]["test"]
        check = [part.replace(":8000", f":{gateway_port}") for part in check]
        until(lambda: site.run(*check).returncode == 0)

        start("flower", f"--port={flower_port}")
        until(lambda: children.is_listening(flower_port))
        request = urllib.request.Request(f"http://127.0.0.1:{flower_port}/")
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(request)
        request.add_header("Authorization", f"Basic {b64encode(b'admin:forFlower').decode()}")
        with urllib.request.urlopen(request) as reply:
            assert reply.status == 200
