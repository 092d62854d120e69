"""The unmodified tritonclient, openai and cohere packages, and schemathesis, on the gateway."""

import json
import queue
from contextlib import closing
from functools import partial

import cohere
import grpc
import ml_dtypes
import numpy as np
import onnx
import openai
import pytest
import tritonclient.grpc
import tritonclient.http
from harness import DESCRIBES, PROBE, gateway_site, until
from sentence_transformers import CrossEncoder
from torch.nn import Sigmoid
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

TEXTS = ["Where is the station?", "Straße 東京 🙂", ""]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
OWN = ("Echo", "Counts", "Sums", "Weighs", "Adds", "Vectors")
MODELS = f"""
default_model = "minilm"
[models.minilm]
kind = "embed"
precision = "fp32"
[models.ranks]
kind = "rerank"
source = "{RERANKER}"
precision = "fp32"
max_batch_tokens = 1024
[models.exported]
kind = "onnx"
source = "two.onnx"
{PROBE}{DESCRIBES}""" + "".join(
    f'[models.{name.lower()}]\npredictor = "predictors:{name}"\n' for name in OWN
)
GRAPH = """
<ir_version: 10, opset_import: ["" : 18]>
two (float[N, 2] a, float[N, 2] b) => (float[N, 2] sum, float[N, 2] product) {
    sum = Add(a, b)
    product = Mul(a, b)
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    onnx.save(onnx.parser.parse_model(GRAPH), folder / "two.onnx")
    with gateway_site(folder, MODELS) as site:
        yield site


class Triton:
    """Either of its clients, and over HTTP either of its encodings."""

    def __init__(self, way, address):
        self.way, self._module = way, tritonclient.grpc if way == "grpc" else tritonclient.http
        self.client = self._module.InferenceServerClient(address)
        self._encoding = {"binary_data": False} if way == "json" else {}
        self.as_dict = {"as_json": True} if way == "grpc" else {}

    def inputs(self, **arrays):
        return [
            self._module.InferInput(
                name, list(a.shape), np_to_triton_dtype(a.dtype)
            ).set_data_from_numpy(a, **self._encoding)
            for name, a in arrays.items()
        ]

    def infer(self, model, outputs=(), options=None, **arrays):
        wanted = [self._module.InferRequestedOutput(name, **self._encoding) for name in outputs]
        return self.client.infer(model, self.inputs(**arrays), outputs=wanted, **options or {})

    def close(self):
        self.client.close()


@pytest.fixture(params=["binary", "json", "grpc"])
def triton(request, site):
    with closing(Triton(request.param, site.http.address)) as found:
        yield found


@pytest.fixture
def streamed(site):
    """A gRPC stream, and what comes from it."""
    with closing(Triton("grpc", site.http.address)) as found:
        answers = queue.Queue()
        found.client.start_stream(lambda result, error: answers.put(result or error))
        found.next = lambda: answers.get(timeout=90)
        yield found
        found.client.stop_stream(cancel_requests=True)


def texts(*rows):
    return np.array(rows, object)


def test_the_api_pages_examples_work_for_the_kinds(site):
    sent = site.http.send_examples("minilm", "ranks", "exported")
    assert {("minilm", "/v1/embeddings"), ("ranks", "/v2/rerank")} < set(sent)


def test_health_and_metadata(triton):
    client = triton.client
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("minilm") and client.is_model_ready("minilm", "1")
    assert not client.is_model_ready("none") and not client.is_model_ready("minilm", "2")
    assert "binary_tensor_data" in client.get_server_metadata(**triton.as_dict)["extensions"]

    def described(model):
        found = client.get_model_metadata(model, **triton.as_dict)
        every = [*found.get("inputs", ()), *found.get("outputs", ())]
        return [(t["name"], t["datatype"], *map(int, t["shape"])) for t in every]

    assert described("minilm") == [("input", "BYTES", -1), ("output", "FP32", -1, 384)]
    assert described("exported") == [(name, "FP32", -1, 2) for name in ("a", "b", "sum", "product")]
    assert described("sums") == [
        ("input", "FP32", -1, -1),
        ("sum", "FP32", -1),
        ("dtype", "BYTES", -1),
    ]
    assert described("echo") == []
    assert "TYPE_STRING" in str(client.get_model_config("minilm"))
    assert "exported" in str(client.get_model_repository_index())


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_texts_are_embedded_as_the_client_would(site, triton, shape):
    found = triton.infer("minilm", ["output"], TEXT=texts(*TEXTS).reshape(shape))
    assert np.allclose(found.as_numpy("output"), site.client.infer(TEXTS), atol=1e-5)


def test_every_datatype_comes_back_as_it_went(triton):
    for dtype in [
        "?",
        *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)),
        "f2",
        "f4",
        "f8",
    ]:
        sent = np.arange(12).reshape(3, 2, 2).astype(dtype)
        sent[0] = np.iinfo(dtype).max if sent.dtype.kind in "iu" else 0.1
        found = triton.infer("echo", ["output"], x=sent).as_numpy("output")
        assert found.dtype == sent.dtype and (found == sent).all()
    assert triton.infer("echo", x=np.zeros((0, 2), "f4")).as_numpy("output").shape == (0, 2)
    if triton.way != "json":
        sent = np.array([1.5, -2], ml_dtypes.bfloat16)
        assert triton.infer("echo", x=sent).as_numpy("output").tolist() == [1.5, -2]
        sent = texts([b"\xff\0", b""], [b"\0", b"a"])
        assert triton.infer("echo", x=sent).as_numpy("output").tolist() == sent.tolist()


def test_bytes_are_text_unless_the_example_is_bytes(triton):
    assert triton.infer("describes", x=texts("é")).as_numpy("type") == [b"str"]
    assert triton.infer("weighs", x=texts("é")).as_numpy("size") == [2]


def test_named_tensors_requested_outputs_parameters_and_ids(triton):
    a = np.array([[1, 2], [3, 4]], "f4")
    found = triton.infer("exported", ["product"], a=a, b=a)
    assert (found.as_numpy("product") == a * a).all() and found.as_numpy("sum") is None
    assert (triton.infer("exported", a=a, b=a).as_numpy("sum") == 2 * a).all()
    assert triton.infer("adds", a=np.array([1]), b=np.array([2])).as_numpy("output") == [3]
    options = {"parameters": {"scale": 3}, "request_id": "mine", "model_version": "1"}
    found = triton.infer("vectors", options=options, x=texts("row 2"))
    assert found.as_numpy("output").tolist() == [[6, 12]]
    assert found.get_response(**triton.as_dict)["id"] == "mine"
    assert triton.infer("probe", x=np.array([1])).as_numpy("label") == [b"null"]


def test_large_and_compressed_tensors(triton):
    sent = np.random.default_rng(0).random((600, 2000 if triton.way != "json" else 50), "f4")
    option = "compression_algorithm" if triton.way == "grpc" else "request_compression_algorithm"
    assert (triton.infer("echo", options={option: "gzip"}, x=sent).as_numpy("output") == sent).all()


def test_errors_have_their_status_and_name_the_field(site, triton):
    def refusal(*arguments, **arrays):
        with pytest.raises(InferenceServerException) as caught:
            triton.infer(*arguments, **arrays)
        statuses = {"INVALID_ARGUMENT": "400", "NOT_FOUND": "404", "DEADLINE_EXCEEDED": "504"}
        status = caught.value.status().removeprefix("StatusCode.")
        return f"{statuses.get(status, status)} {caught.value.message()}"

    x, gate = np.array([1]), site.gate()
    assert refusal("none", x=x).startswith("404 Unknown model")
    assert refusal("echo", ["other"], x=x).startswith("400 outputs[0].name: there is no 'other'")
    assert refusal("minilm", x=np.array([0.5])).startswith(
        "400 inputs: Model 'minilm' failed on row 0"
    )
    assert refusal("echo", x=x, y=np.array([1, 2])).startswith("400 inputs: Columns must have")
    assert refusal("echo", (), {"parameters": {"no": 1}}, x=x).startswith("400 parameters: ")
    assert refusal("echo", (), {"sequence_id": 1}, x=x).startswith("400 parameters.sequence_id")
    assert refusal("probe", (), {"timeout": 200_000, "parameters": gate.params}, x=x)[:3] == "504"
    gate.open()


@pytest.mark.parametrize(
    ("tensor", "raw", "field"),
    [
        ({"shape": [3], "data": [1, 2]}, b"", "inputs[0].shape"),
        ({"shape": [10**12, 0], "data": []}, b"", "inputs[0].shape"),
        ({"shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]}, b"", "inputs[0].shape"),
        ({"shape": [], "data": [1]}, b"", "inputs[0].shape"),
        ({"data": [128]}, b"", "inputs[0].data"),
        ({"data": [1.5]}, b"", "inputs[0].data"),
        ({"data": [[1], 2]}, b"", "inputs[0].data"),
        ({}, b"", "inputs[0].data"),
        ({"datatype": "INT9", "data": [1]}, b"", "inputs[0].datatype"),
        ({"parameters": {"binary_data_size": 2}}, b"1", "inputs[0].parameters.binary_data_size"),
        ({"parameters": {"binary_data_size": 1}}, b"12", "inputs"),
        (
            {"datatype": "BYTES", "parameters": {"binary_data_size": 4}},
            b"\xff" * 4,
            "inputs[0].data",
        ),
        (
            {"parameters": {"shared_memory_region": "a"}},
            b"",
            "inputs[0].parameters.shared_memory_region",
        ),
    ],
)
def test_a_malformed_tensor_is_named(site, tensor, raw, field):
    head = json.dumps({"inputs": [{"name": "x", "datatype": "INT8", "shape": [1]} | tensor]})
    headers = {"Inference-Header-Content-Length": str(len(head))}
    reply = site.http.post("/v2/models/echo/infer", data=head.encode() + raw, headers=headers)
    assert (reply.status_code, reply.json()["error"].partition(":")[0]) == (400, field)


def test_grpc_takes_typed_contents_and_refuses_what_is_no_message(site):
    request = pb.ModelInferRequest(model_name="sums")
    request.inputs.add(name="x", datatype="FP32", shape=[1, 2]).contents.fp32_contents[:] = [1, 2]
    with grpc.insecure_channel(site.http.address) as channel:
        found = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
        assert tritonclient.grpc.InferResult(found).as_numpy("sum") == [3]
        with pytest.raises(grpc.RpcError, match="not a ModelInferRequest"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff")


def test_a_grpc_stream_answers_in_order_and_outlives_an_error(streamed):
    for number in range(150):
        model, inputs = "echo" if number != 5 else "none", streamed.inputs(x=np.array([number]))
        streamed.client.async_stream_infer(model, inputs, request_id=str(number))
    answers = [streamed.next() for _ in range(150)]
    assert "Unknown model" in answers.pop(5).message()
    found = [(int(each.get_response().id), *each.as_numpy("output")) for each in answers]
    assert found == [(number, number) for number in range(150) if number != 5]


def test_a_grpc_stream_gives_a_streaming_models_pieces(streamed):
    inputs = streamed.inputs(x=np.array([2, 1]))
    streamed.client.async_stream_infer("counts", inputs, enable_empty_final_response=True)
    *pieces, last = (streamed.next() for _ in range(4))
    assert [(*p.as_numpy("row"), *p.as_numpy("output")) for p in pieces] == [(0, 0), (1, 0), (0, 1)]
    finals = [
        each.get_response().parameters["triton_final_response"].bool_param
        for each in (*pieces, last)
    ]
    assert finals == [False, False, False, True]


def test_a_deadline_that_falls_during_a_write_spares_the_rest_of_the_stream(site):
    slow, next_one = (
        pb.ModelInferRequest(model_name="counts"),
        pb.ModelInferRequest(model_name="echo"),
    )
    slow.parameters["timeout"].int64_param, slow.parameters["size"].int64_param = 10**6, 2**20
    for request in (slow, next_one):
        request.inputs.add(name="x", datatype="INT64", shape=[1]).contents.int64_contents.append(
            9999
        )
    with grpc.insecure_channel(site.http.address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        unread = stub.ModelStreamInfer(iter([slow, next_one]))
        until(lambda: "model=counts status=504" in site.http.process.log())
        *_, late, answer = unread
    assert "No answer came" in late.error_message and answer.infer_response.model_name == "echo"


def test_a_grpc_caller_who_leaves_cancels_the_work(site, streamed):
    def new_records():
        return set(site.keys("batchwell:record:")) - before

    before = set(site.keys("batchwell:record:"))  # Of the jobs that other tests have sent.
    gate, inputs = site.gate(), streamed.inputs(x=np.array([1]))
    call = streamed.client.async_infer(
        "probe", inputs, lambda result, error: None, parameters=gate.params
    )
    streamed.client.async_stream_infer("probe", inputs, parameters=gate.params)
    until(lambda: len(new_records()) == 2)
    call.cancel()
    streamed.client.stop_stream(cancel_requests=True)
    until(lambda: not new_records())
    gate.open()


@pytest.fixture
def embed(site):
    with openai.OpenAI(base_url=f"{site.http.url}/v1", api_key="none", max_retries=0) as client:

        def create(input, model="minilm", **options):
            found = client.embeddings.create(input=input, model=model, **options)
            assert [each.index for each in found.data] == list(range(len(found.data)))
            return np.array([each.embedding for each in found.data]), found.usage

        create.models = client.models
        yield create


def test_openai_gets_the_same_vectors_in_every_form(site, embed):
    expected = site.client.infer(TEXTS)
    assert np.allclose(embed(TEXTS)[0], expected, atol=1e-5)
    assert np.allclose(embed(TEXTS[0], encoding_format="float")[0], expected[:1], atol=1e-5)
    hello, usage = embed("hello world")
    assert (usage.prompt_tokens, usage.total_tokens) == (4, 4)
    ids = [101, 7592, 2088, 102]
    assert np.allclose(embed(ids)[0], hello, atol=1e-5)
    both, usage = embed([ids, ids[:3]])
    assert np.allclose(both[0], hello, atol=1e-5) and usage.total_tokens == 7
    assert embed([f"row {n}" for n in range(2048)], "vectors")[0][:, 0].tolist() == list(
        range(2048)
    )


def test_openais_own_token_ids_are_refused(site):
    reply = site.http.post("/v1/embeddings", json={"input": [[101, 102], [15339, 1917]]})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "input[1]")
    assert "check_embedding_ctx_length=False" in error["message"]


def test_openai_dimensions_are_the_first_at_length_one(embed):
    kept = embed(TEXTS)[0][:, :64]
    assert np.allclose(
        embed(TEXTS, dimensions=64)[0], kept / np.linalg.norm(kept, axis=1)[:, None], atol=1e-5
    )


def test_openai_lists_the_models(embed):
    assert {"minilm", "echo"} < {model.id for model in embed.models.list()}
    assert embed.models.retrieve("minilm").object == "model"


@pytest.mark.parametrize(
    ("input", "options", "kind", "param"),
    [
        ("a", {"model": "text-embedding-3-small"}, openai.NotFoundError, "model"),
        ("a", {"model": "describes"}, openai.BadRequestError, "model"),
        ("a", {"dimensions": 385}, openai.BadRequestError, "dimensions"),
        ("a", {"dimensions": 0}, openai.BadRequestError, "dimensions"),
        ([], {}, openai.BadRequestError, "input"),
        (["a", 1], {}, openai.BadRequestError, "input"),
        ([[101], [10**6]], {}, openai.BadRequestError, "input[1]"),
    ],
)
def test_openai_reads_the_errors(embed, input, options, kind, param):
    with pytest.raises(kind) as caught:
        embed(input, **options)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


QUERY = "Where is Paris?"
DOCUMENTS = ["Cats sleep a lot.", "Paris is in France.", "", "Paris " * 900, "Cats sleep a lot."]


@pytest.fixture(params=[cohere.Client, cohere.ClientV2])
def ranker(request, site):
    with request.param("none", base_url=site.http.url) as client:
        yield partial(client.rerank, model="ranks", query=QUERY)


def test_cohere_gets_the_models_own_scores_best_first(ranker):
    theirs = CrossEncoder(RERANKER, device="cpu")
    expected = theirs.predict([(QUERY, each) for each in DOCUMENTS], activation_fn=Sigmoid())
    found = ranker(documents=DOCUMENTS).results
    scores, places = [each.relevance_score for each in found], [each.index for each in found]
    assert sorted(places) == [0, 1, 2, 3, 4] and scores == sorted(scores, reverse=True)
    np.testing.assert_allclose(scores, expected[places], rtol=1e-3)
    assert [each.index for each in ranker(documents=DOCUMENTS[:3], top_n=1).results] == [1]
    assert len(ranker(documents=DOCUMENTS[:3], top_n=9).results) == 3
    with pytest.raises(cohere.NotFoundError, match="Unknown model"):
        ranker(documents=["a"], model="rerank-v3.5")


def test_documents_come_back_whole_and_only_if_asked_for(site):
    documents = [DOCUMENTS[0], {"text": DOCUMENTS[1], "page": "7"}]
    with cohere.Client("none", base_url=site.http.url) as client:
        rank = partial(client.rerank, model="ranks", query=QUERY, documents=documents)
        best, other = rank(return_documents=True, rank_fields=["text"]).results
        assert (best.document.dict(), other.document.text) == (documents[1], documents[0])
        assert [each.document for each in rank().results] == [None, None]


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"model": "minilm"}, 400, "model"),
        ({"documents": []}, 400, "documents"),
        ({"documents": ["a", {"image": "a"}]}, 400, "documents[1].text"),
        ({"documents": ["a", "\ud83d"]}, 400, "documents[1]"),
        (
            {"documents": [{"text": "a", "b": "\ud83d"}], "return_documents": True},
            400,
            "documents[0]",
        ),
        ({"query": "\ud83d"}, 400, "query"),
        ({"query": "a" * 2**20, "documents": ["a"] * 65}, 413, "query"),
        ({"top_n": 0}, 400, "top_n"),
        ({"rank_fields": ["title"]}, 400, "rank_fields"),
        ({"max_chunks_per_doc": 2}, 400, "max_chunks_per_doc"),
        ({"max_tokens_per_doc": 2}, 400, "max_tokens_per_doc"),
        ({"relevant_spans": {}}, 400, "relevant_spans"),
    ],
)
def test_what_cannot_be_ranked_as_asked_is_named(site, fields, status, param):
    body = {"model": "ranks", "query": "a", "documents": ["a"]} | fields
    reply = site.http.post("/v1/rerank", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)


def test_schemathesis_finds_no_5xx_and_no_reply_that_the_document_rules_out(site):
    document = site.http.get("/openapi.json").json()
    # Names that it made up would all end in 404.
    models = {"enum": ["minilm", "echo", "exported", "sums", "adds", "describes", "ranks"]}
    for schema in document["components"]["schemas"].values():
        if schema["title"].endswith("Request") and "model" in schema["properties"]:
            schema["properties"]["model"] = models
    for operation in (each for path in document["paths"].values() for each in path.values()):
        for parameter in operation["parameters"]:
            parameter["schema"] = {"model": models, "version": {"enum": ["1"]}}.get(
                parameter["name"], parameter["schema"]
            )
    site.write("openapi.json", json.dumps(document))
    checks = ",".join(
        [
            "not_a_server_error",
            *(f"{part}_conformance" for part in ("status_code", "content_type", "response_schema")),
        ]
    )
    flags = [f"--url={site.http.url}", f"--checks={checks}", "--seed=0", "--max-examples=12"]
    done = site.run(
        "schemathesis",
        "run",
        "openapi.json",
        *flags,
        "--phases=examples,coverage,fuzzing",
        timeout=400,
    )
    assert done.returncode == 0, done.stdout
    assert "route=POST:/v2/models/{model}/infer model=echo status=400" in site.http.process.log()
