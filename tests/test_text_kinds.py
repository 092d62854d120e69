"""embed's parameters, classify, rerank and generate: real models, against their libraries."""

import json
import shutil
import threading

import numpy as np
import pytest
import torch
import transformers
from loaded import Loaded, assert_same_labels
from sentence_transformers import CrossEncoder, SentenceTransformer

from batchwell import InputError, ModelLoadError
from batchwell.config.settings import DEFAULT_SOURCE
from batchwell.data import wire
from batchwell.kinds.hf.decoding import Sampler
from batchwell.weights import sealing, sources

TEXTS = [
    "The food was wonderful.",
    "No.",
    "I waited two hours, and nobody came to open the door for us.",
]
LONG = "It goes on and on. " * 200
T5, GPT = "google-t5/t5-small", "distilbert/distilgpt2"
GERMAN = "translate English to German: "


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Decoding is many small steps, and at each, torch's threads would wait for a busy core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def embed():
    return Loaded("embed", DEFAULT_SOURCE, precision="fp32")


@pytest.fixture(scope="module")
def t5():
    return Loaded("generate", T5, precision="fp32", options={"prefix": GERMAN})


@pytest.fixture(scope="module")
def gpt():
    return Loaded("generate", GPT, precision="fp32", options={"max_new_tokens": 8})


def reference(name):
    is_causal = name == GPT
    loader = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    model, tokenizer = (
        loader.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )

    def generate(text, **options):
        inputs = tokenizer(text, return_tensors="pt")
        ids = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] * is_causal :]
        return tokenizer.batch_decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    return generate


def test_each_pooling_and_layer_is_that_of_the_hidden_states(embed):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_SOURCE)
    model = transformers.AutoModel.from_pretrained(DEFAULT_SOURCE)
    with torch.no_grad():
        found = [
            model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
            for text in TEXTS
        ]
    poolings = {
        "mean": lambda states: states.mean(0),
        "max": lambda states: states.max(0),
        "mean+max": lambda states: np.concatenate([states.mean(0), states.max(0)]),
        "first": lambda states: states[0],
        "last": lambda states: states[-1],
        "none": lambda states: states,
    }
    for layer in (-1, -2, 0):
        for name, pool in poolings.items():
            ours = embed(TEXTS, pooling=name, layer=layer, normalize=False)
            for vector, theirs in zip(ours, found, strict=True):
                np.testing.assert_allclose(
                    vector, pool(theirs.hidden_states[layer][0].numpy()), atol=1e-4
                )


def test_words_and_ids_stand_for_text_and_tokens_come_back(embed):
    text, words, ids, long = embed(
        ["hello world", ["hello", "world"], [101, 7592, 2088, 102], [101] + [7592] * 300],
        return_tokens=True,
    )["vector"]
    np.testing.assert_allclose([words, ids], [text, text], atol=1e-5)
    found = embed(["hello world", LONG], return_tokens=True)
    assert (found["tokens"][0], found["truncated"].tolist()) == (
        ["[CLS]", "hello", "world", "[SEP]"],
        [False, True],
    )
    assert long.shape == (384,)


def test_a_prefix_is_the_librarys_prompt():
    name = "intfloat/e5-small-v2"
    e5 = Loaded("embed", name, precision="fp32", options={"prefix": "passage: "})
    theirs = SentenceTransformer(name, device="cpu").encode(TEXTS, prompt="query: ")
    for ours in (e5(TEXTS, prefix="query: "), e5.alone(TEXTS, prefix="query: ")):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert not np.allclose(e5(TEXTS), theirs, atol=1e-3)


def test_a_sealed_model_gives_the_same_vectors(embed, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_MODEL_KEY", "a key for tests, and nothing else")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = sources.fetch(DEFAULT_SOURCE, tmp_path)
    with (tmp_path / "m.sealed").open("wb") as file:
        sealing.seal(folder, sources.files(folder), file, sealing.key())
    np.testing.assert_array_equal(
        Loaded("embed", tmp_path / "m.sealed", precision="fp32")(TEXTS), embed(TEXTS)
    )


def test_a_repositorys_code_runs_only_if_the_config_says_so(tmp_path, monkeypatch):
    folder = shutil.copytree(sources.fetch(DEFAULT_SOURCE, tmp_path), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n"
    )
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    with pytest.raises(ModelLoadError, match="trust_remote_code"):
        Loaded("embed", folder)
    assert not (tmp_path / "ran").exists()
    assert Loaded("embed", folder, trust_remote_code=True)(TEXTS).shape == (3, 384)
    assert (tmp_path / "ran").exists()


def test_classify_agrees_with_the_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ours, theirs = (
        Loaded("classify", name, precision="fp32"),
        transformers.pipeline("text-classification", name),
    )
    expected = theirs([*TEXTS, LONG], truncation=True)
    assert_same_labels(ours([*TEXTS, LONG]), expected)
    assert_same_labels(ours.alone(TEXTS), expected[:3])
    assert_same_labels(ours(TEXTS, top_k=5)[1], theirs(TEXTS, top_k=5)[1])
    pair = {"text": TEXTS[0], "text_pair": TEXTS[2]}
    for batch in ([pair], [list(pair.values())], {name: [text] for name, text in pair.items()}):
        assert_same_labels(ours(batch), theirs([pair]))


def test_rerank_agrees_with_the_cross_encoder():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How was the food?"
    ours, pairs = (
        Loaded("rerank", name, precision="fp32"),
        [[query, text] for text in [*TEXTS, LONG]],
    )
    expected = CrossEncoder(name, device="cpu").predict(pairs)
    for found in (ours(pairs), ours.alone(pairs), ours([*TEXTS, LONG], query=query)):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    with pytest.raises(InputError, match="query"):
        ours(TEXTS)
    with pytest.raises(ModelLoadError, match="lack"):
        Loaded("rerank", DEFAULT_SOURCE)


def test_translations_are_the_librarys(t5):
    theirs = reference(T5)
    expected = [theirs(GERMAN + text, max_new_tokens=128)[0] for text in TEXTS]
    assert t5(TEXTS) == t5.alone(TEXTS) == expected
    best = [
        theirs(GERMAN + t, num_beams=3, num_return_sequences=2, max_new_tokens=9) for t in TEXTS
    ]
    assert t5(TEXTS, num_beams=3, n_best=2, max_new_tokens=9) == best


def test_continuations_are_the_librarys(gpt):
    theirs = reference(GPT)
    assert gpt(TEXTS) == [theirs(text, max_new_tokens=8, do_sample=False)[0] for text in TEXTS]
    prepared, _ = gpt.model.prepare(["", LONG], {})
    assert gpt.model.truncated(prepared) == [1] and list(map(len, prepared)) == [1, 1016]


def test_a_seed_gives_a_row_the_same_samples_in_any_company(gpt):
    params = {"temperature": 1.0, "top_p": 0.9, "top_k": 50, "n_best": 2}
    samples = gpt(TEXTS, seed=1, **params)
    assert samples == gpt.alone(TEXTS, seed=1, **params) != gpt(TEXTS, seed=2, **params)
    assert all(first != second for first, second in samples)
    assert gpt(TEXTS, temperature=1.0, top_k=1) == gpt(TEXTS)


def test_the_pieces_of_a_stream_make_the_whole_text(t5, gpt):
    for model in (t5, gpt):
        texts, prepared = [""] * 3, model.model.prepare(TEXTS, {})[0]
        pieces = list(map(wire.loads, model.model.stream(prepared, {})))
        for row, piece in pieces:
            texts[row] += piece
        assert texts == model(TEXTS) and len(pieces) > 6
    endless = gpt.model.stream(prepared, {"max_new_tokens": 900, "min_new_tokens": 900})
    next(endless)
    threads = threading.active_count()
    endless.close()
    assert threading.active_count() == threads - 1


@pytest.mark.parametrize("causal", [False, True])
def test_an_ensemble_follows_the_mean_of_its_members_chances(tmp_path, causal):
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    ends = {"vocab_size": len(tokenizer), "eos_token_id": 1, "pad_token_id": 0}
    models = []
    for seed in range(2):
        torch.manual_seed(seed)
        if causal:
            config = transformers.GPT2Config(
                n_embd=16, n_layer=1, n_head=2, initializer_range=1.0, bos_token_id=0, **ends
            )
            models.append(transformers.GPT2LMHeadModel(config).eval())
        else:
            config = transformers.T5Config(
                d_model=16,
                d_ff=16,
                d_kv=8,
                num_layers=1,
                num_heads=2,
                initializer_factor=3.0,
                decoder_start_token_id=0,
                **ends,
            )
            models.append(transformers.T5ForConditionalGeneration(config).eval())
        for part in (models[-1], tokenizer):
            part.save_pretrained(tmp_path / str(seed))

    @torch.no_grad()
    def search(text, beams):
        """With no cache, and nothing of transformers' own decoding."""
        ids, found = tokenizer(text)["input_ids"], [(0.0, [])]
        for _ in range(4):
            grown = []
            for score, new in found:
                inputs = (
                    {"input_ids": ids + new}
                    if causal
                    else {"input_ids": ids, "decoder_input_ids": [0, *new]}
                )
                inputs = {name: torch.tensor([value]) for name, value in inputs.items()}
                top = (
                    torch.stack([m(**inputs).logits[0, -1].softmax(0) for m in models])
                    .mean(0)
                    .log()
                    .topk(beams)
                )
                grown += [
                    (score + s, [*new, id])
                    for s, id in zip(top.values.tolist(), top.indices.tolist(), strict=True)
                ]
            found = sorted(grown, reverse=True)[:beams]
        return tokenizer.decode(
            found[0][1], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    ensemble = Loaded("generate", [tmp_path / "0", tmp_path / "1"], precision="fp32")
    for beams in (1, 3):
        assert ensemble(TEXTS, num_beams=beams, max_new_tokens=4) == [
            search(text, beams) for text in TEXTS
        ]


@pytest.mark.parametrize(
    ("model", "params", "cause"),
    [
        ("t5", {"num_beams": 10_000}, "<= 16"),
        ("t5", {"num_beam": 2}, "Did you mean 'num_beams'"),
        ("t5", {"n_best": 2}, "n_best needs"),
        ("t5", {"temperature": float("nan")}, "temperature"),
        ("t5", {"temperature": 1, "num_beams": 2}, "not both"),
        ("gpt", {"max_new_tokens": 2000}, "to 1023"),
        ("embed", {"layer": 7}, "from -7 to 6"),
        ("embed", {"pooling": "median"}, "pooling"),
        ("embed", {"prompt": "qery"}, "no prompt"),
    ],
)
def test_a_bad_parameter_is_refused_before_any_row(request, model, params, cause):
    with pytest.raises(InputError, match=cause):
        request.getfixturevalue(model).model.check(params)


def test_an_empty_text_with_no_token_never_gets_its_neighbours_vector():
    embed = Loaded("embed", GPT, precision="fp32", max_batch_tokens=1024)
    np.testing.assert_allclose(embed(["a secret", ""])[1], embed([""])[0], atol=1e-3)


def test_the_draws_for_a_card_follow_each_rows_seed_and_change_with_each_step():
    both, alone = (Sampler(seeds, 1, None, 1) for seeds in ([1, 2], [2]))
    first, second = (both._draw_on_device(torch.zeros(2, 50)) for _ in range(2))
    assert torch.equal(first[1:], alone._draw_on_device(torch.zeros(1, 50)))
    assert not torch.equal(first[0], first[1]) and not torch.equal(first, second)
