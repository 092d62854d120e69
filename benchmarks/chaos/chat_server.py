"""A stand-in for a language model's server, whose answer to each prompt is known."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from batchwell.system.ports import LOOPBACK

_WORD_S = 0.02
_USAGE = {"prompt_tokens": 1, "completion_tokens": 6}


def words_for(prompt: str) -> list[str]:
    return [f"{prompt}/{number};" for number in range(6)]


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__((LOOPBACK, 0), _Request)
        self.url = f"http://{LOOPBACK}:{self.server_port}/v1"
        self.is_away = False
        """While it is, it hangs up on every caller, even halfway through an answer."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    server: ChatServer

    def do_POST(self) -> None:
        with suppress(ConnectionError, ValueError):  # The predictor was killed.
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            words = words_for(body["messages"][-1]["content"])
            if not self.server.is_away:
                (self._stream if body.get("stream") else self._answer)(words)

    def _answer(self, words: list[str]) -> None:
        time.sleep(_WORD_S * len(words))
        self._begin("application/json")
        choice = {"message": {"content": "".join(words)}, "finish_reason": "stop"}
        self.wfile.write(json.dumps({"choices": [choice], "usage": _USAGE}).encode())

    def _stream(self, words: list[str]) -> None:
        self._begin("text/event-stream")
        choices: list[Any] = [{"delta": {"content": word}} for word in words]
        for choice in [*choices, {"delta": {}, "finish_reason": "stop"}]:
            time.sleep(_WORD_S)
            if self.server.is_away:
                return
            event = json.dumps({"choices": [choice], "usage": _USAGE})
            self.wfile.write(f"data: {event}\n\n".encode())

    def _begin(self, content_type: str) -> None:
        self.send_response_only(200)
        self.send_header("content-type", content_type)
        self.end_headers()
