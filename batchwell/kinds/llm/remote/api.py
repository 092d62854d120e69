"""One request to an OpenAI-compatible server, and its reply as pieces of text and a `Finish`."""

import json
import os
import ssl
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import msgspec
import openai
from msgspec import Struct

from batchwell.kinds.llm.backend import ChatParams, Finish, Prompt, Raw
from batchwell.kinds.llm.remote import faults
from batchwell.kinds.llm.text import Text

_MOST_QUOTED = 500
_CONNECT_S = 5.0
_REASONS: dict[str | None, Literal["stop", "length"]] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
}
_DECLINED = ("content_filter", "refusal", "tool_calls", "function_call")


class _Part(Struct):
    type: str
    text: str = ""


class _Said(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None


class _Choice(Struct):
    message: _Said | None = None
    delta: _Said | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Timings(Struct):
    """llama.cpp's counts so far, which it adds to each event if asked."""

    prompt_n: int
    predicted_n: int
    cache_n: int = 0


class _Reply(Struct):
    """A whole completion, or one event of its stream."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


def request(model: str, prompt: Prompt, asked: ChatParams) -> dict[str, Any]:
    """Fields that are not asked for are left out, as strict servers refuse some of them."""
    fields = {
        "model": model,
        "prompt": prompt.text_or_ids if isinstance(prompt, Raw) else None,
        "messages": None if isinstance(prompt, Raw) else msgspec.to_builtins(prompt),
        "max_tokens": asked.max_new_tokens,
        "temperature": asked.temperature,
        "top_p": asked.top_p,
        "top_k": asked.top_k,
        "seed": asked.seed,
        "stop": asked.stops or None,
    }
    found = {name: value for name, value in fields.items() if value is not None}
    # Left out of a raw completion, the limit would be 16.
    return found | {"max_tokens": asked.max_new_tokens} if isinstance(prompt, Raw) else found


def path_of(body: dict[str, Any]) -> str:
    return "/completions" if "prompt" in body else "/chat/completions"


def _stopped_at(event: Any) -> Finish:
    counts = msgspec.convert(event.get("timings"), _Timings)
    return Finish("stop", counts.cache_n + counts.prompt_n, counts.predicted_n)


class Api:
    """Its methods raise only the errors in `faults`, and none of them holds the key."""

    def __init__(
        self, url: str, key: str | None, timeout_s: float | None, use_proxy: bool = True
    ) -> None:
        self._key = key
        # The package would send these from the environment, to whichever host the url names.
        lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
        ambient = [line.partition(":")[0].strip() for line in lines if ":" in line]
        unsent = dict.fromkeys([*ambient, "OpenAI-Organization", "OpenAI-Project"], openai.omit)
        headers: Any = {k: v for k, v in unsent.items() if k.lower() != "authorization"}
        self._client = openai.AsyncOpenAI(
            base_url=url,
            api_key=key or "none",
            default_headers=headers | {"Authorization": f"Bearer {key or 'none'}"},
            max_retries=0,
            timeout=openai.Timeout(timeout_s, connect=timeout_s and min(timeout_s, _CONNECT_S)),
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False, trust_env=use_proxy),
        )

    async def close(self) -> None:
        await self._client.close()

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        with self._translated():
            return await self._client.post(path, body=body, cast_to=object)

    async def complete(
        self, path: str, body: dict[str, Any], streams: bool, stops: Sequence[str] = ()
    ) -> AsyncGenerator[str | Finish, None]:
        """`stops` are for llama.cpp: it is asked for a stream, which is closed at the first."""
        reading, text = _Reading(), Text(list(stops))
        with self._translated():
            if streams or stops:
                async with await self._client.post(
                    path,
                    body=body | {"stream": True, "stream_options": {"include_usage": True}},
                    cast_to=object,
                    stream=True,
                    stream_cls=openai.AsyncStream[object],
                ) as events:
                    async for event in events:
                        piece = reading.add(self._parsed(event))
                        if stops:
                            text.add(piece.encode())
                            piece = text.take()
                        yield piece
                        if text.is_stopped:
                            yield _stopped_at(event)
                            return
                text.flush()
                yield text.take()
            else:
                reply = self._parsed(await self.post(path, body))
                if not (reply.choices and reply.choices[0].finish_reason):
                    raise faults.GarbledError("The server's reply has no finished answer.")
                yield reading.add(reply)
        if reading.refusal or reading.reason in _DECLINED:
            why = self._quoted(reading.refusal or f"its finish_reason is {reading.reason!r}")
            raise faults.RefusedError(f"The server declined to answer: {why}")
        if reading.reason not in _REASONS:
            why = self._quoted(f"finish_reason {reading.reason!r}")
            raise faults.FaultError(f"The server's answer broke off, with {why}")
        yield Finish(_REASONS[reading.reason], *msgspec.structs.astuple(reading.usage))

    def _parsed(self, value: Any) -> _Reply:
        reply = msgspec.convert(value, _Reply)
        if reply.error:
            raise self._error_in_reply(reply.error)
        return reply

    def _error_in_reply(self, error: Any) -> Exception:
        """An error that comes after a status of 200 often carries the status that it deserves."""
        code = error.get("code") if isinstance(error, dict) else None
        is_status = isinstance(code, int) and 400 <= code < 600
        status = int(code or 0) if is_status else 500
        return faults.explained(faults.of_status(status, {}, self._quoted(error)), error)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except openai.APIStatusError as error:
            said = self._quoted(error.body or error.response.reason_phrase)
            fault = faults.of_status(error.status_code, error.response.headers, said)
            raise faults.explained(fault, error.body) from None
        except openai.APIConnectionError as error:
            raise self._unreachable(error) from None
        except openai.APIError as error:
            raise self._error_in_reply(error.body) from None
        except (json.JSONDecodeError, UnicodeDecodeError, msgspec.ValidationError) as error:
            said = self._quoted(error)
            raise faults.GarbledError(f"The server's reply is not OpenAI's: {said}") from None

    def _unreachable(self, error: BaseException) -> Exception:
        causes = [error]
        while cause := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(cause)
        if any(type(each).__name__ == "ReadTimeout" for each in causes):
            return faults.TimedOutError("The server gave no answer within the model's timeout_s.")
        for each in causes:
            is_untrusted = isinstance(each, ssl.SSLCertVerificationError)
            if is_untrusted or getattr(each, "reason", None) == "WRONG_VERSION_NUMBER":
                return faults.MisconfiguredError(f"TLS with the server failed: {each}")
        said = next(filter(None, map(str, causes[1:])), error)
        return faults.FaultError(f"The connection to the server failed: {self._quoted(said)}")

    def _quoted(self, said: Any) -> str:
        if isinstance(said, dict):
            said = said.get("message") or said.get("detail") or said
        text = " ".join(str(said).split())
        text = text.replace(self._key, "[the key]") if self._key else text
        return text[:_MOST_QUOTED].rstrip(".") + "."


class _Reading:
    """What a reply has said so far, besides its text."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.refusal, self.usage = "", _Usage()

    def add(self, reply: _Reply) -> str:
        """Returns the new text."""
        self.usage = reply.usage or self.usage
        if not reply.choices:
            return ""
        choice = reply.choices[0]
        said = choice.delta or choice.message or _Said(choice.text)
        self.reason = choice.finish_reason or self.reason
        self.refusal += said.refusal or ""
        if isinstance(said.content, list):
            return "".join(part.text for part in said.content if part.type == "text")
        return said.content or ""
