"""Turns texts into tokens as sentence-transformers does: with a prompt, and any chat template."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from batchwell.config.settings import ModelSettings
from batchwell.data.text_limit import MARK, TextLimit
from batchwell.errors import ModelLoadError
from batchwell.kinds.hf.pretrained import Tokenizer, Tokens

# For each task, the transformer's output that is read, and the name that its module gives it.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}
# The last three change nothing in `encode` or `predict`.
_UNDERSTOOD = {"max_seq_length", "do_lower_case", "modality_config", "processing_kwargs"}
_UNDERSTOOD |= {"unpad_inputs", "query_length", "document_length"}
# The tokenizer's options that are supported, at these values.
_PLAIN_TEXT = {"padding": (True, "longest"), "truncation": (True, "longest_first")}
# sentence-transformers gives a message's content as a list of parts if the template has any of
# these, unless the model is of one of those types.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_ALWAYS_FLAT = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


@dataclass
class Saved:
    """What was saved with a transformer. The defaults are for one that transformers saved."""

    folder: Path
    max_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""
    prompts: dict[str, str] = field(default_factory=dict)
    uses_template: bool | None = None
    """If None, a chat template is used if the tokenizer has one."""
    message_format: str = "auto"
    template_options: dict[str, Any] = field(default_factory=dict)
    keeps_template_end: bool = True


def read(folder: Path, task: str, overall: dict[str, Any]) -> Saved:
    files = sorted(folder.glob("sentence_*_config.json"))
    options, (output, name) = read_json(files[0]) if files else {}, _OUTPUTS[task]
    require_plain(options, {"transformer_task": task, "module_output_name": name}, _UNDERSTOOD)
    modalities = options.get("modality_config") or {}
    for modality, call in modalities.items():
        is_plain = (call.get("method"), call.get("method_output_name")) == ("forward", output)
        if modality not in ("text", "message") or not is_plain:
            raise _unsupported("modality_config", modalities)
    processing = options.get("processing_kwargs") or {}
    template = dict(processing.get("chat_template", {})) if "message" in modalities else {}
    sizes = {key: template.pop(key) for key in ("max_length", *_PLAIN_TEXT) if key in template}
    text = processing.get("text", {}) | sizes
    max_tokens = text.pop("max_length", None) or options.get("max_seq_length")
    for key, value in (text | processing.get("common", {})).items():
        if value not in _PLAIN_TEXT.get(key, ()):
            raise _unsupported(key, value)
    prompts = {name: prompt or "" for name, prompt in overall.get("prompts", {}).items()}
    return Saved(
        folder,
        max_tokens=max_tokens,
        lower_case=options.get("do_lower_case", False),
        prompt=prompts.get(overall.get("default_prompt_name"), ""),
        prompts=prompts,
        uses_template="message" in modalities,
        message_format=modalities.get("message", {}).get("format", "auto"),
        keeps_template_end=template.pop("restore_suffix", True),
        template_options=template,
    )


class Inputs:
    def __init__(
        self, saved: Saved, settings: ModelSettings, model: Any, are_pairs: bool = False
    ) -> None:
        self._saved, self._roles = saved, ("query", "document") if are_pairs else ("user",)
        self.tokenizer = Tokenizer(saved.folder, settings, model, saved.max_tokens)
        if saved.lower_case:
            self.tokenizer.use_lower_case()
        template = self.tokenizer.wrapper.chat_template
        self.has_template = bool(template) if saved.uses_template is None else saved.uses_template
        self._has_parts = saved.message_format == "structured" or (
            saved.message_format == "auto"
            and model.config.model_type not in _ALWAYS_FLAT
            and (not isinstance(template, str) or any(sign in template for sign in _SIGNS_OF_PARTS))
        )
        if self.has_template:
            self._check_template()

    def encode(self, rows: Sequence[Any], prompt: str) -> list[Tokens]:
        """The rows are all texts, or all pairs."""
        if not self.has_template:
            return self.tokenizer.encode(
                [prompt + r if isinstance(r, str) else (prompt + r[0], r[1]) for r in rows]
            )
        texts = [self._render([row] if isinstance(row, str) else row, prompt) for row in rows]
        encoded = self.tokenizer.encode(texts, add_special=False)
        full = [tokens for tokens in encoded if len(tokens) == self.tokenizer.limit]
        if full and self._saved.keeps_template_end and (end := self._template_end(prompt)):
            for tokens in full:
                tokens[-len(end) :] = end[-len(tokens) :]
        return encoded

    def text_limit(self, prompt: str) -> TextLimit:
        tokenizer = self.tokenizer
        if not self.has_template:
            return tokenizer.text_limit(tokenizer.limit, prompt)
        before, _, after = self._render([MARK], prompt).rpartition(MARK)
        return tokenizer.text_limit(tokenizer.limit, before, after, add_special=False)

    def _render(self, texts: Sequence[str], prompt: str = "") -> str:
        turns = [("system", prompt)] * bool(prompt) + list(zip(self._roles, texts, strict=True))
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._has_parts else text}
            for role, text in turns
        ]
        options = self._saved.template_options
        return self.tokenizer.wrapper.apply_chat_template(messages, tokenize=False, **options)

    def _template_end(self, prompt: str) -> list[int]:
        """The tokens that follow any text, and which a row that is cut must still end with."""
        texts = [self._render([text] * len(self._roles), prompt) for text in ("0", "1 2 3 4")]
        first, second = (self.tokenizer.whole(text)[::-1] for text in texts)
        pairs = zip(first, second, strict=False)
        shared = [id for id, _ in takewhile(lambda ids: ids[0] == ids[1], pairs)]
        return shared[::-1] if len(shared) < min(len(first), len(second)) else []

    def _check_template(self) -> None:
        if getattr(self.tokenizer.wrapper, "sanitize_control_tokens", False):
            raise _unsupported("sanitize_control_tokens", True)
        try:
            plain = self._render(["a"] * len(self._roles))
        except Exception as error:
            raise ModelLoadError(f"The model's chat template cannot be applied: {error}") from None
        for role in self._roles:
            if self._render(["b c" if each == role else "a" for each in self._roles]) == plain:
                raise ModelLoadError(f"The model's chat template leaves out the {role}'s text.")


def require_plain(config: dict[str, Any], plain: dict[str, Any], understood: set[str]) -> None:
    """Each setting must be `understood`, unset, or have its value in `plain`."""
    for key, value in config.items():
        if value and key not in understood and value != plain.get(key):
            raise _unsupported(key, value)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ModelLoadError(f"{path} is not valid JSON: {error}") from None


def _unsupported(key: str, value: Any) -> ModelLoadError:
    return ModelLoadError(f"The model's setting {key} = {value!r} is not supported.")
