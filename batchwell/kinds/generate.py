"""kind = "generate": text in and text out, from an encoder-decoder or a causal model."""

import inspect
import math
from collections import abc
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import product
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from msgspec import Meta
from torch import Tensor

from batchwell.data.text_limit import TextLimit
from batchwell.errors import InputError, ModelLoadError
from batchwell.kinds.accel import rotary
from batchwell.kinds.autotune import precision
from batchwell.kinds.autotune.finite import NotFiniteError
from batchwell.kinds.autotune.tuning import EXACT, STOCK, Trial, Tuned
from batchwell.kinds.hf import decoding, pretrained
from batchwell.kinds.hf.pretrained import PROBES, Tokens

_Few = Annotated[int, Meta(ge=1, le=16)]


class GenerateParams(msgspec.Struct, frozen=True):
    prefix: Annotated[str, Meta(max_length=100_000)] = ""
    max_new_tokens: Annotated[int, Meta(ge=1, le=4096)] = 128
    min_new_tokens: Annotated[int, Meta(ge=0, le=4096)] = 0
    num_beams: _Few | None = None
    n_best: _Few | None = None
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=10)] = 0
    top_k: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1
    seed: Annotated[int, Meta(ge=0)] | None = None


class _Prompt(Tokens):
    cost = 0
    is_continued = False
    """Whether the new text carries on from the prompt's. It does not after a special token."""


class Generator(Tuned[GenerateParams]):
    Params = GenerateParams
    # One more row adds little to a decoding step, and a row's cost counts its new tokens too.
    budget_scale = 4
    example = PROBES[2]
    warming: ClassVar = {"max_new_tokens": 2, "min_new_tokens": 0}

    def load(self, device: str) -> None:
        folders, self._device = self.fetch(), torch.device(device)
        config = pretrained.config(folders[0], self.settings)
        self._is_causal = not config.is_encoder_decoder
        loader = "AutoModelForCausalLM" if self._is_causal else "AutoModelForSeq2SeqLM"
        models = [pretrained.model(loader, path, self.settings) for path in folders]
        self._tokenizer, *others = (
            pretrained.Tokenizer(path, self.settings, models[0]) for path in folders
        )
        wrapper, self._generation = self._tokenizer.wrapper, models[0].generation_config
        if any(other.wrapper.get_vocab() != wrapper.get_vocab() for other in others):
            raise ModelLoadError("The checkpoints of an ensemble must have the same vocabulary.")
        if self._is_causal:
            self._tokenizer.stop_truncating()  # What fits depends on the caller's parameters.
        self._padding = (
            wrapper.eos_token_id if wrapper.pad_token_id is None else wrapper.pad_token_id
        )
        self._positions = pretrained.positions(models[0])
        lengths = (rotary.steady_length(each.config) for each in models)
        self._steady_length = min(filter(None, lengths), default=math.inf)
        self._special = {*wrapper.all_special_ids} - {wrapper.unk_token_id}
        (self._word,) = self._tokenizer.encode(["a"], add_special=False)
        self._word_length = len(self._decode(self._word))
        self.check_params()

        def copies(name: str, device: torch.device = self._device) -> list[Any]:
            return [precision.copy_at(each, name, device) for each in models]

        probes = [row.cut(self._positions) for row in self._tokenizer.encode(PROBES[1:])]
        self._may_pad = not self._is_causal or self._ignores_padding(models[0], probes[1])
        trial = Trial(
            lambda name: {STOCK: partial(copies, name)},
            partial(self._probe, probes),
            precision.VECTORS,
            on_host=partial(copies, "fp32", precision.HOST),
            long_probe=partial(self._probe, [pretrained.long_probe(models[0], self._tokenizer)]),
        )
        self._models = self._tune(models[0], trial)

    def check_params(self, **params: Any) -> None:
        asked = self.params(params)
        if asked.temperature and (asked.num_beams or 1) > 1:
            raise InputError("give a temperature for sampling, or num_beams, and not both.")
        if not asked.temperature and (asked.n_best or 1) > self._beams(asked):
            raise InputError("n_best needs a temperature, or num_beams at least as large.")
        if not asked.min_new_tokens <= asked.max_new_tokens < self._positions:
            raise InputError(
                f"max_new_tokens must be from min_new_tokens to {self._positions - 1}."
            )

    def prepare(self, batch: Any, **params: Any) -> list[_Prompt]:
        asked, rows = self.params(params), pretrained.rows_of(batch, "texts")
        encoded = self._tokenizer.encode([asked.prefix + pretrained.text(row) for row in rows])
        return [self._prompt(tokens, asked) for tokens in encoded]

    def text_limit(self, **params: Any) -> TextLimit:
        asked = self.params(params)
        room = self._positions - asked.max_new_tokens if self._is_causal else self._tokenizer.limit
        return self._tokenizer.text_limit(room, asked.prefix)

    def is_truncated(self, row: _Prompt) -> bool:
        return row.is_truncated

    def cost(self, row: _Prompt) -> int:
        return row.cost

    def predict(self, batch: list[_Prompt], **params: Any) -> Any:
        asked = self.params(params)

        def run(models: list[Any], rows: list[_Prompt]) -> list[str]:
            return self._texts(rows, self._generate(models, rows, asked, self._beams(asked)))

        size, texts = asked.n_best, []
        for _, rows in self._groups(batch, asked):
            texts += [text for part in self._finite_parts(run, self._models, rows) for text in part]
        return [texts[at : at + size] for at in range(0, len(texts), size)] if size else texts

    def stream(self, batch: list[_Prompt], **params: Any) -> Iterator[tuple[int, str]]:
        asked = self.params(params)
        if (asked.num_beams or 1) > 1 or asked.n_best:
            raise InputError("it cannot stream with num_beams or n_best: the best is known last.")
        for first, rows in self._groups(batch, asked):
            with closing(self._pieces(rows, asked)) as pieces:
                yield from ((first + row, piece) for row, piece in pieces)

    def _groups(
        self, batch: list[_Prompt], asked: GenerateParams
    ) -> list[tuple[int, list[_Prompt]]]:
        """Rows that are decoded together, with the index of the first."""
        longest = max(map(len, batch), default=0) + asked.max_new_tokens
        if self._may_pad and longest <= self._steady_length:
            return [(0, batch)]
        return [(at, [row]) for at, row in enumerate(batch)]

    def _pieces(
        self, batch: list[_Prompt], asked: GenerateParams
    ) -> abc.Generator[tuple[int, str], None, None]:
        shown = [""] * len(batch)
        try:
            for texts in self._growing(self._models, batch, asked):
                yield from _deltas(shown, texts)
            return
        except NotFiniteError:
            if self._at_fp32 is None:
                raise self._not_finite() from None
        texts = []
        for texts in self._growing(self._at_fp32, batch, asked):
            if all(map(str.startswith, texts, shown)):
                yield from _deltas(shown, texts)
        if texts != shown:  # At fp32 the text went another way than the pieces that were sent.
            raise self._not_finite()

    def _growing(
        self, models: list[Any], batch: list[_Prompt], asked: GenerateParams
    ) -> Iterator[list[str]]:
        """After each step, as much of each text as is settled."""
        texts = []
        with closing(decoding.steps(partial(self._generate, models, batch, asked, 1))) as steps:
            for ids in steps:
                texts = self._texts(batch, ids)
                # A character may take several tokens, and a space may yet be tidied away.
                yield [text.rstrip("\ufffd").rstrip() for text in texts]
        yield texts

    def _beams(self, asked: GenerateParams) -> int:
        return 1 if asked.temperature else asked.num_beams or self._generation.num_beams or 1

    def _prompt(self, tokens: Tokens, asked: GenerateParams) -> _Prompt:
        """A causal model keeps the end of a prompt that leaves too little room."""
        room = self._positions - asked.max_new_tokens if self._is_causal else len(tokens)
        start = self._tokenizer.wrapper.bos_token_id
        prompt = _Prompt(tokens[-room:] or [self._padding if start is None else start])
        prompt.is_continued = self._is_causal and prompt[-1] not in self._special
        prompt.is_truncated = tokens.is_truncated or len(tokens) > room
        # A translation is about as long as its source.
        added = asked.max_new_tokens if self._is_causal else min(asked.max_new_tokens, len(prompt))
        prompt.cost = (len(prompt) + added) * max(self._beams(asked), asked.n_best or 1)
        return prompt

    def _texts(self, batch: list[_Prompt], ids: Tensor) -> list[str]:
        """Llama's decoder drops a space at the start, so a continuation is decoded after a word."""
        prompts = (prompt for prompt in batch for _ in range(len(ids) // len(batch)))
        return [
            self._decode(self._word + new)[self._word_length :]
            if prompt.is_continued
            else self._decode(new)
            for prompt, new in zip(prompts, ids.tolist(), strict=True)
        ]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.wrapper.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    @torch.inference_mode()
    def _generate(
        self,
        models: list[Any],
        batch: list[_Prompt],
        asked: GenerateParams,
        beams: int,
        on_step: decoding.OnStep | None = None,
    ) -> Tensor:
        """The new tokens, with each row's `n_best` side by side."""
        samples = (asked.n_best or 1) if asked.temperature else 1
        rows = [row for row in batch for _ in range(samples)]
        first, *others = models
        ids, mask = pretrained.pad(rows, self._padding, first.device, left=self._is_causal)
        start = ids.shape[1] if self._is_causal else 1
        processors: list[Any] = []
        penalty = self._generation.repetition_penalty if self._is_causal else None
        if penalty:
            processors.append(decoding.RepetitionPenalty(penalty, mask.repeat_interleave(beams, 0)))
        if others:
            processors.append(decoding.Ensemble(others, ids, mask.long(), beams))
        processors.append(decoding.require_finite)
        if asked.temperature:
            seeds = decoding.seeds(batch, samples, asked.seed)
            processors.append(decoding.Sampler(seeds, asked.temperature, asked.top_k, asked.top_p))
        options = {
            "min_new_tokens": asked.min_new_tokens or None,
            "length_penalty": asked.length_penalty,
            "repetition_penalty": penalty and 1.0,
        }
        return first.generate(
            input_ids=ids,
            attention_mask=mask.long(),
            pad_token_id=self._padding,
            do_sample=False,
            remove_invalid_values=False,
            num_beams=beams,
            num_return_sequences=(asked.n_best or 1) // samples,
            max_new_tokens=asked.max_new_tokens,
            logits_processor=processors,
            stopping_criteria=[decoding.StepCallback(on_step, start)] if on_step else [],
            **{name: value for name, value in options.items() if value is not None},
        )[:, start:]

    @torch.inference_mode()
    def _ignores_padding(self, model: Any, row: Tokens) -> bool:
        """RWKV has no mask, BART's decoder gives padding positions, and `min_length` counts it."""
        if self._generation.min_length or self._generation.encoder_repetition_penalty not in (
            None,
            1,
        ):
            return False
        if "position_ids" not in inspect.signature(model.forward).parameters:
            with suppress(Exception):  # Some models' own code runs only on a card.
                ids, mask = pretrained.pad([row[:2], row], self._padding, model.device, left=True)
                padded = model(input_ids=ids, attention_mask=mask.long()).logits[:1, -1]
                alone = model(input_ids=ids[:1, -2:]).logits[:, -1]
                return not precision.LOGITS.error(padded, alone) > precision.LOGITS.limit * EXACT
        return True

    @torch.inference_mode()
    def _probe(self, rows: list[Tokens], models: list[Any]) -> Tensor:
        """The probabilities of each row's first new token."""
        found = []
        for model, row in product(models, rows):
            ids = torch.tensor([row], device=model.device)
            start = self._generation.decoder_start_token_id or 0
            inputs: dict[str, Any] = (
                {} if self._is_causal else {"decoder_input_ids": ids.new_tensor([[start]])}
            )
            if "logits_to_keep" in inspect.signature(model.forward).parameters:
                inputs["logits_to_keep"] = 1
            found.append(model(input_ids=ids, **inputs).logits[0, -1].float().softmax(0).cpu())
        return torch.stack(found)


def _deltas(shown: list[str], texts: list[str]) -> Iterator[tuple[int, str]]:
    for row, text in enumerate(texts):
        if len(text) > len(shown[row]):
            piece, shown[row] = text[len(shown[row]) :], text
            yield row, piece
