"""Tries a row again after a fault, and holds all rows back while the server is busy or away.

A status cannot tell a sick server from a row that upsets a sound one. Other requests can: if none
has succeeded since a row began, a trivial request is sent, and the rows wait until that passes.
"""

import asyncio
import math
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from batchwell.data.failures import QuotaError
from batchwell.errors import PredictorError
from batchwell.kinds.llm.backend import ChatParams, Finish
from batchwell.kinds.llm.remote import faults
from batchwell.system import progress

_MOST_TRIES = 8
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
_LONGEST_RATE_PAUSE_S = 30.0
_SLOWEST_TOKENS_PER_S = 2

Attempt = Callable[[bool], AsyncGenerator[str | Finish, None]]
"""Sends a row once. Its argument says whether the server should stream."""


class Retries:
    def __init__(self, probe: Callable[[], Awaitable[object]], timeout_s: float) -> None:
        """`probe` sends the trivial request."""
        self._probe, self._timeout_s = probe, timeout_s
        self._report_every_s = min(1.0, timeout_s / 10)
        self._probing: asyncio.Task[None] | None = None
        self._answered_at = self._paused_until = float("-inf")
        self._pauses = 0
        self._fault: Exception | None = None

    async def answer(
        self, attempt: Attempt, asked: ChatParams, is_stream: bool
    ) -> AsyncGenerator[str | Finish, None]:
        """A stream that breaks goes on only if the next try repeats what has been passed on."""
        # Streaming costs time for each token, but it tells a long answer from a hang.
        most_tokens = asked.max_new_tokens or math.inf
        streams = is_stream or most_tokens > _SLOWEST_TOKENS_PER_S * self._timeout_s
        sent, tries = "", 0.0
        while True:
            await self._wait_for_server()
            began, text = time.monotonic(), ""
            try:
                async with aclosing(attempt(streams)) as pieces:
                    async for piece in pieces:
                        progress.report()
                        if isinstance(piece, Finish):
                            self._note_answer()
                            _require_repeat(text.startswith(sent))
                            yield text[len(sent) :]
                            yield piece
                            continue
                        text += piece
                        if is_stream and len(text) > len(sent):
                            _require_repeat(text.startswith(sent))
                            yield text[len(sent) :]
                            sent = text
                return
            except QuotaError as fault:
                self._pause(fault, _LONGEST_PAUSE_S)  # A batch keeps trying until it expires.
                raise
            except faults.FaultError as fault:
                if fault.pause_s or not fault.weight:
                    self._pause(fault, _LONGEST_RATE_PAUSE_S, fault.pause_s)
                # One quick fault is not worth a request of its own, and a 429 explains itself.
                is_in_doubt = fault.weight > (0 if tries else 1) and self._answered_at < began
                if is_in_doubt and not self._probing:
                    self._fault = fault
                    self._probing = asyncio.create_task(self._until_answered())
                tries += fault.weight
                await self._wait_for_server(time.monotonic() + _backoff_s(tries, _LONGEST_PAUSE_S))
                if tries >= _MOST_TRIES:
                    raise PredictorError(
                        f"The server answers other requests, but keeps failing this one. {fault}"
                    ) from None

    async def _wait_for_server(self, until: float = 0) -> None:
        """`until` is this row's own pause, which is no news for anyone."""
        while self._probing or time.monotonic() < max(until, self._paused_until):
            is_held = self._probing or time.monotonic() < self._paused_until
            progress.report(f"Waiting for the model's server. {self._fault}" if is_held else None)
            if self._probing:
                await asyncio.wait([self._probing], timeout=self._report_every_s)
            else:
                left_s = max(until, self._paused_until) - time.monotonic()
                await asyncio.sleep(min(left_s, self._report_every_s))
        progress.report()

    async def _until_answered(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._paused_until - time.monotonic())
                try:
                    await self._probe()
                    break
                except faults.FaultError as fault:
                    self._pause(fault, _LONGEST_PAUSE_S, fault.pause_s)
                except (faults.RefusedError, faults.MisconfiguredError, QuotaError):
                    break  # The server is there, and each row will get its own verdict.
            self._note_answer()
        finally:
            self._probing = None

    def _note_answer(self) -> None:
        self._answered_at, self._pauses = time.monotonic(), 0

    def _pause(self, fault: Exception, longest_s: float, asked_s: float | None = None) -> None:
        now = time.monotonic()
        self._pauses += now >= self._paused_until  # Rows that are turned away together count once.
        pause_s = asked_s or _backoff_s(self._pauses, longest_s)
        self._paused_until = max(self._paused_until, now + pause_s)
        self._fault = fault


def _backoff_s(failures: float, longest_s: float) -> float:
    return min(_FIRST_PAUSE_S * 2 ** min(failures, 20), longest_s) * random.uniform(0.5, 1)


def _require_repeat(repeats: bool) -> None:
    if not repeats:
        raise PredictorError(
            "The server's stream broke off, and its next answer began differently. Discard the "
            "pieces so far, and send the row again."
        )
