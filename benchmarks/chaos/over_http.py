"""Work that goes through the gateway. Only a job must outlive it, but no answer may be wrong."""

import http.client
import json
import re
import time
from collections import Counter
from contextlib import closing, suppress
from typing import Any

from batchwell import BatchwellError
from batchwell.system.ports import LOOPBACK
from benchmarks.chaos.chat_server import words_for
from benchmarks.chaos.judging import PATIENCE_S, Refused, compare, judge
from benchmarks.predictors import known_pieces

# A stream that has begun cannot get a 503, so the gateway ends it with the same words.
_AWAY = "Cannot use Redis|Redis has been silent|No live worker serves"


class OverHttp:
    def __init__(self, port: int) -> None:
        self._port = port

    def infer(self, rows: Any) -> Counter[str]:
        reply = self._ask("POST", "/v1/infer", inputs=rows.tolist(), params={"row_s": 0.01})
        return judge(rows, json.loads(reply)["outputs"])

    def job(self, rows: Any) -> Counter[str]:
        reply = self._ask("POST", "/v1/jobs", inputs=rows.tolist(), params={"row_s": 0.002})
        path, ends = f"/v1/jobs/{json.loads(reply)['id']}", time.monotonic() + PATIENCE_S
        while time.monotonic() < ends:
            with suppress(Refused):
                outputs = json.loads(self._ask("GET", f"{path}/result"))["outputs"]
                with suppress(Refused):
                    self._ask("DELETE", path)
                return judge(rows, outputs)
            time.sleep(0.2)
        raise TimeoutError(path)

    def stream(self, rows: Any) -> Counter[str]:
        lines = self._ask("POST", "/v1/stream", inputs=rows.tolist()).splitlines()
        *pieces, last = [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]
        expected, got = list(known_pieces(rows)), [(each["row"], each["piece"]) for each in pieces]
        if b"event: done" in lines:
            return compare(expected, got)
        if got == expected[: len(got)] and re.search(_AWAY, last["error"]["message"]):
            raise Refused
        raise BatchwellError(f"After {len(pieces)} pieces, the stream ended with {last}")

    def chat(self, rows: Any) -> Counter[str]:
        messages = [{"role": "user", "content": (prompt := str(rows[0]))}]
        reply = self._ask("POST", "/v1/chat/completions", model="chat", messages=messages)
        texts = [choice["message"]["content"] for choice in json.loads(reply)["choices"]]
        return compare(["".join(words_for(prompt))], texts)

    def _ask(self, method: str, path: str, **body: Any) -> bytes:
        with closing(http.client.HTTPConnection(LOOPBACK, self._port, PATIENCE_S)) as connection:
            try:
                connection.request(method, path, json.dumps(body) if body else None)
                text = (reply := connection.getresponse()).read()
            except (ConnectionError, http.client.IncompleteRead):
                raise Refused from None
        if reply.status == 503:
            raise Refused
        if reply.status >= 300:
            raise BatchwellError(f"{method} {path} gave {reply.status}: {text[:500]!r}")
        return text
