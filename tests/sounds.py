"""Recordings for tests, and ways to write them in other formats."""

import io
import re
from pathlib import Path

import av
import numpy as np

FOLDER = Path(__file__).with_name("recordings")
RATE = 16000


def recording(name):
    return (FOLDER / f"{name}.opus").read_bytes()


def samples(data):
    """Mono, at Whisper's rate."""
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(io.BytesIO(data)) as file:
        frames = [each for frame in file.decode(audio=0) for each in resampler.resample(frame)]
    return np.concatenate([each.to_ndarray()[0] for each in frames + resampler.resample(None)])


def encoded(sound, format="wav", codec="pcm_s16le", rate=RATE, layout="mono", video_s=0, **options):
    """`sound` is mono, or has a row for each channel of `layout`. With None there is no sound."""
    with av.open(written := io.BytesIO(), "w", format, options) as file:
        if video_s:
            video = file.add_stream("libvpx" if format == "webm" else "mpeg4", 5)
            video.width = video.height = 32
        if sound is not None:
            stream = file.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        file.start_encoding()
        if sound is not None and sound.size:
            planes = np.ascontiguousarray(np.atleast_2d(sound), np.float32)
            frame = av.AudioFrame.from_ndarray(planes, "fltp", layout if sound.ndim > 1 else "mono")
            frame.sample_rate, frame.pts = RATE, 0
            file.mux(stream.encode(frame) + stream.encode(None))
        if video_s:
            for _ in range(5 * video_s):
                file.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
            file.mux(video.encode(None))
    return written.getvalue()


def words(text):
    return re.findall(r"\w+", text.lower())
