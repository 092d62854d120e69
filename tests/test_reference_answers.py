"""A table of tiny models, by architecture and saved form, against their reference libraries."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st
from loaded import Loaded, assert_same_labels
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from batchwell import ModelLoadError
from batchwell.data import wire
from batchwell.weights import sources

TEXTS = ["the food", "How was the ferry? Größe, 値段 🙂", "us</s>", "nobody came to the door " * 30]
PAIRS = [["How was the food?", text] for text in TEXTS] + [[TEXTS[3], TEXTS[3] + "."]]
CLASSIFIER, CAUSAL = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
PROMPTS = {"prompts": {"query": "query: ", "other": "us "}, "default_prompt_name": "query"}
FLAT = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>It was{% endif %}"
)
STRUCTURED = FLAT.replace("m.content", "m.content[0].text")
# These number their positions from 2, so 66 positions hold 64 tokens. The references fail beyond.
OFFSET = ("roberta", "xlm-roberta", "mpnet")


def load(kind, folder, **settings):
    return Loaded(kind, folder, precision="fp32", max_batch_tokens=1024, **settings)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def resaved(model, folder):
    model.save(str(folder := Path(folder, "saved")), create_model_card=False)
    return folder


def assert_same_vectors(folder, limit=None):
    ours, theirs = load("embed", folder), SentenceTransformer(str(folder), device="cpu")
    theirs.max_seq_length = limit or theirs.max_seq_length
    np.testing.assert_allclose(ours(TEXTS), theirs.encode(TEXTS, batch_size=1), atol=1e-4)
    return ours, theirs


def assert_same_scores(folder, limit=None):
    ours, theirs = load("rerank", folder), CrossEncoder(str(folder), device="cpu", max_length=limit)
    np.testing.assert_allclose(ours(PAIRS), theirs.predict(PAIRS, batch_size=1), atol=1e-4)
    return ours


@pytest.mark.parametrize("architecture", sorted(tiny.ARCHITECTURES.keys() - {"bart", "mpt"}))
def test_embed_agrees_with_sentence_transformers(tmp_path, architecture):
    loader = CAUSAL if architecture in ("llama", "qwen3") else "AutoModel"
    assert_same_vectors(tiny.save(tmp_path, architecture, loader), 64 * (architecture in OFFSET))


@pytest.mark.parametrize("architecture", sorted(tiny.ARCHITECTURES.keys() - {"t5", "bart", "mpt"}))
def test_rerank_agrees_with_the_cross_encoder(tmp_path, architecture):
    folder = tiny.save(tmp_path, architecture, CLASSIFIER, num_labels=1)
    ours = assert_same_scores(folder, 64 if architecture in OFFSET else None)
    assert ours.model.revision == sources.revision(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("roberta", {}),
        ("xlnet", {}),
        ("bert", {"problem_type": "multi_label_classification"}),
        ("gpt2", {"pad_token_id": None}),
        ("llama", {"pad_token_id": None}),
    ],
)
def test_classify_agrees_with_the_pipeline(tmp_path, architecture, config):
    folder = tiny.save(tmp_path, architecture, CLASSIFIER, num_labels=3, **config)
    limit = {"roberta": 64, "xlnet": 1000}.get(architecture, 66)
    theirs = transformers.pipeline("text-classification", folder)
    expected = theirs(TEXTS, truncation=True, max_length=limit)
    assert_same_labels(load("classify", folder)(TEXTS), expected)


def test_a_saved_length_beyond_the_models_positions_is_cut_to_them(tmp_path):
    folder = resaved(SentenceTransformer(tiny.save(tmp_path, "roberta"), device="cpu"), tmp_path)
    edit(folder / "sentence_bert_config.json", max_seq_length=66)
    ours, _ = assert_same_vectors(folder, 64)
    assert ours.model.truncated(ours.model.prepare(TEXTS, {})[0]) == [3]


def _options(**options):
    return lambda folder: edit(folder / "sentence_bert_config.json", **options)


def _as_older_releases_saved_it(folder):
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')


# Each has the tokenizer's options; and the model's, or None if it is saved by transformers alone.
SAVED_FORMS = {
    "a prompt": ({}, PROMPTS, None),
    "a template alone": ({"chat_template": FLAT}, None, None),
    "a structured template alone": ({"chat_template": STRUCTURED}, None, None),
    "a template that cuts the start": (
        {"chat_template": FLAT, "truncation_side": "left"},
        {},
        None,
    ),
    "a template and a prompt": ({"chat_template": FLAT}, PROMPTS, None),
    "a structured template and a prompt": ({"chat_template": STRUCTURED}, PROMPTS, None),
    "a template with options": (
        {"chat_template": FLAT},
        {},
        _options(
            processing_kwargs={
                "chat_template": {"add_generation_prompt": True},
                "text": {"max_length": 40},
            }
        ),
    ),
    "a template whose end is not kept": (
        {"chat_template": FLAT},
        {},
        _options(processing_kwargs={"chat_template": {"restore_suffix": False}}),
    ),
    "a template that is not used": ({"chat_template": FLAT}, {}, _as_older_releases_saved_it),
    "a length and lower case": ({}, {}, _options(max_seq_length=12, do_lower_case=True)),
    "a length for queries": ({}, {}, _options(query_length=5)),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_an_embedder_is_read_as_it_was_saved(tmp_path, form):
    tokens, options, change = SAVED_FORMS[form]
    folder = tiny.save(tmp_path, "qwen3", CAUSAL, tokens=tokens)
    if options is not None:
        folder = resaved(SentenceTransformer(folder, device="cpu", **options), tmp_path)
    if change:
        change(folder)
    ours, theirs = assert_same_vectors(folder)
    expected = theirs.encode(TEXTS, prompt="It was ", batch_size=1)
    np.testing.assert_allclose(ours(TEXTS, prefix="It was "), expected, atol=1e-4)
    # A checkpoint whose rows were embedded without the template must not be resumed.
    is_same = ours.model.revision == sources.revision(Path(folder))
    assert is_same == ("message" not in theirs.modalities)


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_reranker_is_read_as_it_was_saved(tmp_path, form):
    tokens, options, change = SAVED_FORMS[form]
    folder = tiny.save(tmp_path, "bert", CLASSIFIER, tokens=tokens, num_labels=1)
    if options is not None:
        model = CrossEncoder(folder, device="cpu", activation_fn=torch.nn.Tanh(), **options)
        folder = resaved(model, tmp_path)
    if change is _as_older_releases_saved_it:
        (folder / "modules.json").unlink()  # The rest of what was saved is then not read.
    elif change:
        change(folder)
    is_same = assert_same_scores(folder).model.revision == sources.revision(Path(folder))
    assert is_same == (form == "a length for queries")


@pytest.mark.parametrize("width", [16, 8])
def test_a_dense_layer_may_have_a_residual(tmp_path, width):
    layers = [modules.Transformer(tiny.save(tmp_path, "bert")), modules.Pooling(16)]
    layers += [modules.Dense(16, width, use_residual=True), modules.Normalize()]
    model = SentenceTransformer(modules=layers, device="cpu", truncate_dim=6)
    assert_same_vectors(resaved(model, tmp_path))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: (folder / "chat_template.jinja").unlink(), "chat template"),
        (
            lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
            "leaves out",
        ),
        (_options(processing_kwargs={"text": {"add_special_tokens": False}}), "add_special_tokens"),
        (_options(transformer_task="text-generation"), "transformer_task"),
        (
            lambda folder: (folder / "modules.json").write_text(
                json.dumps([{"path": "", "type": f"sentence_transformers.{name}"} for name in "AB"])
            ),
            "modules are A, B",
        ),
    ],
)
def test_a_reranker_that_would_differ_is_refused(tmp_path, change, cause):
    folder = tiny.save(tmp_path, "bert", CLASSIFIER, tokens={"chat_template": FLAT}, num_labels=1)
    change(folder := resaved(CrossEncoder(folder, device="cpu"), tmp_path))
    with pytest.raises(ModelLoadError, match=cause):
        load("rerank", folder)


@pytest.fixture(scope="module", params=[("bert", "right"), ("roberta", "left"), ("gpt2", "right")])
def short_reranker(request, tmp_path_factory):
    architecture, side = request.param
    tokens = {"truncation_side": side, "model_max_length": 11 + (architecture == "bert")}
    folder = tmp_path_factory.mktemp("short")
    tiny.save(folder, architecture, CLASSIFIER, tokens=tokens, num_labels=1)
    return load("rerank", folder).model, transformers.AutoTokenizer.from_pretrained(folder)


_WORDS = st.lists(st.sampled_from([" wonderful", " nobody", " ferry", "é"]), max_size=30)


@given(pairs=st.lists(st.tuples(_WORDS.map("".join), _WORDS.map("".join)), min_size=1, max_size=4))
def test_a_pair_is_cut_as_its_tokenizer_cuts_it(short_reranker, pairs):
    model, tokenizer = short_reranker
    assume(all(map(any, pairs)))
    ours = model.prepare(pairs, {})[0]
    theirs = tokenizer(pairs, truncation=True, return_token_type_ids=True)
    assert ours == theirs["input_ids"]
    assert [row.types for row in ours] == theirs["token_type_ids"]
    assert [row.is_truncated for row in ours] == [bool(e.overflowing) for e in theirs.encodings]


def test_cutting_a_pair_takes_memory_in_step_with_its_length(short_reranker):
    """The tokenizer would pair each of 400 pieces of one text with each piece of the other."""

    def peak_kb():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak_kb()
    short_reranker[0].prepare([[" ferry" * 2000, " nobody" * 2000]], {})
    assert peak_kb() - before < 30_000


PROMPTED = ["the ferry", "How was the food ?", "nobody came to open the", "値段", "</s>us", "door "]


def _streamed(model, texts):
    found = [""] * len(texts)
    for row, piece in map(wire.loads, model.model.stream(model.model.prepare(texts, {})[0], {})):
        found[row] += piece
    return found


def _with_no_stray_bytes(model, tokenizer):
    vocabulary = tokenizer.get_vocab()
    model.generation_config.suppress_tokens = [
        id for token, id in vocabulary.items() if token.startswith("<0x")
    ] or None


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "t5", "bart"])
def test_generate_gives_what_the_model_adds_whole_and_streamed(tmp_path, architecture):
    is_causal = architecture not in ("t5", "bart")
    loader = CAUSAL if is_causal else "AutoModelForSeq2SeqLM"
    folder = tiny.save(tmp_path, architecture, loader, _with_no_stray_bytes)
    model = getattr(transformers, loader).from_pretrained(folder)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(folder), []
    for text in PROMPTED:
        inputs = tokenizer(text, return_tensors="pt")
        ids = (inputs["input_ids"][0], model.generate(**inputs, max_new_tokens=5)[0])
        prompt, whole = (tokenizer.decode(each, skip_special_tokens=True) for each in ids)
        expected.append(whole[len(prompt) * is_causal :])
    assert architecture != "llama" or any(text.startswith(" ") for text in expected)
    ours = load("generate", folder, options={"max_new_tokens": 5})
    assert ours(PROMPTED) == _streamed(ours, PROMPTED) == expected
    best = ours(PROMPTED, temperature=1, top_k=1, n_best=2)
    assert best == [[text, text] for text in expected]
    assert architecture != "llama" or not any(t.startswith(" ") for t in ours(["", "the</s>"]))


@pytest.mark.parametrize("architecture", ["bart", "qwen3"])
def test_a_prompts_padding_does_not_change_what_follows(tmp_path, architecture):
    def end_at_length_six(model, tokenizer):
        if architecture == "qwen3":
            model.generation_config.update(min_length=6, sequence_bias=[[[2], 100.0]])

    folder = tiny.save(tmp_path, architecture, CAUSAL, end_at_length_six)
    ours = load("generate", folder, options={"max_new_tokens": 5})
    assert ours(PROMPTED) == _streamed(ours, PROMPTED) == ours.alone(PROMPTED)


def test_a_long_prompt_does_not_change_its_neighbours_frequencies(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 2.0}
    folder = tiny.save(tmp_path, "llama", CAUSAL, _with_no_stray_bytes, rope_parameters=rope)
    ours = load("generate", folder, options={"max_new_tokens": 8})
    assert ours(TEXTS) == _streamed(ours, TEXTS) == ours.alone(TEXTS)
    embed = load("embed", folder)
    np.testing.assert_allclose(embed(TEXTS), embed.alone(TEXTS), atol=1e-4)


@pytest.mark.parametrize("penalty", ["repetition_penalty", "encoder_repetition_penalty"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_penalty_does_not_count_a_prompts_padding(tmp_path, penalty, beams):
    def end_with_the_padding(model, tokenizer):
        bias = [[[1], 6.0 if penalty == "repetition_penalty" else 1.0]]
        model.generation_config.update(eos_token_id=1, sequence_bias=bias, **{penalty: 5.0})

    folder, options = (
        tiny.save(tmp_path, "qwen3", CAUSAL, end_with_the_padding),
        {"max_new_tokens": 5},
    )
    ours = load("generate", folder, options=options | {"num_beams": beams})
    model, tokenizer = getattr(transformers, CAUSAL).from_pretrained(folder), tiny.tokenizer("gpt2")
    for prompt, text in zip(PROMPTED, ours(PROMPTED), strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        new = model.generate(ids, num_beams=beams, **options)[0, ids.shape[1] :]
        assert text == tokenizer.decode(new, skip_special_tokens=True)


def test_an_empty_prompt_is_the_start_token_though_its_id_is_0(tmp_path):
    ours = load("generate", tiny.save(tmp_path, "gpt2", CAUSAL), options={"max_new_tokens": 5})
    assert ours.model.prepare([""], {})[0] == [[0]]


def test_a_config_may_name_its_positions_otherwise(tmp_path):
    assert_same_vectors(tiny.save(tmp_path, "mpt"), 66)


def test_an_adapter_that_would_be_ignored_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_peft_available", lambda: False)
    Path(tiny.save(tmp_path, "bert"), "adapter_config.json").write_text("{}")
    with pytest.raises(ModelLoadError, match="peft"):
        load("embed", tmp_path)


def test_a_causal_model_keeps_the_end_of_a_prompt_with_a_tokenizer_in_python(tmp_path):
    tiny.save(tmp_path, "llama", CAUSAL, vocab_size=384)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    (tokenizer := transformers.ByT5Tokenizer()).save_pretrained(tmp_path)
    ours, text = load("generate", tmp_path, options={"max_new_tokens": 6}), TEXTS[3] + "the end"
    assert ours.model.prepare([text], {})[0] == [tokenizer(text)["input_ids"][-60:]]
