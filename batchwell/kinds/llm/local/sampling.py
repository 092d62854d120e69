"""Picks each row's next token on the model's device, by the row's own parameters."""

import hashlib
import math
import secrets
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from batchwell.kinds.llm.local.row import Row

# The nucleus is nearly always among this many tokens, which spares sorting the vocabulary.
_LIKELY_NUCLEUS = 512


def sample(logits: Tensor, rows: list[Row]) -> list[int]:
    """`logits` has a line for each row, and is overwritten."""
    _constrain(logits, rows)
    alike = defaultdict(list)
    for at, row in enumerate(rows):
        if row.asked.temperature:
            alike[row.asked.temperature, row.asked.top_k, row.asked.top_p].append(at)
    for (temperature, top_k, top_p), lines in alike.items():
        scores = logits[lines].div_(max(temperature, 1e-5))
        if top_k and top_k < scores.shape[1]:
            scores.masked_fill_(scores < scores.topk(top_k).values[:, -1:], -math.inf)
        if top_p < 1:
            scores.masked_fill_(scores < _least_in_nucleus(scores, top_p), -math.inf)
        # The Gumbel-max trick: the argmax is a fair sample, and rounding seldom changes it.
        noise = torch.empty_like(scores)
        for line, at in zip(noise, lines, strict=True):
            line.uniform_(generator=_generator(rows[at], logits.device))
        logits[lines] = scores.sub_(noise.clamp_(1e-20, 1 - 2**-24).log_().neg_().log_())
    return logits.max(1).indices.tolist()


def _constrain(logits: Tensor, rows: list[Row]) -> None:
    masks = {at: row.matcher.compute_logit_bias() for at, row in enumerate(rows) if row.matcher}
    if masks:
        allowed = np.ones(logits.shape, np.uint8)
        for at, mask in masks.items():
            allowed[at] = np.frombuffer(mask, np.uint8, logits.shape[1])
        logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -math.inf)


def _least_in_nucleus(scores: Tensor, top_p: float) -> Tensor:
    """The lowest score among the fewest tokens whose probabilities add up to `top_p`."""
    total, size = scores.logsumexp(1, keepdim=True), scores.shape[1]
    for count in (min(_LIKELY_NUCLEUS, size), size):
        best = scores.topk(count).values
        too_few = ((best - total).exp().cumsum(1) < top_p).sum(1, keepdim=True)
        if too_few.max() < count:
            break
    return best.gather(1, too_few.clamp(max=count - 1))


def _generator(row: Row, device: torch.device) -> torch.Generator:
    """The prompt is part of the seed. Otherwise all of a job's rows would draw the same noise."""
    if row.generator is None:
        seed = secrets.randbits(63) if row.asked.seed is None else row.asked.seed
        digest = hashlib.blake2b(np.array([seed, *row.prompt]).tobytes(), digest_size=7)
        row.generator = torch.Generator(device).manual_seed(int.from_bytes(digest.digest()))
    return row.generator
