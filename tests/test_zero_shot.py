"""kind = "zero-shot", on tiny models, against transformers' pipeline."""

import pytest
import tiny
import transformers
from loaded import Loaded, assert_same_labels

from batchwell import InputError, ModelLoadError

LOADER = "AutoModelForSequenceClassification"
NLI = ["contradiction", "neutral", "entailment"]
LABELS = ["food", "the ferry at dawn", "door"]
TEXTS = ["How was the food ?", "nobody came to open the door for us . " * 30, "us"]


def saved(folder, architecture="bert", names=NLI, **options):
    ids = {name: id for id, name in enumerate(names)}
    options |= {"id2label": dict(enumerate(names)), "label2id": ids}
    return tiny.save(folder, architecture, LOADER, tokens={"model_max_length": 64}, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("nli"))


@pytest.fixture(scope="module")
def model(folder):
    return Loaded("zero-shot", folder, precision="fp32")


@pytest.mark.parametrize(
    ("architecture", "names"),
    [
        ("bert", NLI),
        ("roberta", ["ENTAILMENT", "NEUTRAL", "CONTRADICTION"]),
        ("deberta-v2", ["not_entailment", "entailment"]),
        ("bart", NLI),
    ],
)
def test_scores_agree_with_the_pipeline(tmp_path, architecture, names):
    folder = saved(tmp_path, architecture, names)
    ours = Loaded("zero-shot", folder, precision="fp32")
    theirs = transformers.pipeline("zero-shot-classification", folder)
    # The last template is longer than what is left of the text, which alone must be cut.
    for labels, options in [
        (LABELS, {}),
        (LABELS[:1], {}),
        (LABELS, {"multi_label": True, "hypothesis_template": "the door " * 20 + "{}"}),
    ]:
        found = ours(TEXTS, labels=labels, top_k=3, **options)
        for row, expected in zip(found, theirs(TEXTS, labels, **options), strict=True):
            pairs = zip(expected["labels"], expected["scores"], strict=True)
            assert_same_labels(row, [{"label": name, "score": score} for name, score in pairs])


def test_a_text_with_barts_end_token_in_it_shares_a_micro_batch(tmp_path):
    model = Loaded("zero-shot", saved(tmp_path, "bart"), precision="fp32")
    texts = ["us", "<s>the ferry</s> leaves", "the door"]
    assert_same_labels(model(texts, labels=LABELS), model.alone(texts, labels=LABELS))


def test_contradiction_is_found_by_its_name(tmp_path, model):
    def swap(model, tokenizer):
        for weights in model.classifier.parameters():
            weights[:] = weights[[1, 0, 2]]

    folder = saved(tmp_path, names=["neutral", "contradiction", "entailment"], change=swap)
    swapped, params = Loaded("zero-shot", folder, precision="fp32"), {"labels": ["food"]}
    assert_same_labels(swapped(TEXTS, **params), model(TEXTS, **params))


def test_labels_may_be_a_list_a_text_or_an_option(folder, model):
    expected = model.alone(TEXTS, labels=LABELS)
    assert_same_labels(model(TEXTS, labels=" food,the ferry at dawn , door,food,"), expected)
    configured = Loaded("zero-shot", folder, precision="fp32", options={"labels": LABELS})
    assert_same_labels(configured(TEXTS), expected)
    assert configured(["us"], labels=["a, b"])[0]["label"] == "a, b"


def test_a_rows_cost_counts_its_pairs_and_a_cut_text_is_reported(model):
    prepared, costs = model.model.prepare(TEXTS, {"labels": LABELS})
    assert costs[1] == 64 * len(LABELS)
    assert model.model.truncated(prepared) == [1]


def test_empty_rows(model):
    assert model([], labels=LABELS) == []
    (found,) = model([""], labels=LABELS, top_k=9)
    assert sum(each["score"] for each in found) == pytest.approx(1)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({}, "needs labels.*--param labels=a,b"),
        ({"labels": " , "}, "needs labels"),
        ({"labels": ["a", " "]}, "blank"),
        ({"labels": [1, 2]}, r"labels\[0\]"),
        ({"labels": list(map(str, range(1001)))}, "up to 1,000"),
        ({"labels": ["a", "door " * 70]}, "leaves none of the model's 64 tokens"),
        ({"labels": LABELS, "hypothesis_template": "It is {label}"}, "needs a {}"),
    ],
)
def test_bad_parameters_are_refused(model, params, cause):
    with pytest.raises(InputError, match=cause):
        model(TEXTS, **params)


def test_a_model_without_entailment_does_not_load(tmp_path):
    with pytest.raises(ModelLoadError, match=r"NLI model.*has bad, good"):
        Loaded("zero-shot", saved(tmp_path, names=["bad", "good"]))
