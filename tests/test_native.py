"""The kernels in C, against torch: for this processor, and for one with only AVX2."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from loaded import Loaded

from batchwell.kinds.accel import attention
from batchwell.kinds.accel.linears import Dense
from batchwell.kinds.accel.packed import Packed
from batchwell.kinds.autotune.precision import HOST
from batchwell.kinds.int8 import rounding
from batchwell.kinds.native import layers, library

pytestmark = pytest.mark.skipif(not library.can_compile(), reason="It needs gcc and AVX2.")

TEXTS = ["the ferry leaves at dawn", "", "Zürich 東京", "nobody came " * 40]
SHAPES = {"hidden_size": 64, "intermediate_size": 128}
# Around the sizes of a tile and of a strip.
COUNTS = (1, 5, 6, 7, 96, 97, 200)


@pytest.fixture(scope="module", params=["native", "haswell"])
def processor(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "haswell":
            patch.setattr(library, "_TARGET", "-march=haswell")
            patch.setattr(library, "_compiled", cache(library._compiled.__wrapped__))
            patch.setattr(rounding, "most_weight", lambda: 63)
        yield request.param


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.manual_seed(0)
    usual = torch.get_num_threads()
    torch.set_num_threads(request.param)
    with torch.inference_mode():
        yield
    torch.set_num_threads(usual)


@pytest.mark.parametrize("inputs", [64, 192, 384])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_a_dense_layer_and_what_follows_it(processor, threads, inputs, is_rounded):
    tokens, residual = torch.randn(max(COUNTS), inputs) + 1, torch.randn(max(COUNTS), 128)
    dense = torchs = Dense(torch.randn(128, inputs) * 3 / inputs**0.5, torch.randn(128))
    if is_rounded:
        dense = rounding.rounded(dense, tokens)
        torchs = rounding.onednn(dense)
    norm = torch.nn.LayerNorm(128, eps=0.5)
    norm.weight.normal_(), norm.bias.normal_()
    for layer, more, expected in (
        (layers._Layer(dense), [], torchs(tokens)),
        (layers._Layer(dense, has_gelu=True), [], torch.nn.functional.gelu(torchs(tokens))),
        (layers._Layer(dense, norm), [residual], norm(torchs(tokens) + residual)),
    ):
        found = layer(tokens, *more)
        errors = (found - expected).abs().amax(1)
        # A value halfway between two codes may be rounded either way.
        assert errors.quantile(0.95) < 3e-5 and errors.max() < (0.05 if is_rounded else 3e-5)
        for count in COUNTS:
            assert torch.equal(layer(*(each[-count:] for each in (tokens, *more))), found[-count:])


@pytest.mark.parametrize(("heads", "size"), [(3, 32), (2, 26), (1, 64)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_keeps_rows_apart(processor, threads, heads, size, has_bias):
    packed = Packed([[0] * n for n in (70, 17, 16, 16, 9, 8, 1)], HOST)
    projected = torch.randn(len(packed.ids), 3, heads, size)
    projected[::5, 0] *= 40  # Scores so far apart that their exponentials would overflow.
    bias = torch.randn(1, heads, 70, 70) if has_bias else None
    found, expected = (run(projected, packed, bias) for run in (layers.attend, attention.by_runs))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_a_row_too_long_for_the_stack_does_not_change_its_neighbours(processor, monkeypatch):
    monkeypatch.setattr(layers, "_MOST_KEY_FLOATS", 20 * 32)
    packed, short = (Packed([[0] * n for n in ns], HOST) for ns in ((20, 0, 30, 21), (20,)))
    projected, bias = torch.randn(71, 3, 2, 32), torch.randn(1, 2, 30, 30)
    found = layers.attend(projected, packed, bias)
    torch.testing.assert_close(found, attention.by_runs(projected, packed, bias), atol=1e-5, rtol=0)
    alone = layers.attend(projected[:20], short, bias[..., :20, :20].contiguous())
    assert torch.equal(found[:20], alone)


@pytest.mark.parametrize("is_rounded", [False, True])
def test_what_is_not_a_number_is_not_hidden(processor, is_rounded):
    tokens, dense = torch.randn(3, 192), Dense(torch.randn(64, 192), torch.zeros(64))
    if is_rounded:
        dense = rounding.rounded(dense, tokens)
    tokens[1, 5] = torch.nan
    found = layers._Layer(dense, has_gelu=True)(tokens)
    assert found.isnan().all(1).tolist() == found.isnan().any(1).tolist() == [False, True, False]


def test_weights_that_would_overflow_without_vnni_are_refused(monkeypatch):
    monkeypatch.setattr(rounding, "most_weight", lambda: 127)
    monkeypatch.setattr(layers, "_constant", {"panel": 16, "most_weight": 63}.get)
    layer = rounding.rounded(Dense(torch.randn(64, 64), torch.zeros(64)), torch.randn(9, 64))
    with pytest.raises(RuntimeError, match="VNNI"):
        layers._Layer(layer)


@pytest.mark.parametrize(
    ("kind", "architecture", "loader"),
    [
        ("embed", "bert", "AutoModel"),
        ("embed", "mpnet", "AutoModel"),
        ("rerank", "roberta", "AutoModelForSequenceClassification"),
    ],
)
def test_a_model_gives_the_answers_of_one_that_has_no_gcc(
    tmp_path, monkeypatch, kind, architecture, loader
):
    folder = tiny.save(tmp_path, architecture, loader, num_labels=1, **SHAPES)
    params = {"query": "who came"} if kind == "rerank" else {}
    native = Loaded(kind, folder, precision="fp32")
    found = native(TEXTS, **params)
    monkeypatch.setattr(layers, "_MOST_KEY_FLOATS", 100)
    np.testing.assert_allclose(native(TEXTS, **params), found, atol=1e-5)
    monkeypatch.setenv("PATH", "")
    plain = Loaded(kind, folder, precision="fp32")
    assert (native.model.choice.runtime, plain.model.choice.runtime) == ("native", "unpadded")
    np.testing.assert_allclose(found, plain(TEXTS, **params), atol=1e-5)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo unheard-of >&2; exit 1", "gcc failed: unheard-of"),
        ("exec sleep 5", "gcc did not finish"),
        ("true", "set TMPDIR"),  # As under noexec, the library cannot be loaded.
    ],
)
def test_a_gcc_that_fails_is_named_and_passed_over(tmp_path, monkeypatch, caplog, script, message):
    (tmp_path / "gcc").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "gcc").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(library, "_LONGEST_S", 0.2 if "sleep" in script else 60)
    monkeypatch.setattr(library, "_compiled", cache(library._compiled.__wrapped__))
    model = Loaded("embed", tiny.save(tmp_path, "bert", "AutoModel", **SHAPES), precision="fp32")
    assert model.model.choice.runtime == "unpadded"
    assert "Passed over native at fp32" in caplog.text and message in caplog.text
