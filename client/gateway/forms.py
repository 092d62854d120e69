"""Reads a multipart form as it comes. Its one file is passed on, and its other fields are kept."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

from msgspec import Meta
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from batchwell.api import decoding
from batchwell.api.refusals import Refusal, wrong
from client.gateway import bodies
from client.gateway.routes import Call

T = TypeVar("T")

FileName = Annotated[str, Meta(extra_json_schema={"format": "binary"})]
"""The type of a form's field `file`. The handler is given the name that came with it."""

MAX_OTHER_BYTES = 2**17
"""For all of a form that is not its file's content."""
_MAX_NAME_CHARACTERS = 1024
_BLOCK_BYTES = 2**20


async def read(call: Call, kind: type[T], write: Callable[[bytes], Awaitable[object]]) -> T:
    """`write` gets the file's content, in blocks. The deadline is for the body's next bytes."""
    if call.request.headers.get("content-encoding", "identity").lower() != "identity":
        raise wrong("Content-Encoding", "a form cannot be compressed.", 415)
    media_type, options = parse_options_header(call.request.headers.get("content-type"))
    if media_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise wrong("Content-Type", "it must be multipart/form-data, as `curl -F` sends.")
    try:
        form = _Form(options[b"boundary"])
        async for data in bodies.pieces(call.request):
            call.context.renew_deadline()
            form.feed(data)
            if len(form.content) >= _BLOCK_BYTES:
                await write(form.take_content())
    except FormParserError as error:
        raise wrong("body", f"it is not a multipart form: {error}.") from None
    if not form.has_ended:
        raise wrong("body", "the form ends before its last boundary.")
    asked = decoding.from_texts(form.fields, kind)
    await write(form.take_content())
    return asked


class _Form:
    def __init__(self, boundary: bytes) -> None:
        self.fields: dict[str, Any] = {}
        self.content, self.has_ended = bytearray(), False
        self._other_bytes = 0
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._name = ""
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_value,
                "on_part_data": self._add,
                "on_part_end": self._end_value,
                "on_end": self._end,
            },
        )

    def feed(self, data: bytes) -> None:
        before = len(self.content)
        self._parser.write(data)
        self._other_bytes += len(data) - (len(self.content) - before)
        if self._other_bytes > MAX_OTHER_BYTES:
            raise Refusal(413, f"Apart from `file`, a form may have {MAX_OTHER_BYTES:,} bytes.")

    def take_content(self) -> bytes:
        taken, self.content = bytes(self.content), bytearray()
        return taken

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header, self._value = bytearray(), bytearray()

    def _begin_value(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        self._name = options.get(b"name", b"").decode(errors="replace")
        if not self._name:
            raise wrong("body", "a part of the form has no name.")
        if self._name in self.fields and not self._name.endswith("[]"):
            raise wrong(self._name, "it is given twice.")
        if self._name != "file":
            return
        # Without this, `curl -F file=a.jsonl` would upload those seven characters.
        if b"filename" not in options:
            raise wrong("file", "it must be a file, with a name. With curl, write file=@NAME.")
        self.fields["file"] = name = options[b"filename"].decode(errors="replace")
        if len(name) > _MAX_NAME_CHARACTERS:
            raise wrong("file", f"its name may have {_MAX_NAME_CHARACTERS:,} characters.")

    def _add(self, data: bytes, start: int, end: int) -> None:
        (self.content if self._name == "file" else self._value).extend(data[start:end])

    def _end_value(self) -> None:
        text, self._value = self._value.decode(errors="replace"), bytearray()
        if self._name.endswith("[]"):
            self.fields.setdefault(self._name, []).append(text)
        elif self._name != "file":
            self.fields[self._name] = text

    def _end(self) -> None:
        self.has_ended = True
