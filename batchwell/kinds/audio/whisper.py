"""Whisper's special tokens, and greedy decoding of a batch of windows by them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from batchwell.errors import InputError, suggest
from batchwell.kinds.accel import transfers
from batchwell.kinds.audio.runtimes import Steps
from batchwell.kinds.autotune import finite
from batchwell.system import progress

_TIMESTAMP_S = 0.02


class Guess(NamedTuple):
    """What Whisper makes of a window before it writes any word."""

    language: str
    probability: float
    no_speech: float


@dataclass
class Decoded:
    tokens: list[int] = field(default_factory=list)
    log_probability: float = 0.0
    has_ended: bool = False
    """If not, it ran out of room."""

    @property
    def mean_log_probability(self) -> float:
        return self.log_probability / (len(self.tokens) + 1)


class Whisper:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        generation, self._tokenizer = model.generation_config, tokenizer
        self._ids = ids = tokenizer.get_added_vocab()
        self._end, self._no_times = tokenizer.eos_token_id, ids["<|notimestamps|>"]
        self._is_multilingual = getattr(
            generation, "is_multilingual", model.config.vocab_size >= 51865
        )
        codes = LANGUAGES if self._is_multilingual else ["en"]
        self._languages = {code: ids[f"<|{code}|>"] for code in codes if f"<|{code}|>" in ids}
        self._positions = model.config.max_target_positions
        self._never = generation.suppress_tokens or []
        self._never_first = generation.begin_suppress_tokens or []
        self._timing = SimpleNamespace(
            no_timestamps_token_id=self._no_times,
            eos_token_id=self._end,
            max_initial_timestamp_index=getattr(generation, "max_initial_timestamp_index", None),
        )
        # A model that was fine-tuned on one language names it, in one of two ways.
        forced = dict(getattr(generation, "forced_decoder_ids", None) or ()).get(1)
        named = getattr(generation, "language", None)
        self.own_language = next((c for c, id in self._languages.items() if id == forced), None)
        self.own_language = self.language(named.strip("<|>")) if named else self.own_language

    def language(self, name: str) -> str:
        """The code of a language that is given by its code or its English name."""
        code = TO_LANGUAGE_CODE.get(name.lower(), name.lower())
        if code in self._languages:
            return code
        if not self._is_multilingual:
            raise InputError(f"it knows only English, not {name!r}. Take a multilingual model.")
        names = [*self._languages, *map(LANGUAGES.get, self._languages)]
        raise InputError(f"it has no language {name!r}. {suggest(name.lower(), names)}")

    def begin(self, steps: Steps, windows: int) -> Tensor:
        """The logits from which `listen` tells what each window holds."""
        steps.feed(torch.full([windows], self._ids["<|startoftranscript|>"]))
        return finite.checked(transfers.fetch(steps.logits()))

    def listen(self, steps: Steps, windows: int) -> list[Guess]:
        logits, codes = self.begin(steps, windows), list(self._languages)
        chances, best = logits[:, list(self._languages.values())].softmax(1).max(1)
        no_speech = logits.softmax(1)[:, self._no_times - 1].tolist()
        return list(map(Guess, [codes[at] for at in best], chances.tolist(), no_speech))

    def decode(
        self, steps: Steps, languages: list[str], most_tokens: list[int], is_timed: bool
    ) -> list[Decoded]:
        """Call it after `listen`. A window leaves the batch as soon as it has ended."""
        prompts = torch.tensor(
            [self._prompt(each, is_timed) for each in languages], dtype=torch.long
        )
        for tokens in prompts.T:
            steps.feed(tokens)
        room = self._positions - 1 - prompts.shape[1]
        timing = transformers.WhisperTimeStampLogitsProcessor(self._timing, 0)
        found = [Decoded() for _ in languages]
        going, history = list(range(len(found))), prompts[:, :0]
        while True:
            progress.report()
            logits = finite.checked(steps.logits())
            logits[
                :, self._never if history.shape[1] else self._never + self._never_first
            ] = -torch.inf
            logits = timing(history, logits) if is_timed else logits
            scores, best = logits.log_softmax(1).max(1)
            kept = []
            for at, (row, token, score) in enumerate(
                zip(going, best.tolist(), scores.tolist(), strict=True)
            ):
                each = found[row]
                each.log_probability += score
                each.has_ended = token == self._end
                if not each.has_ended:
                    each.tokens.append(token)
                    kept += [at] * (len(each.tokens) < min(most_tokens[row], room))
            if not kept:
                return found
            history = torch.cat([history, best.cpu()[:, None]], 1)[kept]
            if len(kept) < len(going):
                steps.keep(torch.tensor(kept, device=best.device))
                going = [going[at] for at in kept]
            steps.feed(history[:, -1])

    def segments(
        self, tokens: list[int], seconds: float
    ) -> Iterator[tuple[float, float, str, list[int]]]:
        """Each start, end, text and its tokens. With no time, the window's own is taken."""
        start, text, ids = 0.0, "", list[int]()
        for is_time, run in groupby(tokens, self._is_time):
            if not is_time:
                ids = list(run)
                text = self._tokenizer.decode(
                    ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
                ).strip()
                continue
            times = [min(self._seconds(token), seconds) for token in run]
            if text:
                yield start, times[0], text, ids
            start, text = times[-1], ""
        if text:
            yield start, seconds, text, ids

    def left_off(self, tokens: list[int]) -> float | None:
        """Where a segment starts that it has left to the next window, as it is trained to."""
        is_open = len(tokens) > 2 and all(map(self._is_time, tokens[-2:]))
        return self._seconds(tokens[-2]) if is_open else None

    def _prompt(self, language: str, is_timed: bool) -> list[int]:
        task = [self._languages[language], self._ids["<|transcribe|>"]]
        return task * self._is_multilingual + [self._no_times] * (not is_timed)

    def _is_time(self, token: int) -> bool:
        return token > self._no_times

    def _seconds(self, token: int) -> float:
        return (token - self._no_times - 1) * _TIMESTAMP_S
