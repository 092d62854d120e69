"""The padding-free pass through transformers' own modules, against each row alone through stock."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
import transformers
from loaded import Loaded

from batchwell.kinds.accel import attention, flattened, linears
from batchwell.kinds.accel.flattened import Flattened
from batchwell.kinds.accel.packed import Packed
from batchwell.kinds.accel.unpadded import Unpadded

CPU = torch.device("cpu")
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 50}
SIZES |= {"intermediate_size": 32, "initializer_range": 0.2}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
DECODER = {"num_key_value_heads": 2, "head_dim": 8}
WINDOW = DECODER | {"sliding_window": 6}
LATER_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
BOTH = {"layer_types": ["sliding_attention", "full_attention"]}
MODERN = {"local_attention": 12, "cls_token_id": 0, "sep_token_id": 2}
MODELS = [
    ("modernbert", MODERN),
    ("modernbert", MODERN | {"classifier_pooling": "mean", "local_attention": 280}),
    ("qwen2", LATER_WINDOW),
    ("qwen3", DECODER | {"pad_token_id": None}),
    ("qwen3", LATER_WINDOW | {"is_causal": False}),
    ("llama", DECODER),
    ("mistral", WINDOW),
    ("gemma3_text", WINDOW | BOTH),
    ("gemma3_text", WINDOW | BOTH | {"use_bidirectional_attention": True}),
]


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def small(architecture, config, loader="AutoModel"):
    torch.manual_seed(0)
    made = transformers.AutoConfig.for_model(architecture, **SIZES | IDS | config)
    return getattr(transformers, loader).from_config(made).eval()


def rows(*lengths):
    """The padding token is inside texts too, and ends one."""
    return [*(torch.randint(0, 6, (length,)).tolist() for length in lengths), [3, 4, 1, 1]]


def assert_as_alone(found, model, batch, read=lambda output: output[0], **options):
    expected = torch.vstack([read(model(torch.tensor([row]), **options))[0] for row in batch])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_every_architecture_is_tested():
    assert {architecture for architecture, _ in MODELS} == set(flattened.ARCHITECTURES)


@pytest.mark.parametrize(("architecture", "config"), MODELS)
def test_rows_on_each_side_of_a_window_get_what_each_gets_alone(architecture, config):
    for loader in ("AutoModel", "AutoModelForSequenceClassification"):
        model, batch = small(architecture, config, loader), rows(300, 129, 129, 8, 7, 7, 6, 1)
        assert flattened.supports(model.config)
        forward = Flattened(copy.deepcopy(model), linears.onednn)
        assert_as_alone(forward(Packed(batch, CPU)), model, batch)


@pytest.mark.parametrize(("architecture", "config"), [MODELS[0], MODELS[3]])
def test_earlier_layers_and_each_tokens_logits(architecture, config):
    model, batch = small(architecture, config), rows(9, 5)
    forward = Flattened(copy.deepcopy(model), linears.Dense)
    for layers in (0, 1):
        found = forward(Packed(batch, CPU), layers)
        read = lambda output, layers=layers: output.hidden_states[layers]  # noqa: E731
        assert_as_alone(found, model, batch, read, output_hidden_states=True)
    model = small(architecture, config, "AutoModelForTokenClassification")
    assert_as_alone(
        Flattened(copy.deepcopy(model), linears.Dense)(Packed(batch, CPU)), model, batch
    )


def test_mpnets_relative_positions_hold_beyond_their_last_bucket():
    model, batch = small("mpnet", {}), rows(300, 140, 140, 3)
    found = Unpadded(model, linears.Dense, attention.by_runs)(Packed(batch, CPU))
    assert_as_alone(found, model, batch)


def test_frequencies_that_follow_the_longest_row_are_left_to_stock():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert not flattened.supports(transformers.LlamaConfig(rope_parameters=rope))


@pytest.mark.parametrize(("architecture", "config"), [MODELS[0], MODELS[2]])
def test_a_long_row_needs_no_memory_of_its_length_squared(architecture, config):
    forward, length = Flattened(small(architecture, config), linears.Dense), 2048
    with torch.profiler.profile(profile_memory=True) as profile:
        forward(Packed(rows(length), CPU))
    largest = max(event.cpu_memory_usage for event in profile.events() if not event.cpu_children)
    assert length * 32 * 4 <= largest < length**2


def test_threads_share_a_model():
    forward = Flattened(small("qwen3", DECODER | {"is_causal": False}), linears.onednn)
    work = [(Packed(rows(n, n // 2), CPU), (None, 0, 1)[n % 3]) for n in range(2, 50)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.inference_mode()(lambda each: forward(*each)), work))
    torch.testing.assert_close(found, [forward(*each) for each in work])


@pytest.mark.parametrize("architecture", ["mpnet", "modernbert", "qwen3"])
@pytest.mark.parametrize(
    ("kind", "loader"), [("embed", "AutoModel"), ("rerank", "AutoModelForSequenceClassification")]
)
def test_the_kinds_take_the_fast_path(tmp_path, architecture, kind, loader):
    """Were it wrong, they would fall back to stock, and only be slower."""
    folder = tiny.save(tmp_path, architecture, loader, num_labels=1)
    ours, texts = Loaded(kind, folder, precision="fp32"), ["the ferry leaves at dawn", "us", ""]
    params = {"query": "the food"} if kind == "rerank" else {}
    assert ours.model.choice.runtime == "unpadded"
    np.testing.assert_allclose(ours(texts, **params), ours.alone(texts, **params), atol=1e-4)
