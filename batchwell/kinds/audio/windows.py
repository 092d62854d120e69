"""Cuts a stream of samples into windows, where it is quiet, so that no word is split."""

from collections.abc import Iterable, Iterator

import numpy as np

from batchwell.kinds.audio.recording import Samples

RATE = 16000

_FRAME = RATE // 50
# Longer than the silence inside a word, before a "p" or a "t".
_PAUSE_FRAMES = 15
_SYLLABLE = RATE // 10
_VOICE, _BANDS = slice(15, 365), 5  # From 150 to 3,650 Hz.
# In a band of steady noise, the loudest frame has about twice the power of a quiet one.
_RISE = 3
# About what rounding to 16 bits adds to a band.
_LEAST_POWER = 1e-11


def cut(blocks: Iterable[Samples], longest: int) -> Iterator[tuple[int, Samples]]:
    """Each window with the place of its first sample. Every sample is in exactly one."""
    start, held, count = 0, [], 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count > longest:
            samples = np.concatenate(held)
            end = quietest(samples, longest * 2 // 3, longest)
            yield start, samples[:end]
            start, held, count = start + end, [samples[end:]], count - end
    if count:
        yield start, np.concatenate(held)


def quietest(samples: Samples, first: int, last: int) -> int:
    """The middle of the quietest pause between two places. Of equal ones it is the last."""
    powers = _frames(samples[first:last], _FRAME).var(1)
    pauses = np.convolve(powers, np.hanning(_PAUSE_FRAMES), "valid")
    return first + (len(pauses) - 1 - int(pauses[::-1].argmin()) + _PAUSE_FRAMES // 2) * _FRAME


def is_silent(samples: Samples) -> bool:
    """Whether nothing in a voice's range rises and falls. Whisper makes words of hiss and hum."""
    if not len(frames := _frames(samples, _SYLLABLE)):
        return True
    spectra = np.abs(np.fft.rfft(frames * np.hanning(_SYLLABLE), norm="forward")) ** 2
    bands = spectra[:, _VOICE].reshape(len(frames), _BANDS, -1).sum(2)
    floors = np.quantile(bands, 0.1, axis=0) + bands.mean() / 1000 + _LEAST_POWER
    return not (bands > _RISE * floors).any()


def _frames(samples: Samples, length: int) -> Samples:
    return samples[: len(samples) // length * length].reshape(-1, length)
