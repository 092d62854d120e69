"""Refuses parameters that no row could run with. Rows with the same constraint share one check."""

import asyncio
import json
from concurrent.futures import Future, ThreadPoolExecutor

from batchwell.data import answer_schemas, failures
from batchwell.data.failures import Failure
from batchwell.errors import InputError
from batchwell.kinds.llm.backend import KEPT_CONSTRAINTS, Backend, ChatParams


class Checks:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._threads = backend, ThreadPoolExecutor(4)
        self._verdicts: dict[str, Future[Failure | None]] = {}

    def of_call(self, asked: ChatParams) -> None:
        _require_compatible(asked)
        if failure := self._verdict(asked):
            raise failure.error()

    async def of_row(self, asked: ChatParams) -> None:
        """A new constraint is compiled on a thread, as it would hold up every other row."""
        _require_compatible(asked)
        if not asked.constraint:
            return
        key = json.dumps([asked.choices, asked.schema], default=repr)
        verdict = self._verdicts.pop(key, None) or self._threads.submit(self._verdict, asked)
        self._verdicts[key] = verdict
        if len(self._verdicts) > KEPT_CONSTRAINTS:
            del self._verdicts[next(iter(self._verdicts))]
        if not verdict.done():
            await asyncio.shield(asyncio.wrap_future(verdict))  # Other rows may wait for it too.
        if failure := verdict.result():
            raise failure.error()

    def _verdict(self, asked: ChatParams) -> Failure | None:
        try:
            if asked.schema is not None:
                answer_schemas.require_valid(asked.schema)
            self._backend.check(asked)
        except InputError as error:
            return Failure.of(failures.blaming(str(asked.constraint), error))
        return None


def _require_compatible(asked: ChatParams) -> None:
    if asked.choices and asked.schema is not None:
        raise InputError("give choices or a schema, and not both.")
    if asked.stops and asked.constraint:
        error = InputError("stop does not go with choices or a schema, which end the answer.")
        raise failures.blaming("stop", error)
