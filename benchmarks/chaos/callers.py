"""A caller for each kind of work. Each checks every answer that it gets."""

import itertools
import random
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from batchwell import RedisUnavailableError
from benchmarks.chaos.chat_server import words_for
from benchmarks.chaos.file_jobs import FileJobs
from benchmarks.chaos.judging import PATIENCE_S, Refused, compare, judge
from benchmarks.chaos.over_http import OverHttp
from benchmarks.predictors import known_pieces
from benchmarks.rig import CHUNK_ROWS, Rig
from worker_config.intake.attempt import MAX_LAPSES

_PARAMS = {"row_s": 0.001}
_MOST_ROWS = 30 * CHUNK_ROWS


class Work(NamedTuple):
    name: str
    most_rows: int
    call: Callable[[Any], Counter[str]]
    """Sends the rows, and returns what is wrong with their answers."""
    rests: int = 1
    """How much longer than the others its caller rests between calls."""


class Callers:
    def __init__(self, rig: Rig, rest_s: float) -> None:
        self._client, self._rest_s = rig.client, rest_s
        self._firsts = itertools.count(0, _MOST_ROWS)
        self._lock = threading.Lock()
        self.stopped = threading.Event()
        self.rows: Counter[str] = Counter()
        self.answered: Counter[str] = Counter()
        self.refused = 0
        self.longest_s: defaultdict[str, float] = defaultdict(float)
        self.blows = 0
        """How often a worker has been killed or frozen so far."""
        self.given_up = 0
        """Calls that failed as they should, after five workers in turn were struck."""
        self.file_jobs, http = FileJobs(rig), OverHttp(*rig.gateways)
        self.works = [
            Work("requests", 1, self._batch),
            Work("requests", CHUNK_ROWS, self._batch),
            Work("jobs", _MOST_ROWS, self._batch, 3),
            Work("streams", 4, self._stream),
            Work("pipelines", 3 * CHUNK_ROWS, self._pipeline, 3),
            Work("chats", 20, self._chat, 5),
            Work("chat streams", 2, self._chat_stream, 3),
            Work("file jobs", _MOST_ROWS, self.file_jobs.run_and_update, 30),
            Work("detached file jobs", _MOST_ROWS, self.file_jobs.detach, 60),
            Work("HTTP requests", 8, http.infer, 2),
            Work("HTTP jobs", 4 * CHUNK_ROWS, http.job, 5),
            Work("HTTP streams", 4, http.stream, 3),
            Work("HTTP chats", 1, http.chat, 3),
        ]

    def keep_calling(self, work: Work, seed: float) -> None:
        """Until it is stopped, and has had one call accepted."""
        dice, has_called = random.Random(seed), False
        while not (has_called and self.stopped.is_set()):
            rows = next(self._firsts) + np.arange(dice.randint(1, work.most_rows))
            try:
                self._call(work, rows)
            except Refused:
                with self._lock:
                    self.refused += 1
                time.sleep(0.2)
            else:
                has_called = True
                self.stopped.wait(dice.uniform(0, 2) * self._rest_s * work.rests)

    def _call(self, work: Work, rows: Any) -> None:
        started, blows, cause = time.monotonic(), self.blows, ""
        try:
            wrong = +work.call(rows)
        except Refused:
            raise
        except Exception as error:
            wrong = Counter({"hung" if isinstance(error, TimeoutError) else "lost": len(rows)})
            cause = f"{type(error).__name__}: {error}"
        blows = self.blows - blows
        is_given_up = blows >= MAX_LAPSES and "workers in turn died or froze" in cause
        if wrong:
            facts = work.name, rows[0], dict(wrong), f"after {blows} blows", cause
            print(time.strftime("%X"), *facts, file=sys.stderr)
        with self._lock:
            self.given_up += is_given_up
            self.rows.update({} if is_given_up else wrong, rows=len(rows))
            self.answered[work.name] += not wrong
            self.longest_s[work.name] = max(self.longest_s[work.name], time.monotonic() - started)

    def _batch(self, rows: Any) -> Counter[str]:
        return judge(rows, self._outputs(rows, "known", _PARAMS))

    def _pipeline(self, rows: Any) -> Counter[str]:
        return judge(rows, self._outputs(rows, "twice", {"first": _PARAMS, "second": _PARAMS}))

    def _chat(self, rows: Any) -> Counter[str]:
        prompts = list(map(str, rows))
        return compare(["".join(words_for(p)) for p in prompts], self._outputs(prompts, "chat"))

    def _stream(self, rows: Any) -> Counter[str]:
        return compare(list(known_pieces(rows)), self._pieces(rows, "known"))

    def _chat_stream(self, rows: Any) -> Counter[str]:
        prompts = list(map(str, rows))
        texts = [""] * len(rows)
        for row, piece in self._pieces(prompts, "chat"):
            texts[row] += piece
        return compare(["".join(words_for(prompt)) for prompt in prompts], texts)

    def _outputs(self, rows: Any, model: str, params: Any = None) -> Any:
        try:
            job = self._client.submit(rows, model, params)
        except RedisUnavailableError:
            raise Refused from None
        outputs = job.get(PATIENCE_S)
        with suppress(RedisUnavailableError):
            job.forget()
        return outputs

    def _pieces(self, rows: Any, model: str) -> list[tuple[int, Any]]:
        pieces = self._client.stream(rows, model, timeout=PATIENCE_S)
        try:
            first = next(pieces)
        except RedisUnavailableError:
            raise Refused from None
        return [first, *pieces]
