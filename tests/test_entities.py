"""kind = "entities": against transformers' pipeline, and on models whose labels are known."""

import re
import unicodedata
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from loaded import Loaded

from batchwell import InputError
from batchwell.data import tensors
from batchwell.kinds.hf import words
from batchwell.kinds.hf.windows import Windows
from client.gateway.oip import inference

pytestmark = pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")

LOADER = "AutoModelForTokenClassification"
# `by_initial` gives a word the label of its first letter.
INITIALS = {"B": "B-PER", "I": "I-PER", "E": "E-PER", "S": "S-PER", "L": "L-PER", "U": "U-PER"}
INITIALS |= {"C": "B-LOC", "D": "I-LOC", "T": "time-of-day"}


def by_initial(model, tokenizer):
    tables = model.base_model.embeddings
    for weights in (*tables.parameters(), *model.classifier.parameters()):
        weights.zero_()
    tables.LayerNorm.weight += 1
    model.classifier.weight += torch.eye(*model.classifier.weight.shape)
    tables.word_embeddings.weight[:, 0] = 1
    for label, initial in enumerate(INITIALS, 1):
        for token in (initial, f"Ġ{initial}", f"▁{initial}"):
            if token in tokenizer.vocab:
                tables.word_embeddings.weight[tokenizer.vocab[token], label] = 2


@pytest.fixture(scope="module", params=["roberta", "llama"])
def known(request, tmp_path_factory):
    """With a byte-level tokenizer, and with one like SentencePiece."""
    folder, names = tmp_path_factory.mktemp("known"), dict(enumerate(["O", *INITIALS.values()]))
    options = {"num_hidden_layers": 0, "id2label": names, "style": request.param}
    tiny.save(folder, "bert", LOADER, by_initial, {"words": (" " + " ".join(INITIALS),)}, **options)
    return Loaded("entities", folder, precision="fp32")


def assert_same_entities(texts, ours, theirs):
    for text, found, expected in zip(texts, ours, theirs, strict=True):
        assert [(each["label"], each["text"], each["end"]) for each in found] == [
            (each["entity_group"], text[each["start"] : each["end"]].strip(), each["end"])
            for each in expected
        ]
        assert [each["score"] for each in found] == pytest.approx(
            [each["score"] for each in expected], abs=1e-4
        )


def test_a_real_model_agrees_with_the_pipeline_in_whole_words():
    name = "dslim/distilbert-NER"
    texts = [
        "  🙂 Wolfgang Schäuble met Ngozi Okonjo-Iweala in Ouagadougou (Burkina Faso).",
        "nothing to see here",
        "Tell Hildegard that Kowalczyk left Volkswagen for €5.",
    ]
    ours = Loaded("entities", name, precision="fp32")
    theirs = transformers.pipeline("token-classification", name, aggregation_strategy="first")
    assert_same_entities(texts, found := ours(texts), theirs(texts))
    assert {"Wolfgang Schäuble", "Ouagadougou"} <= {each["text"] for each in found[0]}
    assert ours.model.choice.runtime != "stock"


@pytest.mark.parametrize(
    "architecture", ["bert", "distilbert", "electra", "roberta", "convbert", "gpt2"]
)
def test_other_architectures_agree_with_the_pipeline_whatever_the_neighbours(
    tmp_path, architecture
):
    names = dict(enumerate(["O", "B-PER", "I-PER", "I-LOC"]))
    folder = tiny.save(tmp_path, architecture, LOADER, id2label=names)
    texts = ["the ferry leaves at dawn and nobody came to open the doors", "How was the foodie"]
    theirs = transformers.pipeline("token-classification", folder, aggregation_strategy="first")
    expected = theirs(texts)
    assert any(expected)
    assert_same_entities(texts, Loaded("entities", folder, precision="fp32")(texts), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Bob Ivy met Bea Bo Ian", ["Bob Ivy", "Bea", "Bo Ian"]),
        ("Bob Ivy Eve Ian Sam Ivy", ["Bob Ivy Eve", "Ian", "Sam", "Ivy"]),
        ("Bob Lee Ian Uma Uma", ["Bob Lee", "Ian", "Uma", "Uma"]),
        ("Bob Dover and Ten Thirty", ["Bob", "Dover", "Ten Thirty"]),
        ("  🙂🙂 (Bob), Björk🙂 eBay B52.", ["Bob", "Björk", "B52"]),
        ("\tBob\n\n Ivy  \n", ["Bob\n\n Ivy"]),
        ("我在Cairo的Be\u0301a", ["Cairo", "Be\u0301a"]),
    ],
)
def test_words_are_grouped_by_their_tags_and_are_slices_of_the_text(known, text, expected):
    (found,) = known([text])
    assert [each["text"] for each in found] == expected
    assert [text[each["start"] : each["end"]] for each in found] == expected
    assert [each["label"] for each in found] == [
        re.sub("^.-", "", INITIALS[each[0]]) for each in expected
    ]


def test_a_long_text_loses_nothing_and_runs_within_the_budget(known, monkeypatch):
    names = [f"Bob{' Ivy' * (number % 23)}" for number in range(200)]
    text = "".join(f"{name} {'the ' * (at % 5)}" for at, name in enumerate(names))
    predictor, sizes = known.model._predictor, []
    forward = predictor._forward
    monkeypatch.setattr(
        predictor, "_forward", lambda p, layers: sizes.append(len(p.ids)) or forward(p, layers)
    )
    short, long = known(["Cairo", text])
    assert [each["text"] for each in (*short, *long)] == ["Cairo", *names]
    prepared, costs = known.model.prepare(["Cairo", text], {})
    assert max(sizes) <= known.model.budget.tokens < sum(sizes) == sum(costs)
    assert known.model.truncated(prepared) == []


@pytest.mark.parametrize("style", ["roberta", "llama"])
def test_a_space_that_is_a_token_of_its_own_carries_its_words_label(style):
    rust, text = tiny.tokenizer(style).backend_tokenizer, "the  Zed\nZed"
    encoding = rust.encode(text)
    found = words.of(text, encoding, rust)
    assert [text[start:end] for _, start, end in found] == text.split()
    assert [text[slice(*encoding.offsets[first])] for first, _, _ in found] == ["the", " ", "Z"]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "intfloat/e5-small-v2"])
def test_a_word_keeps_accents_that_are_characters_of_their_own(name):
    rust = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    text = unicodedata.normalize("NFD", "José Bélinda Mün\xadchen Zoé")
    found = words.of(text, rust.encode(text), rust)
    assert [text[start:end] for _, start, end in found] == text.split()


def windows_of(length, limit, head=1, tail=1):
    ids = list(range(head + length + tail))
    mask = [1] * head + [0] * length + [1] * tail
    return ids, Windows(SimpleNamespace(ids=ids, type_ids=ids, special_tokens_mask=mask), limit)


@given(st.integers(1, 99), st.integers(5, 30), st.integers(0, 2), st.integers(0, 2), st.randoms())
def test_each_token_is_taken_from_one_window(length, limit, head, tail, chance):
    ids, windows = windows_of(length, limit, head, tail)
    assert max(map(len, windows.tokens)) <= limit
    assert (len(windows.tokens) == 1) == (len(ids) <= limit)
    may_end = [np.array([chance.random() < 0.5 for _ in each]) for each in windows.tokens]
    assert windows.join(list(map(np.array, windows.tokens)), may_end).tolist() == ids


def test_a_seam_avoids_what_either_window_takes_for_an_entity():
    _, windows = windows_of(50, 34)  # Tokens 25 to 32 are in both.
    first, second = map(np.array, windows.tokens)
    may_end = [~np.isin(first, [28, 29]), ~np.isin(second, [29, 30, 31])]
    assert windows.join([first * 0, second * 0 + 1], may_end).argmax() == 27


def test_empty_and_wrong_rows(known):
    assert known([]) == []
    assert known(["", " \n", "the door"]) == [[], [], []]
    with pytest.raises(InputError, match="takes text, not int"):
        known([1])


def test_a_model_is_described_alike_whether_or_not_its_example_has_an_entity():
    found, none = (tensors.sketch(["a"], [row], True) for row in ([{"label": "PER"}], []))
    assert found == none


def test_int8_finds_the_same_entities(tmp_path):
    folder = tiny.save(tmp_path, "bert", LOADER, initializer_range=0.05)
    exact, quick = (Loaded("entities", folder, precision=name) for name in ("fp32", "int8"))
    (expected,), (found,) = exact(["the ferry leaves"]), quick(["the ferry leaves"])
    assert quick.model.precision == "int8"
    assert found == [each | {"score": pytest.approx(each["score"], abs=0.01)} for each in expected]


def test_rows_without_entities_are_text_in_a_tensor_reply():
    model = mock.Mock(served=mock.Mock(kind="entities", signature=None))
    assert inference._chosen([[], []], model, [])["output"].tolist() == ["[]", "[]"]


def test_a_job_whose_first_sections_have_no_entities_gets_a_typed_column(site):
    site.write(
        "names.py",
        """
        from batchwell import Predictor

        class Names(Predictor):
            def predict(self, batch):
                return [[{"text": row, "start": 0, "score": 0.5}] * row.istitle() for row in batch]
        """,
    )
    site.configure('[models.names]\npredictor = "names:Names"\nchunk_rows = 8')
    site.workers("gpu0")
    (source := site.folder / "in.txt").write_text("nobody\n" * 100 + "Bob\nnobody\n")
    site.client.run(source, output := site.folder / "out.parquet")
    found = pq.read_table(output)["output"]
    entity = pa.struct({"text": pa.string(), "start": pa.int64(), "score": pa.float64()})
    assert found.type == pa.list_(entity)
    assert list(map(len, found.to_pylist())) == [0] * 100 + [1, 0]
