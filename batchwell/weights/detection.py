"""Tells from a model's own files which kinds can run it, and which one its author meant."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from batchwell.errors import ModelLoadError

NAMING_GGUF = 'Name one GGUF file, as "models/file.gguf" or on the hub "owner/repo/file.gguf".'

_BY_SUFFIX = {".onnx": "onnx", ".pt2": "torch", ".pt": "torch", ".pth": "torch", ".ts": "torch"}
_LANGUAGE_MODELS = (("generate",), ("chat",))
_BY_TASK = {
    "feature-extraction": "embed",
    "sentence-similarity": "embed",
    "text-classification": "classify",
    "text-ranking": "rerank",
    "token-classification": "entities",
    "zero-shot-classification": "zero-shot",
    "text-generation": "generate",
    "image-classification": "classify-image",
    "image-feature-extraction": "embed-image",
    "automatic-speech-recognition": "transcribe",
}
_FOR_TEXT = ("embed", "classify", "rerank", "entities", "zero-shot", "generate")
_FOR_IMAGES = ("embed-image", "classify-image")
_GENERATES = re.compile(
    r"(ForCausalLM|LMHead(Model)?|ForConditionalGeneration|MTModel|GenerationDecoder"
    r"|^EncoderDecoderModel)$"
)
_SOUND_KEYS = {"num_mel_bins", "conv_stride", "feature_projection_input_dim"}
_IMAGE_KEYS = {"num_channels", "vision_config", "image_size"}
# sentence-transformers leaves one of these in the config of a cross-encoder.
_CROSS_ENCODER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}


class Fit(NamedTuple):
    what: str
    """Completes "It is ...", for people."""
    meant: tuple[str, ...]
    """The kinds that it may have been made for."""
    also: tuple[str, ...] = ()
    """The kinds that are tried if they are asked for by name."""

    @property
    def advice(self) -> str:
        if not (kinds := self.meant or self.also):
            return "No ready-made kind runs it. Serve it with a Predictor of your own."
        if len(kinds) == 1:
            return f'Use --kind {kinds[0]}, or kind = "{kinds[0]}" in batchwell.toml.'
        return f"Choose with --kind, or `kind` in batchwell.toml, from: {', '.join(kinds)}."


def choose(path: Path, card_task: Callable[[], str | None]) -> str:
    """The model's kind. `card_task` may ask the hub, so it is called only to settle a doubt."""
    fit = fit_of(path)
    is_language_model = fit.meant in _LANGUAGE_MODELS
    if len(fit.meant) == 1 and not is_language_model:
        return fit.meant[0]
    # Many embedding models and some rerankers are saved as the language models that they were.
    named = _BY_TASK.get(card_task() or "")
    if is_language_model and named not in ("embed", "rerank"):
        return fit.meant[0]
    # Rerankers' cards often say text-classification.
    if named in (*fit.meant, *fit.also) and not (named == "classify" and "rerank" in fit.meant):
        return str(named)
    if is_language_model:
        fit = _ranker(fit)
    raise ModelLoadError(f"Its files do not say which kind it is: it is {fit.what}. {fit.advice}")


def require(kind: str, path: Path) -> None:
    """A head that was trained for another task may well load, and its answers mean nothing."""
    if kind in (*_FOR_TEXT, *_FOR_IMAGES, "transcribe", "chat") and (path / "config.json").exists():
        fit = fit_of(path)
        if kind not in (*fit.meant, *fit.also):
            raise ModelLoadError(f'It is {fit.what}, which kind "{kind}" cannot run. {fit.advice}')


def fit_of(path: Path) -> Fit:
    if path.is_file() and path.suffix.lower() == ".gguf":  # It came out of a sealed file.
        raise ModelLoadError('It is a GGUF file. Set engine = "llama.cpp" in batchwell.toml.')
    if path.is_file():
        kind = _BY_SUFFIX.get(path.suffix.lower())
        return Fit("a single file", (kind,) if kind else ("torch", "onnx"))
    config, has_modules = _read(path / "config.json"), (path / "modules.json").exists()
    if not (config or has_modules):
        hint = f" {NAMING_GGUF}" * ("gguf" in str(path).lower() or any(path.glob("*.gguf")))
        raise ModelLoadError(f"{path} holds no model: it has no modules.json or config.json.{hint}")
    fit = _by_architecture(config)
    is_causal = "generate" in (*fit.meant, *fit.also) and not config.get("is_encoder_decoder")
    if is_causal:
        is_instruct = fit.meant == ("generate",) and _has_chat_template(path)
        meant = ("chat",) if is_instruct else fit.meant
        fit = Fit(fit.what, meant, tuple(dict.fromkeys(("generate", "chat", *fit.also))))
    saved_as = _read(path / "config_sentence_transformers.json").get("model_type")
    if has_modules and saved_as != "CrossEncoder" and "embed" in (*fit.meant, *fit.also):
        return Fit("a sentence-transformers model", ("embed",), (*fit.meant, *fit.also))
    if saved_as == "CrossEncoder" and fit.meant in _LANGUAGE_MODELS:
        return _ranker(fit)
    if "rerank" in fit.meant and (has_modules or _CROSS_ENCODER_KEYS & config.keys()):
        return Fit("a cross-encoder", ("rerank",), (*fit.meant, *fit.also))
    return fit


def _ranker(fit: Fit) -> Fit:
    """A language model that was trained to rank, which `rerank` cannot run."""
    return Fit(f"{fit.what} that ranks texts", (), tuple(dict.fromkeys(("generate", *fit.also))))


def _has_chat_template(folder: Path) -> bool:
    has_file = any((folder / f"chat_template.{suffix}").exists() for suffix in ("jinja", "json"))
    return has_file or bool(_read(folder / "tokenizer_config.json").get("chat_template"))


def _by_architecture(config: dict[str, Any]) -> Fit:
    name = (config.get("architectures") or [""])[0]
    what = f"a {name or config.get('model_type', 'transformers')}{'' if name else ' model'}"
    if config.get("model_type") == "whisper":
        return Fit(what, () if "Classification" in name else ("transcribe",))
    if config.keys() & _SOUND_KEYS:
        return Fit(f"{what}, for sound", ())
    if "ForImageClassification" in name:
        return Fit(what, ("classify-image",), ("embed-image",))
    if "pretrained_cfg" in config:  # timm's, which name no architecture of transformers.
        kind = "classify-image" if config.get("num_classes") else "embed-image"
        return Fit("a timm model", (kind,), _FOR_IMAGES)
    if found := _by_text_head(config, name, what):
        return found
    # It names no head that is known here, so whether its weights suffice is found by loading them.
    is_bare = not re.search(r"For(?!PreTraining|MaskedImageModeling)[A-Z]|EncoderDecoder", name)
    anything = (*_FOR_TEXT, *_FOR_IMAGES) * ("auto_map" in config)  # It has code of its own.
    # Some image models have a vocabulary, of patches.
    has_words = "vocab_size" in config and config.get("model_type") != "beit"
    if config.keys() & _IMAGE_KEYS and not has_words:
        meant, also = (("embed-image",), _FOR_IMAGES) if is_bare else ((), ())
        return Fit(f"{what}, for images", meant, anything or also)
    if is_bare:
        return Fit(what, ("embed",), anything or _FOR_TEXT)
    return Fit(what, (), anything or _FOR_TEXT * has_words)


def _by_text_head(config: dict[str, Any], name: str, what: str) -> Fit | None:
    if name.endswith("ForSequenceClassification"):
        labels = [str(label).lower() for label in (config.get("id2label") or {}).values()]
        also = ("classify", "rerank", "zero-shot", "embed")
        if (len(labels) or config.get("num_labels")) == 1:
            return Fit(f"{what} with one score", ("rerank", "classify"), also)
        if any(label.startswith("entail") for label in labels):
            return Fit(f"{what} for entailment", ("zero-shot", "classify"), also)
        return Fit(what, ("classify",), also)
    if name.endswith("ForTokenClassification"):
        return Fit(what, ("entities",), ("embed",))
    # XLM and FlauBERT have one class for both filling masks and generating.
    is_causal = config.get("is_causal", config.get("causal", True))
    if _GENERATES.search(name) and is_causal:
        return Fit(what, ("generate",), ("embed",))
    if _GENERATES.search(name):
        return Fit(what, ("embed",), _FOR_TEXT)
    if name.endswith("ForMaskedLM") or (name.endswith("ForPreTraining") and "vocab_size" in config):
        # A fine-tuned model may have been saved with its base model's config.
        return Fit(what, ("embed",), ("classify", "rerank", "entities"))
    if name.endswith(("ForQuestionAnswering", "ForMultipleChoice")):
        return Fit(f"{what}, and no kind runs that head", (), ("embed",))
    return None


def _read(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise ModelLoadError(f"{path} is not valid JSON: {error}.") from None
    return found if isinstance(found, dict) else {}
