"""Additions to transformers' decoding: a seed for each row, ensembles, and streaming."""

import inspect
import math
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from batchwell.kinds.autotune.finite import NotFiniteError

OnStep = Callable[[Tensor], bool]
"""Gets the new tokens so far, and says whether to stop."""


def seeds(prompts: Sequence[list[int]], samples: int, seed: int | None) -> list[Any]:
    return [None if seed is None else [seed, n, *row] for row in prompts for n in range(samples)]


def require_finite(ids: Tensor, scores: Tensor) -> Tensor:
    """A logits processor. Minus infinity is allowed, as it rules a token out."""
    if not scores.amax() < math.inf:
        raise NotFiniteError
    return scores


class RepetitionPenalty:
    """transformers' own counts a prompt's padding, which is often the token that ends a text."""

    def __init__(self, penalty: float, mask: Tensor) -> None:
        self._penalize = transformers.RepetitionPenaltyLogitsProcessor(float(penalty))
        self._mask = mask

    def __call__(self, ids: Any, scores: Any) -> Any:
        prompts, new = ids.tensor_split([self._mask.shape[1]], dim=1)
        prompts = prompts.where(self._mask, prompts[:, -1:])
        return self._penalize(torch.cat([prompts, new], 1), scores)


class Sampler:
    """A logits processor that makes greedy decoding sample, with a generator for each row.

    With one generator for all, a row's text would depend on the others in its micro-batch.
    """

    def __init__(
        self, seeds: list[Any], temperature: float, top_k: int | None, top_p: float
    ) -> None:
        self._generators = list(map(np.random.default_rng, seeds))
        self._temperature = max(temperature, 1e-5)
        self._warpers = [transformers.TopKLogitsWarper(top_k)] if top_k else []
        self._warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores / self._temperature
        for warper in self._warpers:
            scores = warper(ids, scores)
        # The Gumbel-max trick: the argmax is a fair sample, and rounding seldom changes it.
        uniform = self._draw_on_device(scores) if scores.is_cuda else self._draw(scores)
        return scores - uniform.clamp(1e-20, 1 - 2**-24).log().neg().log()

    def _draw(self, scores: Tensor) -> Tensor:
        draws = [each.random(scores.shape[1], np.float32) for each in self._generators]
        return torch.from_numpy(np.stack(draws))

    def _draw_on_device(self, scores: Tensor) -> Tensor:
        """A card would wait longer for the host to draw for every token than for the model."""
        draws, generator = torch.empty_like(scores), torch.Generator(scores.device)
        for line, own in zip(draws, self._generators, strict=True):
            line.uniform_(generator=generator.manual_seed(int(own.integers(2**63))))
        return draws


class Ensemble:
    """Averages the next token's probabilities over the decoding model and these others."""

    def __init__(self, models: list[Any], ids: Tensor, mask: Tensor, beams: int) -> None:
        self._models, self._beams = models, beams
        self._mask = mask.repeat_interleave(beams, 0)
        self._encoded = [
            model.get_encoder()(input_ids=ids, attention_mask=mask)[0].repeat_interleave(beams, 0)
            if model.config.is_encoder_decoder
            else None
            for model in models
        ]
        self._caches: list[Any] = [None] * len(models)
        self._last: Tensor | None = None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._last is not None and self._beams > 1:
            self._follow_beams(ids, self._last)
        new = ids if self._last is None else ids[:, -1:]
        self._last = ids.clone()
        found = [scores, *(self._step(at, ids, new) for at in range(len(self._models)))]
        log_probabilities = torch.stack([each.log_softmax(-1) for each in found])
        mean = log_probabilities.logsumexp(0) - math.log(len(found))
        return mean.masked_fill(scores == -torch.inf, -torch.inf)  # What is ruled out stays so.

    def _follow_beams(self, ids: Tensor, last: Tensor) -> None:
        """Reorder the caches. Beam search hides each beam's parent, so tokens are matched."""
        now, before = (each.unflatten(0, (-1, self._beams)) for each in (ids[:, :-1], last))
        parents = (now[:, :, None] == before[:, None]).all(-1).int().argmax(-1)
        firsts = torch.arange(0, len(ids), self._beams, device=ids.device)
        for cache in self._caches:
            cache.reorder_cache((parents + firsts[:, None]).flatten())

    def _step(self, at: int, ids: Tensor, new: Tensor) -> Tensor:
        inputs: dict[str, Any] = {"attention_mask": self._mask}
        if (encoded := self._encoded[at]) is not None:
            inputs |= {"encoder_outputs": (encoded,), "decoder_input_ids": new}
        else:
            generated = ids.shape[1] - self._mask.shape[1]
            mask = torch.nn.functional.pad(self._mask, (0, generated), value=1)
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
            inputs = {"input_ids": new, "attention_mask": mask, "position_ids": positions}
        model = self._models[at]
        # The name of the KV cache's argument differs between releases of transformers.
        parameters = inspect.signature(model.forward).parameters
        name = "cache" if "cache" in parameters else "past_key_values"
        found = model(**inputs, **{name: self._caches[at]}, use_cache=True)
        self._caches[at] = next(found[key] for key in ("cache", "past_key_values") if key in found)
        return found.logits[:, -1].float()


class StepCallback:
    def __init__(self, on_step: OnStep, start: int) -> None:
        self._on_step, self._start = on_step, start

    def __call__(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return ids.new_full((len(ids),), self._on_step(ids[:, self._start :]), dtype=torch.bool)


def steps(generate: Callable[[OnStep], Any]) -> Generator[Tensor, None, None]:
    """Turns the callback into an iterator. The model works only while a step is being asked for."""
    made: queue.SimpleQueue[Tensor | None] = queue.SimpleQueue()
    is_asked, is_closed = threading.Semaphore(0), threading.Event()

    def on_step(ids: Tensor) -> bool:
        made.put(ids)
        is_asked.acquire()
        return is_closed.is_set()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(generate, on_step)
        running.add_done_callback(lambda _: made.put(None))
        try:
            while (ids := made.get()) is not None:
                yield ids
                is_asked.release()
        finally:
            is_closed.set()
            is_asked.release(2)  # transformers may run a step ahead of its check.
        running.result()
