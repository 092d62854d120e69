"""The gateway's keys, TLS and limits, and what it does when its workers or Redis go."""

import datetime
import gzip
import ipaddress
import queue
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import requests
import tritonclient.grpc as triton
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from harness import PROBE, column, gateway_site, new_site, until
from tritonclient.grpc import service_pb2 as pb

from batchwell.launch import children
from batchwell.launch.redis_server import private_redis
from batchwell.system.ports import free_port

KEY = {"authorization": "Bearer second"}
LIMIT = 200_000


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    config = f'default_model = "probe"\n{PROBE}[models.echo]\npredictor = "predictors:Echo"'
    flags = [f"--max-body-bytes={LIMIT}", "--max-concurrency=8"]
    with gateway_site(folder, config, *flags, BATCHWELL_API_KEY="first, second") as site:
        site.http.headers.update(KEY)
        yield site


def tensors(size=1):
    tensor = triton.InferInput("x", [1, size], "UINT8")
    return [tensor.set_data_from_numpy(np.zeros((1, size), np.uint8))]


def in_flight(api):
    return api.get("/pages/status.json").json()["in_flight"]


@pytest.mark.parametrize(
    ("flags", "key", "said"),
    [
        (["--host=0.0.0.0"], None, "Set BATCHWELL_API_KEY, or give --no-key"),
        (["--no-key"], "key", "Drop one"),
        ([], " ,", "printable ASCII"),
        (["--tls-cert=missing.pem"], None, "missing.pem for TLS. No such file"),
        (["--tls-cert=batchwell.toml"], None, "in PEM"),
    ],
)
def test_it_will_not_start_unsafely(site, flags, key, said):
    done = site.run("batchwell", "serve", f"--port={free_port()}", *flags, BATCHWELL_API_KEY=key)
    assert (done.returncode, done.stderr.count("\n"), said in done.stderr) == (1, 1, True)


def test_only_liveness_and_readiness_are_open_over_http(guarded):
    api = guarded.http
    described = api.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in described.items() for method in methods]
    routes += [
        ("get", path) for path in ("/", "/docs", "/openapi.json", "/pages/status.json", "/no")
    ]
    for offered in (None, "Bearer", "Bearer secon", "Bearer first, second", "second", "Bearer é"):
        statuses = {
            (method, path): api.request(
                method, path, headers={"authorization": offered}
            ).status_code
            for method, path in routes
        }
        answered = {path for (_, path), status in statuses.items() if status != 401}
        assert answered == {"/v2/health/live", "/v2/health/ready"}
    assert api.infer([1], headers={"authorization": "bearer first"}).ok


def test_a_browsers_password_may_read_and_not_send(guarded):
    api = guarded.http
    asked = api.get("/", headers={"authorization": None, "accept": "text/html"})
    assert asked.headers["www-authenticate"].startswith("Basic")
    assert api.get("/", auth=("anyone", "first")).ok
    assert api.post("/v1/infer", auth=("anyone", "first"), json={"inputs": [1]}).status_code == 401


def test_only_liveness_and_readiness_are_open_over_grpc(guarded):
    service, answered = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"], set()
    with grpc.insecure_channel(guarded.http.address) as channel:
        for method in service.methods:
            call = channel.unary_stream(f"/{service.full_name}/{method.name}")
            replies = call(b"", metadata=[("authorization", "Bearer wrong")])
            if isinstance(next_or_error(replies), bytes):
                answered.add(method.name)
            else:
                assert replies.code().name in ("UNAUTHENTICATED", "UNIMPLEMENTED")
    assert answered == {"ServerLive", "ServerReady"}
    with triton.InferenceServerClient(guarded.http.address) as client:
        assert client.infer("probe", tensors(), headers=KEY).as_numpy("size") == [1]


def next_or_error(replies):
    try:
        return next(replies)
    except grpc.RpcError as error:
        return error


def test_a_large_body_is_refused_however_it_comes(guarded):
    api, body = guarded.http, b'{"inputs": ["%b"]}' % (b"a" * (LIMIT - 16))
    assert len(body) == LIMIT and api.post("/v1/infer", data=body).ok
    assert api.post("/v1/infer", data=body + b" ").status_code == 413
    assert api.post("/v1/infer", data=iter([body, b" "])).status_code == 413
    swells = gzip.compress(bytes(100 * LIMIT))
    assert (
        api.post("/v1/infer", data=swells, headers={"content-encoding": "gzip"}).status_code == 413
    )
    head = (
        b"POST /v1/infer HTTP/1.1\r\nauthorization: Bearer first\r\ncontent-length: 9999999\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", api.port), 30) as unsent:
        unsent.sendall(head)
        assert unsent.recv(12) == b"HTTP/1.1 413"
    with triton.InferenceServerClient(api.address) as client:
        for compression in (None, "gzip"):
            with pytest.raises(triton.InferenceServerException, match="RESOURCE_EXHAUSTED"):
                client.infer(
                    "probe", tensors(LIMIT), headers=KEY, compression_algorithm=compression
                )


def test_endless_headers_are_cut_off(guarded):
    with socket.create_connection(("127.0.0.1", guarded.http.port), 30) as caller:
        caller.sendall(b"GET / HTTP/1.1\r\nlong: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                caller.sendall(b"a" * 2**16)


@pytest.mark.parametrize(
    ("callers", "row"), [(8, "a"), (4, "a" * (LIMIT - 1000))], ids=["many", "large"]
)
def test_beyond_its_limits_it_sheds_and_the_rest_are_answered(guarded, callers, row):
    api, gate = guarded.http, guarded.gate()

    def hold(number):
        # While its body is on its way, the request that looks for the limit may take its room.
        return until(lambda: api.infer([number, row], params=gate.params))

    with ThreadPoolExecutor(callers) as pool:
        held = [pool.submit(hold, number) for number in range(callers)]
        until(lambda: in_flight(api) == callers)
        refused = until(lambda: api.infer([row], "unknown").status_code == 429) and api.infer([row])
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        with (
            triton.InferenceServerClient(api.address) as client,
            pytest.raises(triton.InferenceServerException, match=r"EXHAUSTED.*under way"),
        ):
            client.infer("probe", tensors(len(row)), headers=KEY)
        assert api.get("/metrics").ok and api.get("/v2/health/ready").ok
        gate.open()
        assert [column(each.result().json()["outputs"])[0] for each in held] == list(range(callers))
    assert api.infer([row]).ok


def test_overloaded_it_gives_every_accepted_request_its_own_answer(guarded):
    def ask(number):
        reply = guarded.http.infer([number], params={"sleep": 0.02})
        assert reply.status_code == 429 or column(reply.json()["outputs"]) == [number]
        return reply.status_code

    with ThreadPoolExecutor(24) as pool:
        assert set(pool.map(ask, range(600))) == {200, 429}
    until(lambda: not guarded.keys())


def test_a_full_queue_is_429_with_its_own_advice(site):
    site.configure(f"max_waiting = 1\n{PROBE}")
    worker, api, gate = site.start_worker(), site.gateway(), site.gate()
    site.await_ready(worker)

    def submit():
        reply = api.infer([1] * 100, path="/v1/jobs", params=gate.params)
        return reply.status_code != 202 and [reply]

    (reply,) = until(submit)
    assert (reply.status_code, "max_waiting" in reply.text) == (429, True)
    assert int(reply.headers["retry-after"]) >= 1


def test_without_a_key_other_sites_pages_are_refused(site):
    api = site.gateway()
    assert api.get("/v2", headers={"origin": api.url, "host": api.address}).ok
    assert api.get("/v2", headers={"host": f"localhost:{api.port}"}).ok
    assert api.infer([1], headers={"origin": "http://other.invalid"}).status_code == 403
    assert api.get("/v2", headers={"host": "other.invalid"}).status_code == 403
    assert site.gateway("--no-key").get("/v2", headers={"host": "other.invalid"}).ok


def test_tls_covers_both_protocols(guarded):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, loopback = (
        datetime.datetime.now(datetime.UTC),
        x509.IPAddress(ipaddress.ip_address("127.0.0.1")),
    )
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(1))
        .add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (cert := guarded.folder / "cert.pem").write_bytes(signed.public_bytes(pem))
    guarded.write(
        "key.pem", key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain).decode()
    )
    api = guarded.gateway("--tls-cert", "cert.pem", "--tls-key", "key.pem")
    api.verify = str(cert)
    assert column(api.infer([7]).json()["outputs"]) == [7]
    with triton.InferenceServerClient(api.address, ssl=True, root_certificates=cert) as client:
        assert client.infer("echo", tensors(2**23)).as_numpy("output").shape == (1, 2**23)
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://{api.address}/v2", timeout=30)


def test_on_sigterm_it_answers_what_is_under_way(guarded):
    api, gate, ended = guarded.gateway(), guarded.gate(), queue.Queue()
    with ThreadPoolExecutor() as pool, triton.InferenceServerClient(api.address) as client:
        client.start_stream(lambda result, error: ended.put(error))
        over_http = pool.submit(api.infer, [1], params=gate.params)
        over_grpc = pool.submit(client.infer, "probe", tensors(), parameters=gate.params)
        until(lambda: in_flight(api) == 2)
        api.process.send_signal(signal.SIGTERM)
        until(lambda: not children.is_listening(api.port))
        assert "stopping" in ended.get(timeout=60).message()
        gate.open()
        assert over_http.result().ok and over_grpc.result().as_numpy("row") == [[0]]
        assert api.process.wait(60) == 0
    assert "Traceback" not in api.process.log()


def test_a_deadline_holds_while_redis_is_silent(site):
    worker, api = site.start_worker(), site.gateway()
    site.await_ready(worker)
    assert api.infer([1]).ok
    redis = psutil.Process(site.redis.info()["process_id"])
    redis.suspend()
    try:
        assert api.infer([1], headers={"X-Timeout": "0.2"}).status_code in (503, 504)
        until(lambda: "has been silent" in api.infer([1], headers={"X-Timeout": "5"}).text)
    finally:
        redis.resume()
    until(lambda: api.infer([1]).ok)


def test_with_no_worker_or_no_redis_it_says_503_and_recovers(tmp_path):
    port = free_port()
    with new_site(tmp_path, f"redis://127.0.0.1:{port}/0") as site:
        api, gate = site.gateway(), site.gate()
        assert "Cannot use Redis" in (reply := api.infer([1])).text and reply.status_code == 503
        assert "batchwell_redis_up 0" in api.get("/metrics").text
        assert api.post("/v2/repository/index").status_code == 503
        assert api.get("/v2/health/ready").json() == {"ready": False}
        with private_redis(port), ThreadPoolExecutor() as pool:
            assert "No live worker" in (reply := api.infer([1])).text and reply.status_code == 503
            assert reply.headers["retry-after"] and api.get("/v2/health/live").ok
            worker = site.worker()
            assert api.infer([1]).ok and api.get("/v2/health/ready").ok
            stranded = pool.submit(api.infer, [1], params=gate.params)
            gate.await_arrival()
            worker.kill()
            assert stranded.result().status_code == 503
            assert 'queue="batchwell.requests.probe"' in api.get("/metrics").text
