"""A loopback server that speaks OpenAI's chat protocol, and fails as it is told to."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

USAGE = {"prompt_tokens": 7, "completion_tokens": 3}


class Seen(NamedTuple):
    at: float
    headers: dict
    body: dict

    @property
    def text(self):
        is_raw = "prompt" in self.body
        return str(self.body["prompt"]) if is_raw else self.body["messages"][-1]["content"]


def answer(text, reason="stop", **message):
    def reply(request):
        if request.body.get("stream"):
            return stream(*text, reason=reason)(request)
        choice = {"message": {"content": text} | message, "finish_reason": reason}
        return request.send(200, json.dumps({"choices": [choice], "usage": USAGE}))

    return reply


def status(code, message="Oh no", **headers):
    body = json.dumps({"error": {"message": message}})
    return lambda request: request.send(code, body, **headers)


def spent_quota(**headers):
    error = {"message": "You exceeded your current quota", "type": "insufficient_quota"}
    body = json.dumps({"error": error | {"param": None, "code": "insufficient_quota"}})
    return lambda request: request.send(429, body, **headers)


def stream(*pieces, reason=None, last=None, **headers):
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
    if reason:
        events += [{"choices": [{"delta": {}, "finish_reason": reason}]}]
        events += [{"choices": [], "usage": USAGE}]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in [*events, *[last] * bool(last)])
    return lambda request: request.send(200, body, content_type="text/event-stream", **headers)


def hang_up(request):
    request.close_connection = True


class Mock(ThreadingHTTPServer):
    """It answers in capitals. `script` has the next replies to a text, and `always` all others."""

    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.always, self.seen = {}, None, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def asked(self, text):
        return [each for each in self.seen if each.text == text]


class _Request(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append(seen := Seen(time.monotonic(), headers, self.body))
        replies = self.server.script.get(seen.text)
        (replies.pop(0) if replies else self.server.always or answer(seen.text.upper()))(self)

    def send(self, code, body, **headers):
        self.send_response_only(code)
        usual = {"content_type": "application/json", "content_length": len(body.encode())}
        for name, value in (usual | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
