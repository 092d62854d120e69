"""`embed`'s `dimensions` and `precision`, and that their vectors reach every caller unchanged."""

import base64
import csv
import json
from contextlib import closing

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import tritonclient.grpc
import tritonclient.http
from batch_requests import Caller, line
from harness import gateway_site
from loaded import Loaded
from rows import json_lines
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.util import quantize_embeddings

from batchwell import InputError
from batchwell.api.embeddings import EmbeddingRequest
from batchwell.kinds.hf.quantization import quantized

TEXTS = ["the ferry leaves at dawn", "How was the food ?", "nobody came"]
DTYPES = {"float16": "float16", "int8": "int8", "binary": "int8", "ubinary": "uint8"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with 16 dimensions, which normalises them."""
    folder = tmp_path_factory.mktemp("small")
    transformer = modules.Transformer(tiny.save(folder / "plain", "bert"))
    layers = [transformer, modules.Pooling(16), modules.Normalize()]
    SentenceTransformer(modules=layers).save(str(folder / "model"), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def embed(folder):
    return Loaded("embed", folder / "model", precision="fp32")


@pytest.fixture(scope="module")
def cluster(folder):
    config = """
        [models.bits]
        source = "model"
        precision = "fp32"
        max_batch_tokens = 256
        options = { precision = "ubinary", dimensions = 12 }
        [models.steps]
        kind = "pipeline"
        steps = ["bits"]"""
    with gateway_site(folder, config, "--files", "store") as site:
        yield site


def test_dimensions_are_the_first_and_normalised_if_the_model_normalises(embed, folder):
    for name, normalizes in (("model", True), ("plain", False)):
        expected = SentenceTransformer(str(folder / name)).encode(
            TEXTS, truncate_dim=5, normalize_embeddings=normalizes
        )
        found = Loaded("embed", folder / name, precision="fp32")(TEXTS, dimensions=5)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    for params in ({"normalize": False}, {"pooling": "none"}):
        whole, cut = embed(TEXTS, **params), embed(TEXTS, dimensions=5, **params)
        np.testing.assert_allclose(cut[0], whole[0][..., :5], atol=1e-5)


def test_more_dimensions_than_there_are_is_refused(embed, folder):
    assert embed(TEXTS, dimensions=32, pooling="mean+max").shape == (3, 32)
    for pooling, width in ((None, 16), ("none", 16), ("mean+max", 32)):
        with pytest.raises(InputError, match=f"is {width + 1}, but its vectors have only {width}"):
            embed(TEXTS, dimensions=width + 1, pooling=pooling)
    with pytest.raises(InputError, match="only 16"):
        Loaded("embed", folder / "model", options={"dimensions": 17})


def test_a_wrong_word_is_refused_with_the_right_ones(embed):
    """The setting `precision` calls it fp16."""
    for params, words in (({"precision": "fp16"}, "float32, float16"), ({"pooling": 1}, "mean")):
        with pytest.raises(InputError, match=f"Choose from: {words}"):
            embed(TEXTS, **params)


@pytest.mark.parametrize("precision", ["binary", "ubinary"])
def test_bits_are_those_of_sentence_transformers(embed, precision):
    expected = quantize_embeddings(embed(TEXTS, dimensions=12), precision)
    found = embed(TEXTS, dimensions=12, precision=precision)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_each_vector_has_its_own_scale_in_int8():
    vectors = np.array([[0.1, -0.4, 0.3], [100, 10, -1], [0, 0, 0]], np.float32)
    assert quantized(vectors, "int8").tolist() == [[32, -127, 95], [127, 13, -1], [0, 0, 0]]


def test_float16_never_overflows_in_silence():
    with pytest.raises(InputError, match="too large for float16"):
        quantized(np.array([[1, -70_000]], np.float32), "float16")


@pytest.mark.parametrize("precision", DTYPES)
def test_no_rows_and_a_vector_a_token_have_the_same_type(embed, precision):
    width = 2 if "binary" in precision else 16
    for found in (
        embed([], precision=precision),
        *embed(TEXTS, precision=precision, pooling="none"),
    ):
        assert (found.dtype, found.shape[1]) == (DTYPES[precision], width)


@pytest.fixture(params=["float16", "int8", "ubinary"])
def asked(request, embed):
    """The parameters, and the vectors that they give."""
    params = {"precision": request.param, "dimensions": 12}
    return params, embed(TEXTS, **params)


def assert_same(found, expected, has_type=True):
    """Micro-batches differ, so a float16 may be rounded the other way."""
    found = np.stack(list(found))
    assert found.dtype == expected.dtype or not has_type
    assert found.dtype.kind == "f" if expected.dtype.kind == "f" else found.dtype.kind in "iu"
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_every_output_format_keeps_them(cluster, asked, tmp_path):
    (params, expected), source = asked, tmp_path / "in.json"
    source.write_text(json.dumps(TEXTS))
    for suffix in ("npy", "parquet", "jsonl", "csv"):
        cluster.client.run(source, tmp_path / f"out.{suffix}", "bits", params)
    assert_same(np.load(tmp_path / "out.npy"), expected)
    assert_same(pq.read_table(tmp_path / "out.parquet")["output"].to_numpy(), expected)
    assert_same([row["output"] for row in json_lines(tmp_path / "out.jsonl")], expected, False)
    cells = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert_same([json.loads(row["output"]) for row in cells], expected, False)


def test_every_table_keeps_them_beside_an_empty_row(cluster, asked):
    (params, expected), columns = asked, {"text": [*TEXTS, None]}
    for make, read in (
        (pa.table, lambda table: table["output"][:3].to_numpy()),
        (pd.DataFrame, lambda frame: frame["output"][:3]),
        (pl.DataFrame, lambda frame: frame["output"][:3].to_numpy()),
        (datasets.Dataset.from_dict, lambda data: data.data["output"][:3].to_numpy()),
    ):
        assert_same(read(cluster.client.map(make(columns), "bits", params)), expected)


def test_the_gateway_and_kserve_keep_them(cluster, asked):
    params, expected = asked
    assert_same(cluster.http.infer(TEXTS, "bits", params=params).json()["outputs"], expected, False)
    for module, encoding in (
        (tritonclient.grpc, {}),
        (tritonclient.http, {}),
        (tritonclient.http, {"binary_data": False}),
    ):
        texts = module.InferInput("input", [3], "BYTES")
        texts.set_data_from_numpy(np.array(TEXTS, object))
        outputs = [module.InferRequestedOutput("output", **encoding)]
        with closing(module.InferenceServerClient(cluster.http.address)) as client:
            found = client.infer("bits", [texts], outputs=outputs, parameters=params)
        assert_same(found.as_numpy("output"), expected)


def test_kserve_describes_what_the_options_set(cluster):
    (output,) = cluster.http.get("/v2/models/bits").json()["outputs"]
    assert (output["datatype"], output["shape"]) == ("UINT8", [-1, 2])


def test_openais_routes_widen_float16(embed):
    request = EmbeddingRequest(input=TEXTS, encoding_format="base64")
    outputs = embed(TEXTS, precision="float16", **request.params("it", "embed"))
    data = request.response("it", "embed", outputs).data
    found = [np.frombuffer(base64.b64decode(each.embedding), "<f4") for each in data]
    assert_same(found, embed(TEXTS))


def test_openais_routes_refuse_bits(cluster):
    for model in ("bits", "steps"):
        refusal = cluster.http.post("/v1/embeddings", json={"model": model, "input": TEXTS})
        assert refusal.status_code == 400 and "packed bits" in refusal.text
    with Caller(cluster.http) as caller:
        _, answers, (error,) = caller.ended(caller.start([line("a", model="bits", input=TEXTS)]))
    assert not answers and "packed bits" in str(error)
