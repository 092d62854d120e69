"""A whole file as one row: its text if its name says that it has any, and otherwise its bytes."""

import errno
import io
from pathlib import PurePosixPath

from batchwell.data import recordings
from batchwell.errors import InputError, LimitError, StorageError
from batchwell.storage import text
from batchwell.storage.places import Place

MAX_BYTES = 2**28
# An hour's WAV has 635 MB. Unlike a text or an image, it is never decoded whole.
MAX_RECORDING_BYTES = 3 * 2**29
TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst", ".html", ".htm", ".xml", ".json", ".csv", ".py"}

_LASTING = (FileNotFoundError, PermissionError, ValueError)
_BAD_NAME = (errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)


def encoding_of(name: str, asked: str | None) -> str | None:
    return (asked or "auto") if PurePosixPath(name).suffix.lower() in TEXT_SUFFIXES else None


def read(place: Place, encoding: str | None) -> str | bytes:
    """An `InputError` fails only this row. A `StorageError` may be temporary, and stops the job."""
    try:
        info = place.info()
        if info is None or info["type"] != "file":
            raise InputError(f"There is no file {place}.")
        is_recording = PurePosixPath(place.path).suffix.lower() in recordings.SUFFIXES
        if (info["size"] or 0) > (most := MAX_RECORDING_BYTES if is_recording else MAX_BYTES):
            raise LimitError(f"{place} has {info['size']:,} bytes, and a row may have {most:,}.")
        data = place.read()
    except StorageError as error:
        cause = error.__cause__
        if isinstance(cause, _LASTING) or getattr(cause, "errno", None) in _BAD_NAME:
            raise InputError(str(error)) from None
        raise
    if encoding is None:
        return data
    try:
        named = None if encoding == "auto" else encoding
        blocks = text.decode(io.BytesIO(data), named, note=lambda _: None)
        return "".join(blocks).replace("\r\n", "\n").encode().decode()
    except UnicodeError:
        raise InputError(f"{place} has bytes that are not text. Give its --encoding.") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
