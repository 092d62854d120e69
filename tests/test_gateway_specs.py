"""Clauses of the Open Inference Protocol, Triton's extensions, gRPC and Prometheus's format."""

import json
import re
import signal
from collections import defaultdict

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from harness import PATIENCE_S, gateway_site
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from batchwell.data.signature import Tensor
from client.gateway.oip import datatypes

MODELS = """
default_model = "echo"
[models.absent]
predictor = "predictors:Echo"
queues = ["gpu7"]
""" + "".join(
    f'[models.{name.lower()}]\npredictor = "predictors:{name}"\n'
    for name in ("Echo", "Quotes", "Sums", "Weighs")
)
ONE = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [7]}]}
JSON_LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with gateway_site(tmp_path_factory.mktemp("specs"), MODELS) as site:
        yield site


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.http.address) as found:
        yield found


def one_row(model):
    request = pb.ModelInferRequest(model_name=model)
    request.inputs.add(name="x", datatype="INT64", shape=[1]).contents.int64_contents.append(7)
    return request


def test_the_index_gives_reasons_and_can_keep_to_ready_models(served, channel):
    def index(**body):
        found = served.http.post("/v2/repository/index", **body).json()
        return {each["name"]: (each["state"], each["reason"]) for each in found}

    every, ready = index(), index(json={"ready": True})
    state, reason = every.pop("absent")
    assert state == "UNAVAILABLE" and "No live worker" in reason
    assert every == ready and ready["echo"] == ("READY", "")
    found = GRPCInferenceServiceStub(channel).RepositoryIndex(pb.RepositoryIndexRequest(ready=True))
    assert [each.name for each in found.models] == list(ready)


def test_a_model_that_is_not_ready_says_so_in_the_protocols_fields(served):
    reply = served.http.get("/v2/models/absent/ready")
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "5")
    found = reply.json()
    assert "No live worker" in found.pop("error") and found == {"name": "absent", "ready": False}


def test_the_body_may_name_the_model_as_the_extensions_example_does(served):
    reply = served.http.post("/v2/models/echo/infer", json=ONE | {"model_name": "echo"})
    assert reply.json()["outputs"][0]["data"] == [7]


def test_reserved_parameters_never_reach_the_model(served):
    def infer(**parameters):
        return served.http.post("/v2/models/echo/infer", json=ONE | {"parameters": parameters})

    assert "parameters" in served.http.get("/v2").json()["extensions"]
    assert infer(sequence_id=0, sequence_start=False, sequence_end=False, triton_new=1).ok
    assert infer(sequence_end=True).json()["error"].startswith("parameters.sequence_end: it is not")


def test_a_raw_binary_request_is_the_models_one_input(served):
    def infer(model, data):
        return served.http.post(f"/v2/models/{model}/infer", data=data, headers={JSON_LENGTH: "0"})

    def output(name, dtype, *request):
        reply = infer(*request)
        start = int(reply.headers[JSON_LENGTH])
        for each in json.loads(reply.content[:start])["outputs"]:
            end = start + each["parameters"]["binary_data_size"]
            if each["name"] == name:
                return np.frombuffer(reply.content[start:end], dtype).tolist()
            start = end
        return None

    assert output("sum", "f4", "sums", np.array([1, 2, 4], "f4").tobytes()) == [7]
    assert output("size", "i8", "weighs", b"\xff\0\0") == [3]
    assert infer("sums", b"12345").status_code == 400
    assert infer("echo", b"1234").json()["error"].startswith(f"{JSON_LENGTH}: 0 is for")


@pytest.mark.parametrize(
    ("known", "shape"),
    [([-1], [6]), ([-1, 2], [3, 2]), ([-1, -1, 2], [1, 3, 2]), ([-1, -1, -1], None), (None, None)],
)
def test_a_raw_bodys_shape_follows_from_the_models(known, shape):
    found = datatypes.whole_body(Tensor("x", "float32", known), bytearray(24))
    assert (found and found.shape) == shape


def test_a_second_message_to_a_unary_method_is_not_dropped_in_silence(channel):
    call = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
    with pytest.raises(grpc.RpcError) as caught:
        call(iter([one_row("echo").SerializeToString()] * 2))
    assert caught.value.code() is grpc.StatusCode.UNIMPLEMENTED


def test_a_status_in_any_script_fits_a_clients_limit_on_trailers(served):
    request = pb.ModelInferRequest(model_name="quotes")
    tensor = request.inputs.add(name="x", datatype="BYTES", shape=[1])
    tensor.contents.bytes_contents.append("🙂".encode() * 900)
    limit = [("grpc.absolute_max_metadata_size", 8192)]
    with (
        grpc.insecure_channel(served.http.address, limit) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert caught.value.details().count("🙂") > 500


def test_grpcs_health_service_follows_the_workers_and_needs_no_key(site):
    http = site.gateway(BATCHWELL_API_KEY="key")
    name = HealthCheckResponse.ServingStatus.Name
    with grpc.insecure_channel(http.address) as channel:
        stub = HealthStub(channel)

        def check(service=""):
            return name(stub.Check(HealthCheckRequest(service=service)).status)

        def watch(service=""):
            answers = stub.Watch(HealthCheckRequest(service=service), timeout=PATIENCE_S)
            return (name(each.status) for each in answers)

        changes = watch()
        assert check() == next(changes) == "NOT_SERVING"
        site.start_worker()
        assert next(changes) == check() == check("inference.GRPCInferenceService") == "SERVING"
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check("other")
        assert next(watch("other")) == "SERVICE_UNKNOWN"
        http.process.send_signal(signal.SIGTERM)
        assert next(changes) == "NOT_SERVING"
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            next(changes)
    http.process.wait(PATIENCE_S)
    assert "Traceback" not in http.process.log()


def test_the_metrics_keep_to_the_text_format(served):
    assert served.http.infer([1], "echo").ok
    reply = served.http.get("/metrics")
    assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    families = list(text_string_to_metric_families(reply.text))
    series = [(s.name, *sorted(s.labels.items())) for each in families for s in each.samples]
    assert len(set(series)) == len(series) and reply.text.endswith("\n")
    assert len({each.name for each in families}) == len(families)
    counts = defaultdict(list)
    for family in families:
        assert re.fullmatch("batchwell_[a-z_]+", family.name) and family.documentation
        for name, labels, value, *_ in family.samples if family.type == "histogram" else ():
            if not name.endswith("_sum"):
                bound = float(labels.pop("le", "inf"))
                counts[family.name, *sorted(labels.items())].append((bound, value))
    assert counts
    for *buckets, count in counts.values():
        assert buckets[-1] == count and buckets == sorted(buckets)
        assert buckets == sorted(buckets, key=lambda each: each[1])
