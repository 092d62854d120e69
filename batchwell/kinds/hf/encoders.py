"""The runtimes of a text encoder. Each is a function of packed tokens and a number of layers."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count, cycle, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwell.data.work import Lane
from batchwell.kinds.accel import attention, flattened, linears, rotary, transfers
from batchwell.kinds.accel.graphs import Forward, Graphs
from batchwell.kinds.accel.packed import Packed
from batchwell.kinds.accel.unpadded import ARCHITECTURES, Unpadded
from batchwell.kinds.autotune import finite
from batchwell.kinds.autotune.precision import HOST, Tolerance, copy_at
from batchwell.kinds.autotune.tuning import EXACT, STOCK, Trial, Tuned
from batchwell.kinds.hf import pretrained
from batchwell.kinds.hf.pretrained import PROBES, Tokenizer, Tokens
from batchwell.kinds.int8 import compiled, samples
from batchwell.kinds.int8.calibration import Calibration
from batchwell.kinds.kind import P
from batchwell.kinds.native import layers as native
from batchwell.runtime.scheduler import Budget, Scheduler

# For timing: sentences from several callers, of every length from 12 to 48.
_LENGTHS = [12 + 13 * n % 37 for n in range(37)]
# int8 that only just keeps the limit on its own texts would fail `auto`'s gate half the time.
_BEFORE_A_GATE = 0.75


class Encoder(Tuned[P]):
    """What the kinds that run a text encoder share."""

    _has_logits = False
    _is_by_row = False
    """Whether the model has an output for each row, and not for each token."""
    _may_pad = True
    _tokenizer: Tokenizer
    _padding: int | None

    def is_truncated(self, row: Tokens) -> bool:
        return row.is_truncated

    def cost(self, row: Tokens) -> int:
        return len(row)

    def outputs(self, forward: Forward, batch: list[Tokens]) -> Tensor:
        """The model's outputs through `forward`, with the default parameters."""
        with transfers.running(self._device):
            return transfers.fetch(forward(self._packed(batch), None))

    def _finite_outputs(self, batch: list[Tokens], **options: Any) -> Tensor:
        def run(forward: Forward, rows: list[Tokens]) -> Tensor:
            return finite.checked(self.outputs(forward, rows, **options))

        first, *others = self._finite_parts(run, self._forward, batch)
        return torch.cat([first, *others]) if others else first

    def _each_output(self, sequences: list[Tokens]) -> list[Tensor]:
        """For rows of several sequences each, which run within the budget however many they are."""
        assert self.choice.batch_tokens
        budget = Budget(len(sequences), self.choice.batch_tokens, is_padded=not self.is_unpadded)
        scheduler: Scheduler[None] = Scheduler(budget, time.monotonic)
        scheduler.add(None, Lane.INTERACTIVE, None, np.fromiter(map(len, sequences), np.intp))
        found: dict[int, Tensor] = {}
        while len(found) < len(sequences):
            ((_, places),) = scheduler.cut()
            batch = [sequences[place] for place in places]
            outputs = self._finite_outputs(batch)
            each = outputs if self._is_by_row else outputs.split(list(map(len, batch)))
            found.update(zip(places.tolist(), each, strict=True))
        return [found[place] for place in range(len(sequences))]

    def _packed(self, batch: list[Tokens]) -> Packed:
        return Packed(batch, self._device, self._has_types)

    def _choose_forward(self, model: Any, probes: list[Tokens], tolerance: Tolerance) -> None:
        self._sample = partial(_rows_like, max(probes, key=len))
        self._takes_types = _takes_types(model, self._tokenizer)
        self._has_types = self._takes_types and any(any(row.types) for row in probes)

        def on_host() -> Forward:
            return partial(self._stock, copy_at(model, "fp32", HOST))

        def work(forward: Forward, tokens: int) -> None:
            self.outputs(forward, self._sample(tokens))

        def long_probe(forward: Forward) -> Tensor:
            return self.outputs(forward, [pretrained.long_probe(model, self._tokenizer)])

        if model.config.model_type not in ARCHITECTURES:
            with suppress(Exception):  # Some models' own code runs only on a card.
                self._may_pad = self._ignores_padding(on_host(), tolerance)
        runtimes, probe = partial(self.runtimes, model), partial(self.outputs, batch=probes)
        trial = Trial(runtimes, probe, tolerance, work, on_host, long_probe)
        if self.settings.precision == "int8" or self.settings.calibration:
            trial = self._with_int8(model, trial)
        self._forward: Forward = self._tune(model, trial)
        # Some of transformers' own models change themselves as they run, so threads would clash.
        self.overlaps = self.is_unpadded = self.choice.runtime != STOCK

    def _with_int8(self, model: Any, trial: Trial[Forward]) -> Trial[Forward]:
        texts = samples.read(self.settings.calibration, self._base)
        if self._device.type != "cpu" or not self._is_a_bert(model.config):
            return trial
        rounding, choosing, gate = (
            sorted(filter(None, self._sample_rows(each)), key=len) for each in texts
        )
        limit = trial.tolerance.limit * (1 if self.settings.precision == "int8" else _BEFORE_A_GATE)
        aim = trial._replace(tolerance=trial.tolerance._replace(limit=limit))
        int8 = Calibration(model, self.outputs, aim, (rounding, choosing), str(self.revision))
        ways = compiled.runtimes(int8, _has_gelu(model.config))
        ways = _native(model.config, int8.outline) | ways
        return trial._replace(
            runtimes=lambda name: ways if name == "int8" else trial.runtimes(name),
            int8_gate=partial(int8.outputs, rows=gate),
            variant=int8.digest,
        )

    def _is_a_bert(self, config: Any) -> bool:
        return config.model_type in ARCHITECTURES and not self.settings.trust_remote_code

    def _sample_rows(self, texts: list[str]) -> list[Tokens]:
        """Rows as this kind's callers would send them, made from these texts."""
        return self._tokenizer.encode(texts)

    def _ignores_padding(self, forward: Forward, tolerance: Tolerance) -> bool:
        """Despite the mask, ConvBERT mixes padding in, and XLNet's classifier reads it."""
        short, long = self._tokenizer.encode([PROBES[2], PROBES[2] + PROBES[3]])
        rows = [short.cut(len(long) // 2), long]
        padded, alone = (self.outputs(forward, each) for each in (rows, rows[:1]))
        return not tolerance.error(padded[: len(alone)], alone) > tolerance.limit * EXACT

    def runtimes(self, model: Any, precision: str) -> dict[str, Callable[[], Forward]]:
        copy, config = partial(copy_at, model, precision, self._device), model.config
        stock: dict[str, Callable[[], Forward]] = {STOCK: lambda: partial(self._stock, copy())}

        def unpadded(linear: linears.Linear, attend: Any = attention.by_runs, **more: Any) -> Any:
            return lambda: Unpadded(copy(), linear, attend, **more)

        is_cpu = self._device.type == "cpu"
        if precision == "int8":
            return {}  # It has none until it is calibrated.
        if flattened.supports(config) and not self.settings.trust_remote_code:
            return flattened.runtimes(copy, is_cpu) | stock
        if not self._is_a_bert(config):
            return stock
        found = {"unpadded": unpadded(linears.Dense)}
        if is_cpu:
            found["onednn"] = unpadded(linears.onednn)
            if _has_gelu(config):
                found["onednn-fused"] = unpadded(linears.onednn, fuses=True)
            if precision == "fp32":
                found = _native(config, unpadded(linears.Dense)) | found
        elif precision != "fp32" and config.model_type != "mpnet":  # The kernel takes no bias.
            flash = unpadded(linears.Dense, attention.flash)
            found = {"flash": lambda: self._graphs(flash())} | found
        return found | stock

    def _graphs(self, forward: Forward) -> Forward:
        def sample(tokens: int) -> Packed:
            return Packed(self._sample(tokens), self._device)

        with transfers.running(self._device):
            return Graphs(forward, sample, self._is_by_row)

    def _stock(self, model: Any, packed: Packed, layers: int | None) -> Tensor:
        if (padding := self._padding) is None:
            # A causal classifier finds a row's end by the padding id, so no row may end with it.
            lasts = set(packed.ids[packed.lasts].tolist())
            padding = model.config.pad_token_id = next(id for id in count() if id not in lasts)
        inputs = {
            "input_ids": packed.pad(packed.ids, padding),
            "attention_mask": packed.pad(torch.ones_like(packed.ids), 0),
        }
        if self._takes_types:
            inputs["token_type_ids"] = packed.pad(packed.types, 0)
        steady = rotary.steady_length(model.config) or packed.longest
        runs = None if self._may_pad and packed.longest <= steady else packed.runs()
        if runs is None and self._is_by_row and model.config.is_encoder_decoder:
            # BART's and T5's classifiers refuse rows that differ in their number of end tokens.
            ends = (inputs["input_ids"] == model.config.eos_token_id).sum(1).tolist()
            runs = [(len(list(rows)), packed.longest) for _, rows in groupby(ends)]
        if runs is None:
            found = self._call(model, inputs, layers)
            return found if self._is_by_row else packed.unpad(found)
        parts, start = [], 0
        for rows, length in runs:
            run = {name: each[start : start + rows, :length] for name, each in inputs.items()}
            parts.append(self._call(model, run, layers).flatten(0, -2))
            start += rows
        return torch.cat(parts)

    def _call(self, model: Any, inputs: dict[str, Tensor], layers: int | None) -> Tensor:
        """The model may be on the host, while its inputs and outputs are on a card."""
        inputs = {name: each.to(model.device).contiguous() for name, each in inputs.items()}
        if self._has_logits:
            return model(**inputs).logits.to(self._device)
        found = model(**inputs, output_hidden_states=layers is not None)
        states = found.last_hidden_state if layers is None else found.hidden_states[layers]
        return states.to(self._device)


def _has_gelu(config: Any) -> bool:
    return getattr(config, "hidden_act", getattr(config, "activation", None)) == "gelu"


def _native(config: Any, outline: Callable[[], Unpadded]) -> dict[str, Callable[[], Forward]]:
    is_supported = _has_gelu(config) and native.supports(config)
    return {"native": lambda: native.compiled(outline())} if is_supported else {}


def _takes_types(model: Any, tokenizer: Tokenizer) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return "token_type_ids" in tokenizer.wrapper.model_input_names and any(
        each.name == "token_type_ids" or each.kind is each.VAR_KEYWORD for each in parameters
    )


def _rows_like(row: Tokens, tokens: int) -> list[Tokens]:
    """Rows with that many tokens in all, longest first, as the scheduler would give them."""
    rows, lengths = [], cycle(_LENGTHS)
    while tokens > 0:
        rows.append(row.cut(min(next(lengths), tokens)))
        tokens -= len(rows[-1])
    return sorted(rows, key=len, reverse=True)
