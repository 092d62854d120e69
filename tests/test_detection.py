"""Telling a model's kind from its files."""

import json
from contextlib import nullcontext

import pyarrow as pa
import pytest

from batchwell import ConfigError, InputError, ModelLoadError
from batchwell.config import settings
from batchwell.files import plan, resuming
from batchwell.files.output.manifest import ModelVersion
from batchwell.weights import detection, hub

TEXT, IMAGE = {"vocab_size": 9}, {"num_channels": 3}
ONE = TEXT | {"id2label": {"0": "LABEL_0"}}
NLI = TEXT | {"id2label": {"0": "contradiction", "1": "neutral", "2": "ENTAILMENT"}}
WHISPER = TEXT | {"model_type": "whisper", "num_mel_bins": 80}


def saved(folder, architecture, config, task=None, **files):
    files["config"] = config | {"architectures": [architecture]}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    if task:
        (folder / "README.md").write_text(f"---\npipeline_tag: {task}\n---\nA model.")
    return folder


def kind(folder):
    return detection.choose(folder, lambda: hub.card_task(folder, None))


@pytest.mark.parametrize(
    ("architecture", "config", "task", "expected"),
    [
        ("BertModel", TEXT, None, "embed"),
        ("BertForMaskedLM", TEXT, "fill-mask", "embed"),
        ("BertForSequenceClassification", TEXT, None, "classify"),
        ("BertForSequenceClassification", TEXT, "feature-extraction", "classify"),
        ("BertForSequenceClassification", ONE, "text-ranking", "rerank"),
        ("BertForSequenceClassification", ONE | {"sentence_transformers": {}}, None, "rerank"),
        ("BartForSequenceClassification", NLI, "zero-shot-classification", "zero-shot"),
        ("BartForSequenceClassification", NLI, "text-classification", "classify"),
        ("BertForTokenClassification", TEXT, None, "entities"),
        ("GPT2LMHeadModel", TEXT, None, "generate"),
        ("MarianMTModel", TEXT, "translation", "generate"),
        ("Qwen3ForCausalLM", TEXT, "feature-extraction", "embed"),
        ("Gemma3ForConditionalGeneration", {"vision_config": {}}, None, "generate"),
        ("MambaForCausalLM", TEXT | {"conv_kernel": 4, "state_size": 16}, None, "generate"),
        ("NemotronHForCausalLM", TEXT | {"conv_kernel": 4}, None, "generate"),
        ("EncoderDecoderModel", {"encoder": TEXT, "decoder": TEXT}, None, "generate"),
        ("ReformerModelWithLMHead", TEXT, None, "generate"),
        ("FlaubertWithLMHeadModel", TEXT | {"causal": False}, None, "embed"),
        ("Gemma3ForSequenceClassification", {"vision_config": {}}, None, "classify"),
        ("BertForSequenceClassification", TEXT | {"id2label": None}, None, "classify"),
        ("", {"pretrained_cfg": {}, "num_classes": 1000}, None, "classify-image"),
        ("", {"pretrained_cfg": {}, "num_classes": 0}, None, "embed-image"),
        ("BeitForMaskedImageModeling", TEXT | IMAGE | {"model_type": "beit"}, None, "embed-image"),
        ("ViTMAEForPreTraining", IMAGE, None, "embed-image"),
        ("ViTForImageClassification", IMAGE, None, "classify-image"),
        ("Dinov2Model", IMAGE, None, "embed-image"),
        ("CLIPModel", {"vision_config": {}}, "zero-shot-image-classification", "embed-image"),
        ("CLIPTextModel", TEXT, None, "embed"),
        ("WhisperForConditionalGeneration", WHISPER, None, "transcribe"),
    ],
)
def test_the_files_tell_the_kind(tmp_path, architecture, config, task, expected):
    assert kind(saved(tmp_path, architecture, config, task)) == expected
    detection.require(expected, tmp_path)


TEMPLATE = {"chat_template": "{{ messages }}"}


@pytest.mark.parametrize(
    ("architecture", "config", "task", "expected"),
    [
        ("LlamaForCausalLM", TEXT, None, "chat"),
        ("LlamaForCausalLM", TEXT, "text-generation", "chat"),
        ("Gemma3ForConditionalGeneration", {"vision_config": {}}, "image-text-to-text", "chat"),
        ("BlenderbotForConditionalGeneration", {"is_encoder_decoder": True}, None, "generate"),
        ("Qwen3ForCausalLM", TEXT, "feature-extraction", "embed"),
        ("Qwen3Model", TEXT, None, "embed"),
        ("Qwen3ForSequenceClassification", TEXT, None, "classify"),
    ],
)
def test_a_causal_model_with_a_template_chats(tmp_path, architecture, config, task, expected):
    assert kind(saved(tmp_path, architecture, config, task, tokenizer_config=TEMPLATE)) == expected
    detection.require(expected, tmp_path)


def test_a_template_in_its_own_file_counts_and_overrules_nothing(tmp_path):
    detection.require("chat", saved(tmp_path, "Qwen3ForCausalLM", TEXT))
    assert kind(tmp_path) == "generate"
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert kind(tmp_path) == "chat"
    detection.require("generate", tmp_path)
    with pytest.raises(ModelLoadError, match="ranks texts"):
        kind(saved(tmp_path, "Qwen3ForCausalLM", TEXT, "text-ranking"))
    assert kind(saved(tmp_path, "Qwen3ForCausalLM", TEXT, "text-generation", modules=[])) == "embed"


def test_sentence_transformers_modules_overrule_the_head(tmp_path):
    assert kind(saved(tmp_path, "BertForSequenceClassification", ONE, modules=[])) == "embed"
    (tmp_path / "config_sentence_transformers.json").write_text('{"model_type": "CrossEncoder"}')
    assert kind(tmp_path) == "rerank"
    with pytest.raises(ModelLoadError, match="ranks texts"):
        kind(saved(tmp_path, "Qwen3ForCausalLM", TEXT))


@pytest.mark.parametrize(
    ("architecture", "config", "task", "message"),
    [
        ("BertForSequenceClassification", ONE, None, "from: rerank, classify"),
        ("BertForSequenceClassification", ONE, "text-classification", "from: rerank, classify"),
        ("BertForSequenceClassification", NLI, "[not yaml", "from: zero-shot, classify"),
        ("Qwen3ForCausalLM", TEXT, "text-ranking", "ranks texts"),
        ("BertForQuestionAnswering", TEXT, "question-answering", "--kind embed"),
        ("DetrForObjectDetection", IMAGE, None, "a Predictor of your own"),
        ("DetrForObjectDetection", {"backbone": "resnet50"}, None, "a Predictor of your own"),
        ("BertForSequenceClassification", TEXT | {"num_labels": 1}, None, "from: rerank, classify"),
        ("Wav2Vec2ForCTC", TEXT | {"conv_stride": []}, "automatic-speech-recognition", "your own"),
    ],
)
def test_a_doubt_is_left_to_the_user(tmp_path, architecture, config, task, message):
    with pytest.raises(ModelLoadError, match=message):
        kind(saved(tmp_path, architecture, config, task))


@pytest.mark.parametrize(
    ("architecture", "config", "asked", "fits"),
    [
        ("BertForTokenClassification", TEXT, "classify", "entities"),
        ("BertForTokenClassification", ONE, "rerank", "entities"),
        ("BertForSequenceClassification", TEXT, "entities", "classify"),
        ("BertForMultipleChoice", TEXT, "rerank", "embed"),
        ("BertForMaskedLM", TEXT, "generate", "embed"),
        ("BertForPreTraining", TEXT, "generate", "embed"),
        ("WhisperForConditionalGeneration", WHISPER, "generate", "transcribe"),
        ("Dinov2Model", IMAGE, "embed", "embed-image"),
        ("BertModel", TEXT, "embed-image", "embed"),
    ],
)
def test_a_wrong_kind_is_refused_with_the_one_that_fits(
    tmp_path, architecture, config, asked, fits
):
    with pytest.raises(ModelLoadError, match=f'"{asked}" cannot run. Use --kind {fits},'):
        detection.require(asked, saved(tmp_path, architecture, config))


@pytest.mark.parametrize("head", ["SequenceClassification", "QuestionAnswering", "CausalLM"])
def test_any_encoder_embeds_when_asked(tmp_path, head):
    assert detection.require("embed", saved(tmp_path, f"BertFor{head}", TEXT)) is None


@pytest.mark.parametrize(
    ("architecture", "config", "asked"),
    [
        ("BertForMaskedLM", TEXT, "classify"),  # Fine-tuned, and saved with its base's config.
        ("", TEXT, "rerank"),
        ("OwnModel", {"auto_map": {}}, "classify-image"),
        ("OwnForRanking", {"auto_map": {}, "vision_config": {}}, "rerank"),
    ],
)
def test_where_the_config_cannot_tell_the_weights_decide(tmp_path, architecture, config, asked):
    assert detection.require(asked, saved(tmp_path, architecture, config)) is None


@pytest.mark.parametrize("named", ["my.model:Scorer", "my/model.py:Scorer", "./my/model.py:Scorer"])
def test_a_predictor_is_named_by_its_module_or_its_file(named):
    assert settings.load(None).only(named).models["Scorer"].predictor == "my.model:Scorer"


@pytest.mark.parametrize("named", [__file__, "../model.py:Scorer", "my-model.py:Scorer"])
def test_a_python_file_is_not_taken_for_weights(named):
    with pytest.raises(ConfigError, match="not a module:Class"):
        settings.load(None).only(named)


def test_a_model_needs_no_config():
    only = settings.load(None).only
    assert only("me/tagger").models == {"tagger": settings.ModelSettings(source="me/tagger")}
    assert only("me/tagger", "classify").models["tagger"].kind == "classify"
    with pytest.raises(ConfigError, match="Did you mean 'entities'"):
        only("me/tagger", "entity")


@pytest.mark.parametrize(
    ("stored", "outputs", "now", "was"),
    [
        ("classify", pa.struct({"label": pa.string()}), "zero-shot", "classify"),
        (None, pa.list_(pa.float32(), 8), "classify", "embed"),
        (None, pa.list_(pa.float32(), 8), "embed", None),
        (None, pa.struct({"label": pa.string()}), "classify", None),
    ],
)
def test_a_file_job_resumes_only_as_the_same_kind(stored, outputs, now, was):
    now, to_do = ModelVersion("it", "1", [], now), plan.make("in.csv", "out.csv")
    stored = stored or resuming.unstated_kind(outputs, now)
    with pytest.raises(InputError, match=f"kind was {was}") if was else nullcontext():
        assert resuming.same_model(ModelVersion("it", "1", [], stored), now, to_do) == now
