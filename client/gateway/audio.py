"""OpenAI's /v1/audio/transcriptions."""

import html
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from batchwell.api.endpoint import ModelName
from batchwell.api.refusals import FieldNames, wrong
from client.gateway import bodies, forms, openai, replies
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes(openai.routes.title)

_TEXT = "text/plain; charset=utf-8"
_ONLY_THE_DEFAULT = Meta(description="Only the default is supported.")


class TranscriptionForm(msgspec.Struct, forbid_unknown_fields=True):
    file: forms.FileName
    model: ModelName = None
    language: Annotated[str, Meta(description="A code or an English name. Default: detected.")] = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    granularities: list[Literal["segment"]] = field(default=[], name="timestamp_granularities[]")
    chunking_strategy: Literal["auto"] = "auto"
    prompt: Annotated[str, _ONLY_THE_DEFAULT] = ""
    temperature: Annotated[float, _ONLY_THE_DEFAULT] = 0
    stream: Annotated[bool, _ONLY_THE_DEFAULT] = False


class Segment(msgspec.Struct):
    id: int
    start: float
    end: float
    text: str
    tokens: list[int]
    seek: int
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    temperature: float


class Transcription(msgspec.Struct, omit_defaults=True):
    text: str
    task: Literal["transcribe"] | None = None
    language: Annotated[str | None, Meta(description="Its name, or empty for silence.")] = None
    duration: float | None = None
    segments: list[Segment] | None = None


@routes.add(
    "POST",
    "/v1/audio/transcriptions",
    form=TranscriptionForm,
    gives=Transcription,
    other_type="text/plain",
    is_work=True,
)
async def transcribe(call: Call) -> Reply:
    """Write down a recording's words, with a `transcribe` model.

    The formats `text`, `srt` and `vtt` are answered as plain text.
    """
    context, recording = call.context, bytearray()
    context.field_names = FieldNames("file", "file", "language")
    context.require_room(bodies.declared_bytes(call.request))

    async def keep(block: bytes) -> None:
        context.reserve_bytes(len(recording) + len(block))
        recording.extend(block)

    asked = await forms.read(call, TranscriptionForm, keep)
    for name in ("prompt", "temperature", "stream"):
        if getattr(asked, name):
            raise wrong(name, "it is not supported. Leave it out.")
    model = await context.find(asked.model)
    if model.served.kind != "transcribe":
        raise wrong("model", f"{model.name!r} is not of the kind transcribe.")
    is_timed = asked.response_format not in ("json", "text")
    params: dict[str, Any] = {"language": asked.language or None, "segments": is_timed}
    if asked.response_format == "verbose_json":  # An older worker can still give the others.
        params["verbose"] = True
    async with bodies.until_hang_up(call.request, context):
        (output,) = await call.gateway.client.ainfer([bytes(recording)], model.name, params)
    return _reply(output, asked.response_format)


def _reply(output: Any, format: str) -> Reply:
    if format == "json":
        return replies.of(Transcription(output))
    if format == "text":
        return Reply(f"{output}\n".encode(), _TEXT)
    if format == "verbose_json":
        language, seconds = output["language_name"] or "", output["duration"]
        segments = [Segment(id, **each) for id, each in enumerate(output["segments"])]
        return replies.of(Transcription(output["text"], "transcribe", language, seconds, segments))
    return Reply((_srt if format == "srt" else _vtt)(output["segments"]).encode(), _TEXT)


def _srt(segments: list[dict[str, Any]]) -> str:
    return "".join(f"{n}\n{_cue(each, ',', each['text'])}" for n, each in enumerate(segments, 1))


def _vtt(segments: list[dict[str, Any]]) -> str:
    cues = (_cue(each, ".", html.escape(each["text"], quote=False)) for each in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _cue(segment: dict[str, Any], point: str, text: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    # An empty line would end the cue.
    return f"{clock(segment['start'])} --> {clock(segment['end'])}\n{' '.join(text.split())}\n\n"
