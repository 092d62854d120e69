"""Rounds each dense layer of an encoder, and finds by measured error which must stay in float.

<cache>/int8/<digest>.json    ["2.narrow", ...]: the layers that stay in float
    The digest is of the method, the model, the texts and the processor's arithmetic. A file holds
    nothing of the weights, which may be sealed, and any may be deleted.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
import torch
from torch import Tensor

from batchwell.config import environment
from batchwell.kinds.accel import attention, linears
from batchwell.kinds.accel.linears import Dense, Layer
from batchwell.kinds.accel.unpadded import Unpadded
from batchwell.kinds.autotune.precision import HOST, Tolerance, fast_precisions
from batchwell.kinds.int8 import rounding
from batchwell.kinds.int8.rounding import Inputs, Rounded
from batchwell.system import stages

METHOD = 2
"""Raise it when the answers change, so that no job resumes with other ones."""

_ROLES = ("project", "merge", "widen", "narrow")
# Every layer is tried by itself, so on few rows.
_RANKING_ROWS = 48

Rows = list[Any]


class Calibration:
    def __init__(
        self,
        model: Any,
        run: Callable[[Unpadded, Rows], Tensor],
        tolerance: Tolerance,
        rows: tuple[Rows, Rows],
        revision: str,
    ) -> None:
        """`rows` are those to round by, and those to choose by."""
        self._model, self._run, self._tolerance = model, run, tolerance
        self._rounding_rows, self._choosing_rows = rows
        self._has_bf16 = "bf16" in fast_precisions(HOST)
        arithmetic = self._has_bf16, rounding.most_weight()
        known = METHOD, revision, type(model).__name__, tolerance.limit, rows, arithmetic
        self.digest = hashlib.sha256(repr(known).encode()).hexdigest()[:24]

    def forward(self, layer: Callable[[Rounded | Dense], Any] | None = None) -> Unpadded:
        """The model, with what `layer` makes of each dense layer. By default it runs in oneDNN."""
        chosen = self._exact_layers | self._rounded
        chosen |= {name: self._exact_layers[name] for name in self.in_float}
        return self._with({name: (layer or _onednn)(each) for name, each in chosen.items()})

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
        rows = self._choosing_rows
        few = sorted(rows, key=len)[: len(rows) * 9 // 10 : -(-len(rows) // _RANKING_ROWS)]
        reference, of_few = (self._run(self._with(exact), each) for each in (rows, few))

        def harm(name: str) -> float:
            found = self._run(self._with(exact | {name: quick[name]}), few)
            return float((found - of_few).square().sum()) / self._rounded[name].weight.numel()

        def is_close(in_float: Collection[str]) -> bool:
            found = self._run(self._with(quick | {name: exact[name] for name in in_float}), rows)
            return bool(self._tolerance.error(found, reference) <= self._tolerance.limit)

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
        watched = {name: _Watched(each) for name, each in self._exact_layers.items()}
        self._run(self._with(dict(watched)), self._rounding_rows)
        floor = _floor(self._exact.blocks[0].activation)
        return {
            name: rounding.rounded(each.dense, each.seen(), floor if "narrow" in name else None)
            for name, each in watched.items()
        }

    def _with(self, layers: dict[str, Layer]) -> Unpadded:
        return self._exact.with_blocks(
            replace(block, **{role: layers[f"{n}.{role}"] for role in _ROLES})
            for n, block in enumerate(self._exact.blocks)
        )


class _Watched:
    """A dense layer that notes its inputs."""

    def __init__(self, dense: Dense) -> None:
        self.dense, self._tokens = dense, 0
        self._notes: list[Tensor] = []

    def __call__(self, tokens: Tensor) -> Tensor:
        self._tokens += len(tokens)
        self._notes.append(torch.stack([tokens.sum(0), tokens.amin(0), tokens.amax(0)]))
        return self.dense(tokens)

    def seen(self) -> Inputs:
        sums, lowest, highest = torch.stack(self._notes).unbind(1)
        return Inputs(sums.sum(0) / self._tokens, lowest.amin(0), highest.amax(0))


def _onednn(layer: Rounded | Dense) -> Layer:
    return rounding.onednn(layer) if isinstance(layer, Rounded) else linears.onednn(*layer)


def _floor(activation: Layer) -> float | None:
    """The least that it gives, as -0.17 for GELU. None if it falls without end."""
    least = float(activation(torch.linspace(-30, 30, 6001)).min())
    return least - 1e-3 if least > -1 else None
