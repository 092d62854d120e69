"""The padding-free forward pass, and how a runtime is chosen, on small random models."""

import json
import time

import pytest
import torch
import transformers

from batchwell import ModelLoadError
from batchwell.kinds.accel import attention, convolutions, linears, unpadded
from batchwell.kinds.accel.graphs import Frame
from batchwell.kinds.accel.packed import Packed
from batchwell.kinds.accel.unpadded import Unpadded
from batchwell.kinds.autotune import precision, tuning
from batchwell.kinds.autotune.tuning import STOCK, Trial, Tuner
from batchwell.kinds.hf.pretrained import Tokens

CPU = torch.device("cpu")
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 50}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE", str(tmp_path))
    with torch.inference_mode():
        yield


def small(architecture, loader=transformers.AutoModel):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, initializer_range=0.2, **SIZES)
    return loader.from_config(config).eval()


def rows(*lengths):
    """With the padding token inside a text too, which RoBERTa gives no position."""
    made = [Tokens(torch.randint(0, 6, (length,)).tolist()) for length in lengths]
    for row in made:
        row.types = [place >= 3 for place in range(len(row))]
    return made


def alone(model, row):
    types = {"token_type_ids": torch.tensor([row.types]).long()}
    is_typed = model.config.model_type != "distilbert"
    return model(input_ids=torch.tensor([row]), **(types if is_typed else {}))[0][0]


@pytest.mark.parametrize("architecture", unpadded.ARCHITECTURES)
def test_packed_rows_get_the_states_and_logits_that_each_gets_alone(architecture):
    for loader in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        model, batch = small(architecture, loader), rows(9, 5, 5, 1, 9)
        found = Unpadded(model, linears.Dense, attention.by_runs)(Packed(batch, CPU, True))
        expected = torch.vstack([alone(model, row) for row in batch])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fuses", [False, True])
def test_onednn_gives_the_same_states(fuses):
    model, batch = small("bert"), rows(9, 5)
    found = Unpadded(model, linears.onednn, attention.by_runs, fuses)(Packed(batch, CPU, True))
    expected = torch.vstack([alone(model, row) for row in batch])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_network_with_folded_norms_and_laid_out_weights_gives_the_same_logits():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model, pixels = transformers.ResNetForImageClassification(config), torch.randn(3, 3, 32, 32)
    model(pixels)  # In training, which gives the norms something to fold.
    expected = model.eval()(pixels).logits
    convolutions.for_onednn(convolutions.fold_norms(model))
    assert not {torch.nn.Conv2d, torch.nn.BatchNorm2d} & set(map(type, model.modules()))
    torch.testing.assert_close(model(pixels).logits, expected, atol=1e-4, rtol=1e-4)


def by_offsets(projected, packed):
    """What the GPU's kernel is asked for."""
    parts = projected.tensor_split(packed.offsets[1:-1].long())
    return torch.cat([attention.by_runs(p, Packed([range(len(p))], CPU)) for p in parts if len(p)])


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_a_graphs_frame_gives_the_same_answers_whatever_it_held_before(architecture):
    model = small(architecture, transformers.AutoModelForSequenceClassification)
    forward, frame = Unpadded(model, linears.Dense, by_offsets), Frame(64, CPU)
    for batch in (rows(30, 34), rows(3), rows(*[2] * 8)):
        packed = Packed(batch, CPU, True)
        assert frame.fits(packed)
        frame.load(packed)
        torch.testing.assert_close(forward(frame)[: len(batch)], forward(packed))
    assert not frame.fits(Packed(rows(65), CPU)) and not frame.fits(Packed(rows(*[1] * 9), CPU))


def test_a_large_frame_has_no_row_longer_than_its_attention_is_launched_for():
    frame = Frame(2048, CPU)
    assert frame.longest == 512 and not frame.fits(Packed(rows(513), CPU))
    for lengths in ([512] * 4, [1] * 256, [3], [500, 7]):
        packed = Packed(rows(*lengths), CPU)
        assert frame.fits(packed)
        frame.load(packed)
        found = frame.offsets.diff().tolist()
        assert found[: len(lengths)] == lengths
        assert sum(found) == 2048 and 0 <= min(found) <= max(found) <= 512


def test_the_gpus_forward_pass_reads_nothing_back_from_its_device():
    """The meta device has shapes and no values, so any wait for one would raise."""
    model, meta = small("roberta").to("meta", torch.bfloat16), torch.device("meta")
    packed = Packed(rows(9, 4), CPU)
    for name in ("ids", "types", "positions", "offsets"):
        setattr(packed, name, getattr(packed, name).to(meta))
    assert Unpadded(model, linears.Dense, attention.flash)(packed).shape == (13, 32)


class Made:
    """Runtimes with the given costs and errors, on a clock that only they move."""

    def __init__(self, monkeypatch, **runtimes):
        self.now, self.timed, self._runtimes = 0.0, 0, runtimes
        monkeypatch.setattr(time, "thread_time", lambda: self.now)
        monkeypatch.setattr(tuning, "fast_precisions", lambda device: ["bf16"])

    def choose(self, asked=None):
        trial = Trial(self._at, self._probe, precision.LOGITS, self._work)
        return Tuner(trial, torch.nn.Linear(1, 1), CPU).choose(asked)[0]

    def _at(self, name):
        found = {runtime: each[name] for runtime, each in self._runtimes.items() if name in each}
        return {
            runtime: lambda each=each: 1 / 0 if each is None else each
            for runtime, each in found.items()
        }

    def _probe(self, runner):
        return torch.ones(1, 1) + runner[1]

    def _work(self, runner, tokens):
        self.timed += 1
        self.now += runner[0] * (tokens + 25) / 1e5


SLOW_STOCK = {STOCK: {"fp32": (3, 0), "bf16": (2.5, 0.01)}}


@pytest.mark.parametrize(
    ("own", "asked", "expected"),
    [
        ({"fp32": (2, 0), "bf16": (1, 0.01)}, None, ("own", "bf16")),
        ({"fp32": (2, 0), "bf16": (1.99, 0.01)}, None, ("own", "fp32")),
        ({"fp32": (2, 0), "bf16": (1, 0.03)}, None, ("own", "fp32")),
        ({"fp32": (2, 0), "bf16": (1, torch.nan)}, None, ("own", "fp32")),
        ({"fp32": (2, 0), "bf16": (1, 0.03)}, "bf16", (STOCK, "bf16")),
        ({"fp32": (1, 0.01)}, "fp32", (STOCK, "fp32")),
        ({"fp32": (4, 0)}, "fp32", (STOCK, "fp32")),
        ({"fp32": None, "bf16": None}, None, (STOCK, "bf16")),
        ({"fp32": (2, 0), "int8": (1, 0.1)}, None, ("own", "fp32")),
        ({"int8": (9, 0.03)}, "int8", ("own", "int8")),
    ],
)
def test_the_fastest_way_that_is_right_is_chosen(monkeypatch, own, asked, expected):
    choice = Made(monkeypatch, own=own, **SLOW_STOCK).choose(asked)
    assert (choice.runtime, choice.precision) == expected


def test_int8_reports_its_error_and_is_refused_where_it_cannot_run(monkeypatch):
    choice = Made(monkeypatch, own={"int8": (1, 0.03)}, **SLOW_STOCK).choose("int8")
    assert choice.error == pytest.approx(0.03)
    with pytest.raises(ModelLoadError, match="cannot run at int8"):
        Made(monkeypatch, own={"int8": (1, 0.1)}, **SLOW_STOCK).choose("int8")
    with pytest.raises(ModelLoadError, match="int8 needs a BERT-family model on a CPU"):
        Made(monkeypatch, **SLOW_STOCK).choose("int8")


@pytest.mark.parametrize(("cost", "tokens"), [(1, 1024), (30, 512), (200, 256)])
def test_the_budget_is_as_small_as_speed_allows_and_never_long(monkeypatch, cost, tokens):
    assert Made(monkeypatch, stock={"fp32": (cost, 0)}).choose("fp32").batch_tokens == tokens


def test_a_later_start_measures_nothing_and_still_checks_the_answers(monkeypatch, tmp_path):
    first = Made(monkeypatch, own={"fp32": (1, 0)}, **SLOW_STOCK).choose("fp32")
    later = Made(monkeypatch, own={"fp32": (9, 0)}, **SLOW_STOCK)
    assert (later.choose("fp32"), later.timed) == (first, 0)
    assert Made(monkeypatch, own={"fp32": (1, 0.1)}, **SLOW_STOCK).choose("fp32").runtime == STOCK
    (path,) = tmp_path.glob("speeds/*.json")
    path.write_text("{damaged")
    assert Made(monkeypatch, own={"fp32": (1, 0)}, **SLOW_STOCK).choose("fp32") == first
    assert json.loads(path.read_text())
    monkeypatch.setenv("BATCHWELL_CACHE", str(path))  # No folder can be made there.
    assert Made(monkeypatch, own={"fp32": (1, 0)}, **SLOW_STOCK).choose("fp32") == first


def test_running_out_of_memory_once_is_not_remembered(monkeypatch):
    crowded = Made(monkeypatch, own={"fp32": (1, 0)}, **SLOW_STOCK)
    crowded._work = lambda runner, tokens: (
        bytearray(2**60) if runner[0] == 1 else Made._work(crowded, runner, tokens)
    )
    assert crowded.choose("fp32").runtime == STOCK
    assert Made(monkeypatch, own={"fp32": (1, 0)}, **SLOW_STOCK).choose("fp32").runtime == "own"


@pytest.mark.parametrize("fails_at", [256, 512])
def test_a_passing_fault_is_not_remembered(monkeypatch, fails_at):
    """It strikes as the runtimes are timed, or the budgets."""

    def work(runner, tokens):
        if runner[0] == 1 and tokens >= fails_at:
            raise RuntimeError("the device is busy")
        Made._work(troubled, runner, tokens)

    troubled = Made(monkeypatch, own={"fp32": (1, 0)}, **SLOW_STOCK)
    troubled._work = work
    first = troubled.choose("fp32")
    later = Made(monkeypatch, own={"fp32": (1, 0)}, **SLOW_STOCK).choose("fp32")
    assert first != later and (later.runtime, later.batch_tokens) == ("own", 1024)


def test_a_runtime_that_never_works_does_not_have_the_others_timed_again(monkeypatch):
    first = Made(monkeypatch, own={"fp32": None}, **SLOW_STOCK).choose("fp32")
    later = Made(monkeypatch, own={"fp32": None}, **SLOW_STOCK)
    assert (later.choose("fp32"), later.timed) == (first, 0)


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_card_gets_fp32_only_if_16_bits_are_wrong(monkeypatch, is_timed):
    def build(name):
        built.add(name)
        if name == "fp32":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return 1, error

    def runtimes(name):
        return {runtime: lambda: build(name) for runtime in ("own", STOCK)}

    def choose(asked):
        work = made._work if is_timed else None
        trial = Trial(runtimes, made._probe, precision.LOGITS, work, on_host=lambda: (9, 0))
        return Tuner(trial, torch.nn.Linear(1, 1), torch.device("cuda")).choose(asked)[0]

    made, built, error = Made(monkeypatch), set(), 0.01
    monkeypatch.setattr(time, "perf_counter", lambda: made.now)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a small card")
    for choice in map(choose, ("auto", "bf16")):
        assert (choice.precision, choice.error, built) == ("bf16", pytest.approx(0.01), {"bf16"})
    error = 0.5
    with pytest.raises(ModelLoadError, match="does not fit at fp32"):
        choose("auto")
