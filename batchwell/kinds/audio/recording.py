"""Checks that a recording is whole, and decodes it as a stream of mono samples."""

import io
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.data.recordings import FORMATS
from batchwell.errors import InputError
from batchwell.kinds.audio import headers
from batchwell.kinds.kind import extra

av = extra("av", "audio")

Samples = NDArray[np.float32]

MAX_HOURS = 24

_OPTIONS = {"format_whitelist": ",".join(FORMATS), "protocol_whitelist": "none"}
# How much sound may be missing. In a video's container, streams have pauses and uneven ends.
_SLACK_S, _VIDEO_SLACK_S = 0.1, 0.5
_VIDEO_FORMATS = {"mov", "matroska", "asf", "avi", "flv", "mpeg", "mpegts"}
# In these, a still screen or a muted microphone leaves a gap in time, but skips no bytes.
_PAUSING_FORMATS, _MOST_HEADER_BYTES = {"mov", "matroska"}, 128
_TAGS, _MOST_PADDING_BYTES = (b"TAG", b"LYRICS"), 4096
# In a pause, a phone writes AMR frames of 20 ms that hold no speech, and FFmpeg refuses them.
_AMR_PAUSE_BYTES, _AMR_FRAMES_PER_S = 6, 50


class Recording:
    """It holds only the file's bytes. They are checked at once, as far as can be without decoding.

    FFmpeg passes over most damage in silence, as a player should.
    """

    def __init__(self, row: Any) -> None:
        data = row.get("bytes") if isinstance(row, dict) else row  # The hub's data sets use dicts.
        if not isinstance(data, bytes):
            raise InputError(f"it takes a recording's bytes, not {type(row).__name__}.")
        if not data:
            raise InputError("the file is empty.")
        self._data = data
        with _opened(data) as (file, sound):
            format = file.format.name.partition(",")[0]
            spans, self.seconds = _spans(file, sound)
        if self.seconds > MAX_HOURS * 3600:
            raise InputError(f"the recording is longer than {MAX_HOURS} hours. Split it.")
        slack = _VIDEO_SLACK_S if format in _VIDEO_FORMATS else _SLACK_S
        starts, ends, first_bytes, end_bytes = spans.T
        ends = np.maximum.accumulate(ends)
        is_gap = starts[1:] - ends[:-1] > slack
        if format in _PAUSING_FORMATS:
            resumed = np.minimum.accumulate(first_bytes[::-1])[::-1]
            is_gap &= resumed[1:] - np.maximum.accumulate(end_bytes)[:-1] > _MOST_HEADER_BYTES
        for at in np.flatnonzero(is_gap):
            raise InputError(
                f"the recording is damaged: nothing can be read from {ends[at]:.1f} s to "
                f"{starts[at + 1]:.1f} s."
            )
        end = ends.max(initial=0)
        if end + slack < (stated := _stated_seconds(data, format)):
            raise InputError(
                f"the recording is truncated or damaged: it has {end:.1f} s of its {stated:.1f} s."
            )
        if headers.breaks_off(data):
            raise InputError(f"the recording is truncated: it breaks off after {end:.1f} s.")

    def blocks(self, rate: int) -> Iterator[Samples]:
        """About a second at a time. The rate and the channels may change within a file."""
        with _opened(self._data) as (file, sound):
            for _, frames in groupby(_frames(self._data, file, sound), _form):
                resampler = av.AudioResampler("flt", rate=rate, frame_size=rate)
                for frame in chain(frames, [None]):
                    yield from map(_mono, resampler.resample(frame))


@contextmanager
def _opened(data: bytes, may_seek: bool = True) -> Iterator[tuple[Any, Any]]:
    """The container, and its main stream of sound."""
    reader: Any = io.BytesIO(data) if may_seek else SimpleNamespace(read=io.BytesIO(data).read)
    options = _OPTIONS | {"ignore_length": str(int(headers.runs_on(data)))}
    try:
        file = av.open(reader, "r", container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise InputError(
            "it is damaged or truncated, or is not a recording such as WAV, FLAC, MP3, M4A, Ogg or "
            "a video."
        ) from None
    with file:
        if not file.streams.audio:
            raise InputError("the file has no sound track.")
        sound: Any = file.streams.best("audio") or file.streams.audio[0]
        if sound.codec_context is None:
            raise InputError("the recording has a codec that FFmpeg cannot decode.")
        try:
            yield file, sound
        except av.FFmpegError as error:
            raise InputError(
                f"the recording is damaged, or cannot be read: {error.strerror}."
            ) from None


def _spans(file: Any, sound: Any) -> tuple[NDArray[np.float64], float]:
    """Each packet's start and end in seconds and in bytes, by time; and the seconds of sound."""
    times, seconds = array("d"), 0.0
    for packet in file.demux():
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            unit = float(packet.time_base)
            length, place = (packet.duration or 0) * unit, packet.pos or 0
            times.extend((start * unit, start * unit + length, place, place + packet.size))
            seconds += length * (packet.stream is sound)
    spans = np.reshape(times, (-1, 4))
    return spans[spans[:, 0].argsort()], seconds


def _stated_seconds(data: bytes, format: str) -> float:
    """The length in the file's header, or 0. If FFmpeg can seek, it guesses one from the size."""
    if format in ("wav", "w64", "mpeg", "mpegts"):
        return 0
    with _opened(data, may_seek=format in ("mov", "mp3", "caf")) as (file, sound):
        if format == "mp3":
            return headers.mp3_seconds(data, next(file.demux(sound)).pos or 0, sound.rate)
        if sound.duration is None:
            return (file.duration or 0) / av.time_base
        return float(sound.duration * sound.time_base)


def _frames(data: bytes, file: Any, sound: Any) -> Iterator[Any]:
    sound.codec_context.options = {"err_detect": "crccheck+explode"}
    seconds = 0.0
    # An Ogg may have empty packets, which the decoder refuses. None flushes it.
    for packet in chain((each for each in file.demux(sound) if each.size), [None]):
        try:
            frames = _decoded(packet, sound)
        except av.InvalidDataError:
            if packet and file.format.name == "mp3" and _is_tag_or_padding(packet, data):
                continue
            raise InputError(f"the recording is damaged or truncated at {seconds:.1f} s.") from None
        for frame in frames:
            seconds += frame.samples / frame.sample_rate
            frame.pts = None
            yield frame


def _decoded(packet: Any, sound: Any) -> list[Any]:
    if packet and packet.size <= _AMR_PAUSE_BYTES and sound.codec.name.startswith("amr"):
        silence = np.zeros((1, sound.rate // _AMR_FRAMES_PER_S), np.float32)
        frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
        frame.sample_rate = sound.rate
        return [frame]
    return sound.decode(packet)


def _is_tag_or_padding(packet: Any, data: bytes) -> bool:
    """They follow an MP3's sound, and lie between files that were joined."""
    start = packet.pos or 0
    return (
        len(data) - start <= _MOST_PADDING_BYTES
        or any(tag in bytes(packet) for tag in _TAGS)
        or headers.is_in_tag(data, start, start + packet.size)
    )


def _form(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _mono(frame: Any) -> Samples:
    """The channels' mean. FFmpeg's own mix leaves out some, and refuses those with no names."""
    channels = frame.to_ndarray().reshape(frame.samples, -1).T.copy()
    if not np.isfinite(channels).all():
        raise InputError("the recording is damaged: it has samples that are not finite.")
    mean = channels.mean(0)
    # A channel that was wired the wrong way round cancels the other.
    return channels[0] if np.abs(mean).sum() < np.abs(channels[0]).sum() / 10 else mean
