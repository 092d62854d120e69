"""Where documents are cut, with the tokenizers of real models and the limits of each kind."""

import functools
import random
from itertools import pairwise
from pydoc_data.topics import topics

import msgspec
import numpy as np
import pyarrow as pa
import pytest
import tiny
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from loaded import Loaded
from tokenizers import Tokenizer

from batchwell import InputError, PartialResult
from batchwell.data.text_limit import TextLimit
from batchwell.files.input.section import Section
from batchwell.files.passages import pooling
from batchwell.files.passages.counting import TokenCounter
from batchwell.files.passages.splitter import Splitter

PROSE = "\n\n".join(topics[name] for name in sorted(topics))[:40_000]
FAMILY = "👨‍👩‍👧"
HARD = {
    "prose": PROSE,
    "no spaces": "ab,c" * 2000,
    "one word": "a" * 9000,
    "cjk": "東京都は日本の首都である。人口が多い" * 300,
    "emoji": FAMILY * 700,
    "accents": "e\u0301\u0323" * 2000,
    "spaces": f"a{' ' * 5000}b" + "\n" * 5000 + "c",
    "special": "[SEP] <|endoftext|></s> " * 200,
}
SOURCES = ["sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2", "google-t5/t5-small"]
TEMPLATE = "{% for turn in messages %}<s>{{ turn.role }} {{ turn.content }}</s>{% endfor %}"


@functools.cache
def tokenizer_of(source):
    found = Tokenizer.from_file(hf_hub_download(source, "tokenizer.json"))
    found.no_truncation()
    found.no_padding()
    return found


@functools.cache
def splitter(tokens, overlap=0, source=SOURCES[0], room=10_000, before=""):
    limit = TextLimit(tokenizer=tokenizer_of(source).to_str(), tokens=room, before=before)
    return Splitter(limit, tokens, overlap, print)


def spans_of(text, by):
    """Checked: they move forward, and leave out nothing but spaces."""
    (spans,) = by.spans([text], lambda: None)
    assert all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(spans))
    edges = [(0, 0), *spans, (len(text), 0)]
    assert not "".join(text[a[1] : b[0]] for a, b in pairwise(edges)).strip()
    return spans


def passages(text, by):
    return [text[start:end] for start, end in spans_of(text, by)]


def count(text, source=SOURCES[0]):
    return len(tokenizer_of(source).encode(text, add_special_tokens=False))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", HARD)
def test_every_passage_fits_with_its_prefix_and_no_character_is_cut(source, name):
    text, by = HARD[name], splitter(64, 8, source, room=48, before="passage: ")
    found = passages(text, by)
    assert max(count(f"passage: {each}", source) for each in found) <= 48
    assert all(each == each.strip() != "" for each in found)
    if unit := {"emoji": FAMILY, "accents": "e\u0301\u0323"}.get(name):
        assert not "".join(each.replace(unit, "") for each in found)
    if name in ("prose", "no spaces"):  # They are not needlessly short.
        assert len(found) < 2 * count(text, source) / (by.tokens - 8)


@given(
    st.lists(st.text("ab .\n\r\t東。é\u0301🙂\x1c\u2028", max_size=40), max_size=30).map("".join)
)
def test_any_text_is_covered(text):
    found = passages(text, splitter(9, 3, SOURCES[1]))
    assert all(count(each, SOURCES[1]) <= 9 for each in found)


def test_it_cuts_at_paragraphs_then_sentences_then_words():
    text = "One two. Three.\n\nFour five six. Seven eight nine ten.\n\na b c d e f g h i j"
    assert passages(text, splitter(8)) == [
        "One two. Three.",
        "Four five six.",
        "Seven eight nine ten.",
        "a b c d e f g h",
        "i j",
    ]


def test_no_paragraph_that_fits_is_cut():
    paragraphs = [each.strip() for each in PROSE.split("\n\n") if 0 < count(each) <= 100]
    found = passages("\n\n".join(paragraphs), splitter(100))
    assert [part.strip() for each in found for part in each.split("\n\n")] == paragraphs


def test_passages_overlap_by_whole_words_across_blocks_too():
    text = " ".join(random.Random(0).choices(["one", "door", "ferry", "the", "dawn"], k=3000))
    spans = spans_of(text, splitter(20, 5))
    assert {len(text[b[0] : a[1]].split()) for a, b in pairwise(spans)} == {5}
    assert all(a[1] < b[0] for a, b in pairwise(spans_of(text, splitter(20))))


@pytest.mark.parametrize("between", ["\n\n", " ", ""])
def test_an_edit_changes_few_passages_even_among_sentences_of_one_length(between):
    sentences = [f"Item {n} is here." for n in range(100, 1000)]
    before = passages(between.join(sentences), by := splitter(32))
    for at in (0, 300, 700):
        after = passages(between.join([*sentences[:at], "A new one came.", *sentences[at:]]), by)
        assert len(set(after) - set(before)) <= 20 < len(before) / 5


def test_a_new_sentence_in_text_with_no_paragraphs_changes_under_three_passages_on_average():
    words, chance = PROSE.split(), random.Random(0)
    sentences = [
        f"The {' '.join(chance.sample(words, chance.randint(5, 20)))}." for _ in range(300)
    ]
    before, changed = passages(" ".join(sentences), by := splitter(254)), []
    for at in range(0, 300, 10):
        after = passages(" ".join([*sentences[:at], sentences[-at], *sentences[at:]]), by)
        changed.append(len(set(after) - set(before)))
    assert 1 <= np.mean(changed) < 3
    assert np.mean(list(map(count, before))) > 0.75 * 254


@pytest.mark.parametrize("unit", ["word ", "ab,c", "東京", "a\n"])
def test_the_characters_measured_grow_linearly(unit, monkeypatch):
    measured, estimate = [], TokenCounter.estimate
    monkeypatch.setattr(
        TokenCounter, "estimate", lambda self, text: measured.append(text) or estimate(self, text)
    )
    by, totals = splitter.__wrapped__(32), []
    for repeats in (2000, 8000):
        measured.clear()
        spans_of(unit * repeats, by)
        totals.append(sum(map(len, measured)))
    assert totals[1] < 5 * totals[0]


NLI = {"id2label": {0: "contradiction", 1: "entailment"}}
CAUSAL, LABELS = "AutoModelForCausalLM", "AutoModelForSequenceClassification"


@pytest.mark.parametrize(
    ("kind", "saved", "params"),
    [
        ("embed", {"architecture": "bert"}, {"prefix": "query document th"}),
        ("embed", {"architecture": "qwen3", "tokens": {"chat_template": TEMPLATE}}, {}),
        ("classify", {"architecture": "roberta", "loader": LABELS}, {}),
        ("entities", {"architecture": "bert", "loader": "AutoModelForTokenClassification"}, {}),
        ("zero-shot", {"architecture": "bert", "loader": LABELS, **NLI}, {"labels": "a,the door"}),
        ("generate", {"architecture": "llama", "loader": CAUSAL}, {"max_new_tokens": 20}),
        ("generate", {"architecture": "bart", "loader": "AutoModelForSeq2SeqLM"}, {"prefix": "a "}),
    ],
)
def test_each_kind_takes_its_passages_whole_and_has_no_room_to_spare(tmp_path, kind, saved, params):
    options = {"max_new_tokens": 8} if kind == "generate" else {}
    loaded = Loaded(kind, tiny.save(tmp_path, **saved), options=options).model
    limit = TextLimit.unpacked(loaded.text_limit(params))

    def is_any_cut(limit):
        found = passages("e door " + "the ferry 0 1 " * 150, Splitter(limit, 1000, 0, print))
        prepared, _ = loaded.prepare(found, params)
        if kind == "entities":
            return any(len(row.windows.tokens) > 1 for row in prepared)
        return bool(loaded.truncated(prepared))

    assert not is_any_cut(limit)
    assert is_any_cut(msgspec.structs.replace(limit, tokens=limit.tokens + 3))


def test_a_chat_models_passages_leave_room_for_its_template_and_answer(tmp_path):
    folder = tiny.save(tmp_path, "llama", CAUSAL, tokens={"chat_template": TEMPLATE})
    chat = Loaded("chat", folder)
    params = {"system": "the ferry leaves", "max_new_tokens": 4, "details": True}
    limit = TextLimit.unpacked(chat.model.text_limit(params))
    found = passages("the door 0 1 " * 40, Splitter(limit, 1000, 0, print))
    assert max(each["prompt_tokens"] for each in chat(found, **params)) == 66 - 4
    with pytest.raises(InputError, match="lower its max_new_tokens"):
        Splitter(TextLimit.unpacked(chat.model.text_limit({})), 1000, 0, print)


def test_a_pooled_document_fails_with_any_passage_and_keeps_unit_length():
    sent, texts = np.array([0, 0, 2, 2, 3, 3, 4]), {None: pa.array(list("abcde"))}
    section = Section(0, pa.table({}), texts, {None: pa.array(list("aaccdde"))}, sent, {}, 0)
    vectors = np.float32([[1, 0], [0, 1], [9, 9], [2, 0], [0, 1], [3, 4]])
    error = InputError("bad")
    result = PartialResult(vectors, np.array([0, 1, 2, 4, 5, 6]), {3: error}, [2, 5])
    whole, pooled = pooling.pooled(section, result)
    assert whole.sent[pooled.rows].tolist() == [0, 3, 4]
    assert (pooled.errors, pooled.truncated) == ({1: error}, [2])
    np.testing.assert_allclose(pooled.outputs, [[0.5**0.5] * 2, [1, 0.5], [3, 4]], rtol=1e-6)

    thinned = section.cut(4)[0].sending(np.array([False, False, False, True]))
    whole, pooled = pooling.pooled(thinned, PartialResult(vectors[3:5], np.arange(2), {}))
    assert (whole.sent[pooled.rows].tolist(), pooled.outputs.tolist()) == ([3], [[1, 0.5]])
