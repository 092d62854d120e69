"""int8: how a layer is rounded, which layers stay in float, and when `auto` takes it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
from loaded import Loaded
from safetensors.torch import load_file

from batchwell import ConfigError, ModelLoadError
from batchwell.kinds.accel.linears import Dense
from batchwell.kinds.autotune import precision, tuning
from batchwell.kinds.int8 import calibration, rounding, samples

TEXTS = ["the ferry leaves at dawn", "", "Zürich 東京 \x01", "nobody came " * 40, "7 " * 9]
RUNTIMES = ["native", "onednn", "openvino", "onnxruntime"]


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(samples, "_VARIANTS", 14)


def save(folder, loader="AutoModel", change=None, **config):
    config = {"initializer_range": 0.05, "max_position_embeddings": 40} | config
    config |= {"hidden_size": 64, "intermediate_size": 128}
    return tiny.save(folder, "bert", loader, change, **config)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"))


def prefer(monkeypatch, runtime="onednn"):
    def order(tuner, ways):
        return sorted(ways, key=lambda way: (way != (runtime, "int8"), way.precision != "fp32"))

    monkeypatch.setattr(tuning.Tuner, "_fastest_first", order)


def distance(found, exact):
    return float(precision.VECTORS.error(torch.tensor(found), torch.tensor(exact)))


def in_float(tmp_path):
    (path,) = tmp_path.glob("cache/int8/*.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize("width", [128, 312, 7])
def test_a_layer_is_close_with_outlying_channels_and_on_tokens_unlike_any_seen(width):
    torch.manual_seed(0)
    dense, tokens = Dense(torch.randn(48, width), torch.randn(48)), torch.randn(200, width)
    tokens[:, :3] *= 50
    dense.weight[:, :3] /= 50
    tokens += 20
    layer = rounding.onednn(rounding.rounded(dense, tokens))
    assert 0 < (layer(tokens) - dense(tokens)).std() < 0.03 * dense(tokens).std(0).mean()
    unlike = torch.cat([torch.rand(1, width) * 1000, tokens])
    assert precision.VECTORS.error(layer(unlike), dense(unlike)) < 0.001
    torch.testing.assert_close(layer(unlike)[1:], layer(tokens), atol=0.01, rtol=1e-4)


def test_later_weights_make_up_for_the_rounding_of_earlier_ones():
    torch.manual_seed(0)
    weight, inputs = torch.randn(32, 128) * 10, torch.randn(500, 8) @ torch.randn(8, 128)
    found, nearest = (
        (inputs @ (codes - weight).T).norm()
        for codes in (rounding._round_weights(weight, inputs), weight.round())
    )
    assert found < 0.6 * nearest


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_each_runtime_keeps_the_vectors_alone_together_and_on_threads(
    folder, tmp_path, monkeypatch, runtime
):
    prefer(monkeypatch, runtime)
    exact, model = (Loaded("embed", folder, precision=name) for name in ("fp32", "int8"))
    assert (model.model.choice.runtime, in_float(tmp_path)) == (runtime, [])
    found = model(TEXTS)
    assert np.abs(found - exact(TEXTS)).max() > 1e-5 and distance(found, exact(TEXTS)) < 0.001
    np.testing.assert_allclose(model.alone(TEXTS), found, atol=1e-3)
    assert distance(model(TEXTS, layer=1), exact(TEXTS, layer=1)) < 0.001
    embedder = model.model.predictor
    with ThreadPoolExecutor(3) as pool:
        rows = pool.map(lambda text: embedder.predict(embedder.prepare([text]))[0], TEXTS * 4)
    np.testing.assert_allclose(list(rows), np.tile(found, (4, 1)), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "labels", "params"),
    [
        ("classify", ["a", "b"], {}),
        ("rerank", ["a"], {"query": "us"}),
        ("zero-shot", ["contradiction", "entailment"], {"labels": "a"}),
    ],
)
def test_classifiers_keep_their_scores(tmp_path, kind, labels, params):
    loader, names = "AutoModelForSequenceClassification", dict(enumerate(labels))
    folder = save(tmp_path / "model", loader, id2label=names, initializer_range=0.3)
    exact, found = (
        [row["score"] if isinstance(row, dict) else row for row in model(TEXTS, **params)]
        for model in (Loaded(kind, folder, precision=name) for name in ("fp32", "int8"))
    )
    assert found != exact and found == pytest.approx(exact, abs=0.02)


def test_the_layer_that_does_harm_stays_in_float_and_is_remembered(folder, tmp_path, monkeypatch):
    def spoiled(dense, seen):
        made = rounded(dense, seen)
        is_it = torch.equal(dense.weight, weights["encoder.layer.1.output.dense.weight"])
        return made._replace(scales=made.scales * 100) if is_it else made

    rounded, weights = rounding.rounded, load_file(f"{folder}/model.safetensors")
    monkeypatch.setattr(rounding, "rounded", spoiled)
    first = Loaded("embed", folder, precision="int8")(TEXTS)
    assert in_float(tmp_path) == ["1.narrow"]
    with monkeypatch.context() as later:
        later.delattr(calibration.Calibration, "_choose")
        np.testing.assert_array_equal(Loaded("embed", folder, precision="int8")(TEXTS), first)
    next(tmp_path.glob("cache/int8/*.json")).write_text('["9.damaged"]')
    np.testing.assert_array_equal(Loaded("embed", folder, precision="int8")(TEXTS), first)


def test_auto_takes_int8_only_with_a_calibration_and_through_the_gate(folder, monkeypatch):
    def chosen(**settings):
        return Loaded("embed", folder, **settings).model.precision

    def wrong_on_one_probe(layer):
        run = onednn(layer)
        return lambda tokens: run(tokens).flip(1) if len(tokens) == 3 else run(tokens)

    prefer(monkeypatch)
    assert (chosen(), chosen(calibration="built-in")) == ("fp32", "int8")
    onednn, texts = rounding.onednn, samples.read(None, None)
    monkeypatch.setattr(rounding, "onednn", wrong_on_one_probe)
    monkeypatch.setattr(samples, "read", lambda *_: texts._replace(gate=["a"]))
    assert (chosen(precision="int8"), chosen(calibration="built-in")) == ("int8", "fp32")


def test_it_is_calibrated_with_the_prefix_that_callers_get(folder):
    embedder = Loaded("embed", folder, precision="fp32", options={"prefix": "query: "})
    plain = Loaded("embed", folder, precision="fp32").model.predictor
    assert embedder.model.predictor._sample_rows(["us"]) == plain.prepare(["query: us"])


def test_the_gate_has_several_hundred_probes_and_no_calibrated_line(monkeypatch):
    monkeypatch.undo()
    texts = samples.read(None, None)
    assert len(set(texts.gate)) > 250
    assert not {text for text in texts.gate if len(text) > 30} & {*texts.rounding, *texts.choosing}


def test_a_sample_has_its_own_choice_and_the_releases_jobs_still_resume(folder, tmp_path):
    (own := tmp_path / "own.txt").write_text("a ticket\n\nanother ticket\n")
    assert any("a ticket" in texts for texts in samples.read("own.txt", tmp_path))
    # The release's int8 had fp32's revision.
    int8 = {"precision": "int8"}
    settings = {"precision": "fp32"}, int8, int8 | {"calibration": str(own)}
    assert len({Loaded("embed", folder, **each).model.revision for each in settings}) == 1
    assert len(list(tmp_path.glob("cache/int8/*.json"))) == 2


def test_a_large_sample_is_thinned_evenly_and_its_lines_are_trimmed(tmp_path):
    lines = [" " * 5000 + "padded " * 1000, *(f"line {n}" for n in range(1, 3000))]
    (tmp_path / "own.txt").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    found = {text for texts in samples.read("own.txt", tmp_path) for text in texts}
    assert found & set(lines) == set(lines[10::10]) and ("padded " * 1000)[:4000] in found


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b" \n", "is empty"), ("a".encode("utf-16"), "saved as UTF-8")],
)
def test_a_bad_sample_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "own.txt").write_bytes(content)
    with pytest.raises(ModelLoadError, match=f"own.txt.*{message}"):
        samples.read("own.txt", tmp_path)


def test_a_calibration_that_would_be_ignored_is_refused(folder):
    with pytest.raises(ConfigError, match="calibration is for int8"):
        Loaded("embed", folder, precision="bf16", calibration="built-in")


def test_the_runtimes_are_imported_without_their_telemetry():
    code = """if True:
        import os, sys
        from batchwell.kinds.kind import extra
        extra("openvino", "openvino")
        print(sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__)
        print(os.environ["ORT_DISABLE_TELEMETRY"])"""
    # OpenVINO also sends nothing with CI set, should this test fail.
    env = {k: v for k, v in os.environ.items() if not k.startswith("ORT_")} | {"CI": "true"}
    found = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert found.split() == ["openvino.tools.ovc.telemetry_stub", "1"]
