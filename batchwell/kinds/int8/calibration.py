"""Rounds each dense layer of an encoder, and finds by measured error which must stay in float.

<cache>/int8/<digest>.json    ["2.narrow", ...]: the layers that stay in float
    The digest is of the method, the model, the texts and the processor's arithmetic. A file holds
    nothing of the weights, which may be sealed, and any may be deleted.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any

import msgspec
import torch
from torch import Tensor

from batchwell.config import environment
from batchwell.kinds.accel import attention, linears
from batchwell.kinds.accel.graphs import Forward
from batchwell.kinds.accel.linears import Dense, Layer
from batchwell.kinds.accel.unpadded import Unpadded
from batchwell.kinds.autotune.precision import HOST, fast_precisions
from batchwell.kinds.autotune.tuning import Trial
from batchwell.kinds.int8 import rounding
from batchwell.kinds.int8.rounding import Rounded
from batchwell.system import stages

_METHOD = 2
"""Raise it when the rounding changes, so that the layers are chosen again."""

_ROLES = ("project", "merge", "widen", "narrow")
# Every layer is tried by itself, so on few rows.
_RANKING_ROWS = 48
_ROUNDING_TOKENS, _PART_TOKENS = 8192, 512

Rows = list[Any]


class Calibration:
    def __init__(
        self,
        model: Any,
        run: Callable[[Forward, Rows], Tensor],
        trial: Trial[Forward],
        rows: tuple[Rows, Rows],
        revision: str,
    ) -> None:
        """`rows` are those to round by, and those to choose by. Each are shortest first."""
        self._model, self._run, self._trial = model, run, trial
        self._rounding_rows, self._choosing_rows = rows
        self._has_bf16 = "bf16" in fast_precisions(HOST)
        arithmetic = self._has_bf16, rounding.most_weight()
        known = _METHOD, revision, type(model).__name__, trial.tolerance.limit, rows, arithmetic
        self.digest = hashlib.sha256(repr(known).encode()).hexdigest()[:24]

    def forward(self) -> Unpadded:
        """The model in oneDNN."""
        # If no layer may have 8 bits, then 16 may be too few as well.
        at_bf16 = self._has_bf16 and len(self.in_float) < len(self._rounded)
        return self._with({name: _onednn(each, at_bf16) for name, each in self._chosen().items()})

    def outline(self) -> Unpadded:
        """The model for a runtime to compile: each dense layer is a `Rounded` or a `Dense`."""
        return self._with(self._chosen())

    def outputs(self, forward: Forward, rows: Rows) -> Tensor:
        """For any number of rows."""
        ends = accumulate(map(len, rows))
        parts = groupby(zip(rows, ends, strict=True), lambda each: each[1] // _PART_TOKENS)
        return torch.cat([self._run(forward, [row for row, _ in part]) for _, part in parts])

    def _chosen(self) -> dict[str, Rounded | Dense]:
        return self._rounded | {name: self._exact_layers[name] for name in self.in_float}

    @cached_property
    def in_float(self) -> list[str]:
        path = environment.cache() / "int8" / f"{self.digest}.json"
        with suppress(OSError, msgspec.DecodeError):
            names = msgspec.json.decode(path.read_bytes(), type=list[str])
            if set(names) <= self._exact_layers.keys():
                return names
        stages.announce("choosing the layers for int8, on this first start only")
        names = self._choose()
        with suppress(OSError):  # With a cache that cannot be written, every start chooses.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(msgspec.json.encode(names))
        return names

    def _choose(self) -> list[str]:
        """The fewest that bring every row within the limit, by error for the work saved."""
        quick = {name: _onednn(each) for name, each in self._rounded.items()}
        exact = {name: _onednn(each) for name, each in self._exact_layers.items()}
        rest = exact
        if self._has_bf16:
            rest = {name: _onednn(each, at_bf16=True) for name, each in self._exact_layers.items()}
        rows = self._choosing_rows
        few = rows[: len(rows) * 9 // 10 : -(-len(rows) // _RANKING_ROWS)]
        of_few, (error, limit) = self.outputs(self._with(exact), few), self._trial.tolerance
        # The tuner's own probes too, or it might refuse the result.
        probes = self._trial.probe, lambda forward: self.outputs(forward, rows)
        references = {probe: probe(self._with(exact)) for probe in probes}

        def harm(name: str) -> float:
            found = self.outputs(self._with(exact | {name: quick[name]}), few)
            return float((found - of_few).square().sum()) / self._rounded[name].weight.numel()

        def is_close(in_float: Collection[str]) -> bool:
            forward = self._with(quick | {name: rest[name] for name in in_float})
            return all(error(probe(forward), references[probe]) <= limit for probe in probes)

        ranked = sorted(quick, key=harm, reverse=True)
        return ranked[: bisect_left(range(len(ranked)), True, key=lambda n: is_close(ranked[:n]))]

    @cached_property
    def _exact(self) -> Unpadded:
        return Unpadded(self._model, Dense, attention.by_runs)

    @cached_property
    def _exact_layers(self) -> dict[str, Dense]:
        blocks = enumerate(self._exact.blocks)
        return {f"{n}.{role}": getattr(block, role) for n, block in blocks for role in _ROLES}

    @cached_property
    def _rounded(self) -> dict[str, Rounded]:
        made: dict[str, Rounded] = {}

        def watch(name: str, tokens: Tensor) -> Tensor:
            made[name] = rounding.rounded(self._exact_layers[name], tokens)
            return self._exact_layers[name](tokens)

        # In one micro-batch, so that only one layer's inputs are held at a time.
        rows = self._rounding_rows
        rows = rows[:: -(-sum(map(len, rows)) // _ROUNDING_TOKENS)]
        self._run(self._with({n: partial(watch, n) for n in self._exact_layers}), rows)
        return made

    def _with(self, layers: Mapping[str, Any]) -> Unpadded:
        return self._exact.with_blocks(
            replace(block, **{role: layers[f"{n}.{role}"] for role in _ROLES})
            for n, block in enumerate(self._exact.blocks)
        )


def _onednn(layer: Rounded | Dense, at_bf16: bool = False) -> Layer:
    if isinstance(layer, Rounded):
        return rounding.onednn(layer)
    if not at_bf16:
        return linears.onednn(layer.weight, layer.bias)
    run = linears.onednn(layer.weight.bfloat16(), layer.bias.bfloat16())
    return lambda tokens: run(tokens.bfloat16()).float()
