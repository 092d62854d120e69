"""Chooses the runtime, precision and budget that are fastest here and still give right answers."""

import gc
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from batchwell.data.choice import Choice
from batchwell.errors import ModelLoadError
from batchwell.kinds.autotune import speeds
from batchwell.kinds.autotune.finite import NotFiniteError
from batchwell.kinds.autotune.precision import Tolerance, fast_precisions
from batchwell.kinds.autotune.speeds import Speeds
from batchwell.kinds.kind import Kind, P
from batchwell.runtime.cores import MOST_AT_ONCE
from batchwell.runtime.device_errors import is_out_of_memory

logger = logging.getLogger("batchwell")

R = TypeVar("R")
T = TypeVar("T")

STOCK = "stock"
"""The library's own forward pass: the reference, and the last resort."""

_BUDGETS = {"cpu": (256, 512, 1024, 2048, 4096), "cuda": (4096, 8192, 16384, 32768, 65536)}
# Bounds a budget, as a request may have to wait for a whole micro-batch of a job.
_LONGEST_MICRO_BATCH_S = 0.25
# A smaller speedup is noise, and no reason for fewer bits or a larger micro-batch.
_GAIN = 1.03
# At fp32 a runtime may differ from stock by rounding alone: this fraction of the usual limit.
EXACT = 0.02
# int8 is calibrated to the limit. Whoever asks for it accepts this many times that on other rows.
_INT8_SLACK = 2


class Trial(NamedTuple, Generic[R]):
    runtimes: Callable[[str], dict[str, Callable[[], R]]]
    """For a precision, the ways to build the model, in order of preference."""
    probe: Callable[[R], Tensor]
    tolerance: Tolerance
    work: Callable[[R, int], object] | None = None
    """Runs a micro-batch of about this cost. If None, 16 bits are assumed to be faster."""
    on_host: Callable[[], R] | None = None
    """Builds the stock runtime at fp32 on the CPU, where it takes none of a card's memory."""
    long_probe: Callable[[R], Tensor] | None = None
    """Slow, so it is run only before `auto` takes fewer bits."""
    int8_gate: Callable[[R], Tensor] | None = None
    """Several hundred probes. `auto` tries int8 only if there is one, and takes it if they pass."""
    variant: str = ""
    """Whatever its speed depends on, besides the model's shapes."""


class Tuned(Kind[P]):
    choice: Choice
    _device: torch.device
    _at_fp32: Any = None
    """The model on the host, for rows that overflow the fp16 which `auto` chose."""

    def _tune(self, model: Any, trial: Trial[R]) -> R:
        tuner = Tuner(trial, model, self._device)
        self.choice, runner = tuner.choose(self.settings.precision, self.settings.max_batch_tokens)
        self.precision = self.choice.precision
        # bf16 has fp32's range, so it needs no second copy.
        if trial.on_host and self.precision == "fp16" and self.settings.precision != "fp16":
            self._at_fp32, self._using_fp32 = trial.on_host(), threading.Lock()
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()  # Free the trials' memory for other streams and processes.
        return runner

    def _finite_parts(
        self, run: Callable[[R, list[Any]], T], runner: R, rows: list[Any]
    ) -> list[T]:
        """The outputs of `run`, in parts. A row for which it raises `NotFiniteError` gets fp32."""
        try:
            return [run(runner, rows)]
        except NotFiniteError:
            if self._at_fp32 is None:
                raise self._not_finite() from None
        if half := len(rows) // 2:
            halves = rows[:half], rows[half:]
            return [part for each in halves for part in self._finite_parts(run, runner, each)]
        with self._using_fp32:  # The stock runtime is not safe for threads.
            return [run(self._at_fp32, rows)]

    def _not_finite(self) -> NotFiniteError:
        advice = ' Set precision = "bf16" or "fp32".' if self.precision == "fp16" else ""
        return NotFiniteError(f" at {self.precision}.{advice}")


class _Way(NamedTuple):
    runtime: str
    precision: str

    def __str__(self) -> str:
        return f"{self.runtime} at {self.precision}"


class Tuner(Generic[R]):
    def __init__(self, trial: Trial[R], model: Any, device: torch.device) -> None:
        self._trial, self._device = trial, device
        self._budgets = _BUDGETS[device.type]
        self._cache = speeds.SpeedCache(model, device, trial.variant)
        self._references: dict[Callable[[R], Tensor], Tensor] = {}

    def choose(self, precision: str | None, tokens: int | None = None) -> tuple[Choice, R]:
        """Speeds are remembered. Answers are checked at every start, as weights may change."""
        is_auto = precision in (None, "auto")
        for names in self._rounds() if is_auto else [[str(precision)]]:
            ways = [_Way(runtime, name) for name in names for runtime in self._trial.runtimes(name)]
            if not ways:
                raise ModelLoadError(f"{precision} needs a BERT-family model on a CPU.")
            for way in self._fastest_first(ways):
                if way.runtime == STOCK and (way.precision == "fp32" or not (is_auto or ways[1:])):
                    found: tuple[float | None, R] | None = None, self._unchecked(way, is_auto)
                else:
                    found = self._checked(way, is_auto)
                if found:
                    error, runner = found
                    if self._trial.work and not tokens:
                        tokens = self._budget(way, runner)
                    return Choice(**way._asdict(), batch_tokens=tokens, error=error), runner
        raise ModelLoadError(f"It cannot run at {precision} with this device and this torch.")

    def _rounds(self) -> list[list[str]]:
        """What `auto` compares. A card gets fp32, which may not fit, only if 16 bits are wrong."""
        fast = [*fast_precisions(self._device), *["int8"] * bool(self._trial.int8_gate)]
        return [fast, ["fp32"]] if fast and self._device.type == "cuda" else [[*fast, "fp32"]]

    def _fastest_first(self, ways: list[_Way]) -> list[_Way]:
        if len(ways) == 1 or not self._trial.work:
            return ways
        ways = sorted(ways, key=lambda way: way.precision != "fp32")

        def measure() -> Speeds:
            # Time them in one order and then in reverse, as a machine's speed drifts.
            forth = {way: self._speed(way, self._budgets[0]) for way in ways}
            return {str(w): max(forth[w], self._speed(w, self._budgets[0])) for w in reversed(ways)}

        named = {str(way): way for way in ways}
        found = self._cache.recall(
            ", ".join(named), measure, lambda name: self._speed(named[name], self._budgets[0]) > 0
        )
        return sorted(ways, key=lambda way: -found.get(str(way), 0) / _GAIN ** _rank(way, ways))

    def _unchecked(self, way: _Way, is_auto: bool) -> R:
        try:
            return self._build(way)
        except Exception as failure:
            if not (is_auto and is_out_of_memory(failure)):
                raise
            raise ModelLoadError(
                "It does not fit at fp32, and no precision with fewer bits passed its check. "
                'Set precision = "bf16" or "fp16" to accept their error.'
            ) from failure

    def _checked(self, way: _Way, is_auto: bool) -> tuple[float, R] | None:
        """The error and the built model, or None if it raises or is too inaccurate."""
        try:
            self._reference(self._trial.probe)  # First, so that the device never holds two models.
            limit, runner = self._limit(way, is_auto), self._build(way)
            error = self._error(runner)
            if error <= limit and is_auto and way.precision != "fp32" and self._trial.long_probe:
                error = self._error(runner, self._trial.long_probe)
            if error <= limit and is_auto and way.precision == "int8" and self._trial.int8_gate:
                error = self._error(runner, self._trial.int8_gate)
            if error <= limit or (way.runtime == STOCK and not is_auto):
                return max(error, 0), runner
            _log_skipped(way, f"its error is {error:.1e}, and the limit {limit:.1e}")
        except Exception as failure:
            _log_skipped(way, failure)
        return None

    def _limit(self, way: _Way, is_auto: bool) -> float:
        limit = self._trial.tolerance.limit
        if way.precision == "fp32":
            return limit * EXACT
        if is_auto or way.runtime == STOCK:
            return limit
        if way.precision == "int8":
            return limit * _INT8_SLACK
        # The operator has accepted this precision's own error.
        return max(limit, 2 * self._error(self._build(_Way(STOCK, way.precision))))

    def _budget(self, way: _Way, runner: R) -> int:
        """The smallest token budget that is about as fast as the best."""

        def measure() -> Speeds:
            found = {}
            for tokens in self._budgets:
                found[tokens] = self._speed(way, tokens, runner)
                if 2 * tokens > found[tokens] * _LONGEST_MICRO_BATCH_S:
                    break
            for tokens in list(found)[-2::-1]:
                found[tokens] = max(found[tokens], self._speed(way, tokens, runner))
            return {str(tokens): speed for tokens, speed in found.items()}

        found = self._cache.recall(
            f"budgets of {way}", measure, lambda tokens: self._speed(way, int(tokens), runner) > 0
        )
        least = max(found.values()) / _GAIN
        return next((t for t in self._budgets if found.get(str(t), 0) >= least), self._budgets[0])

    def _speed(self, way: _Way, tokens: int, runner: R | None = None) -> float:
        """Tokens a second."""
        work, is_cpu = self._trial.work, self._device.type == "cpu"
        assert work
        try:
            with _one_share_of_cores():
                built = runner or self._build(way)
                # Sizes vary, as in service: a library may compile a kernel for each new size.
                return tokens / speeds.least_seconds(lambda n: work(built, tokens + n), is_cpu)
        except Exception as failure:
            _log_skipped(way, failure)
            return 0.0

    def _build(self, way: _Way) -> R:
        return self._trial.runtimes(way.precision)[way.runtime]()

    def _error(self, runner: R, *more: Callable[[R], Tensor]) -> float:
        probes = self._trial.probe, *more
        found = torch.cat([probe(runner) for probe in probes])
        return float(self._trial.tolerance.error(found, torch.cat([*map(self._reference, probes)])))

    def _reference(self, probe: Callable[[R], Tensor]) -> Tensor:
        if probe not in self._references and self._trial.on_host:
            with suppress(Exception):  # Some models' own code runs only on a card.
                self._references[probe] = probe(self._trial.on_host())
        if probe not in self._references:
            self._references[probe] = probe(self._build(_Way(STOCK, "fp32")))
        return self._references[probe]


def _rank(way: _Way, ways: list[_Way]) -> int:
    """The precision's rank in the order of preference, plus the runtime's rank within it."""
    precisions = list(dict.fromkeys(each.precision for each in ways))
    alike = [each for each in ways if each.precision == way.precision]
    return precisions.index(way.precision) + alike.index(way)


def _log_skipped(way: _Way, why: object) -> None:
    """Usual causes: torch lacks an operator, the GPU is full, or the model's layers have moved."""
    logger.warning("Passed over %s: %s", str(way), str(why).partition("\n")[0])


@contextmanager
def _one_share_of_cores() -> Iterator[None]:
    """Use only the threads that one micro-batch gets when the model is busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // MOST_AT_ONCE, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
