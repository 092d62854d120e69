"""Puts the windows of several recordings through Whisper in batches, and gathers their words."""

import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from batchwell.kinds.audio import windows
from batchwell.kinds.audio.recording import Recording, Samples
from batchwell.kinds.audio.runtimes import Steps
from batchwell.kinds.audio.whisper import Decoded, Guess, Whisper
from batchwell.kinds.audio.windows import RATE
from batchwell.system import progress

# Whisper's own rule for a window with no speech: it says so, and is unsure of its words.
_NO_SPEECH, _UNSURE = 0.6, -1.0
# It is sure of the few words that end many videos, such as "Thank you for watching!".
_STOCK_PHRASE_TOKENS = 8
_CLEAR = 0.6
# More than speech takes in any script, so a window that goes on is repeating itself.
_TOKENS_AT_LEAST, _TOKENS_PER_S = 32, 48
_SHORTEST_HALVED_S = 8
_REPEATS = re.compile(r"(.+?)\1{3,}.*", re.DOTALL)
_WITHOUT_SPACES = {"zh", "yue", "ja", "th", "lo", "my", "km", "bo"}


class Figures(NamedTuple):
    """How a window was decoded, as OpenAI's Whisper reports it in each of the window's segments."""

    seek: int
    """Where the window starts, in hundredths of a second."""
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    temperature: float = 0.0


class Segment(NamedTuple):
    start: float
    end: float
    text: str
    tokens: list[int]
    language: str | None
    figures: Figures


@dataclass
class Transcript:
    language: str | None
    segments: list[Segment] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def text(self) -> str:
        space = "" if self.language in _WITHOUT_SPACES else " "
        return space.join(segment.text for segment in self.segments)


class _Window(NamedTuple):
    transcript: Transcript
    start: int
    samples: Samples
    language: str | None = None

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    def part(self, first: int, end: int | None = None) -> "_Window":
        return self._replace(start=self.start + first, samples=self.samples[first:end])


@dataclass
class Transcription:
    whisper: Whisper
    encode: Callable[[list[Samples]], Steps]
    window_samples: int
    at_once: int
    is_timed: bool

    def run(self, recordings: list[Recording], language: str | None) -> list[Transcript]:
        """Only one batch of windows is decoded and held at a time."""
        transcripts = [Transcript(language) for _ in recordings]
        fresh = chain.from_iterable(map(self._windows, recordings, transcripts))
        again: deque[_Window] = deque()
        while True:
            batch = [again.popleft() for _ in range(min(len(again), self.at_once))]
            batch += islice(fresh, self.at_once - len(batch))
            if not batch:
                break
            again += (each for each in self._decode(batch) if not windows.is_silent(each.samples))
        for transcript in transcripts:
            transcript.segments.sort(key=lambda segment: segment.start)
            if transcript.segments and not transcript.language:  # No window was clear.
                transcript.language = transcript.segments[0].language
        return transcripts

    def _windows(self, recording: Recording, transcript: Transcript) -> Iterator[_Window]:
        for start, samples in windows.cut(recording.blocks(RATE), self.window_samples):
            progress.report()
            transcript.seconds = (start + len(samples)) / RATE
            if not windows.is_silent(samples):
                yield _Window(transcript, start, samples)

    def _decode(self, batch: list[_Window]) -> Iterator[_Window]:
        """Add their words to their transcripts. Yields the parts that must be decoded again."""
        steps = self.encode([window.samples for window in batch])
        guesses = self.whisper.listen(steps, len(batch))
        languages = list(map(_language, batch, guesses))
        most = [_TOKENS_AT_LEAST + int(_TOKENS_PER_S * window.seconds) for window in batch]
        found = self.whisper.decode(steps, languages, most, self.is_timed)
        for window, language, guess, decoded in zip(batch, languages, guesses, found, strict=True):
            if not _is_invented(guess, decoded):
                yield from self._take(window._replace(language=language), guess, decoded)

    def _take(self, window: _Window, guess: Guess, decoded: Decoded) -> Iterator[_Window]:
        length, offset = len(window.samples), window.start / RATE
        # It is in a loop, or has more to say than the decoder holds. Shorter windows mend both.
        if not decoded.has_ended and window.seconds > _SHORTEST_HALVED_S:
            middle = windows.quietest(window.samples, length // 3, length * 2 // 3)
            yield from (window.part(0, middle), window.part(middle))
            return
        found = list(self.whisper.segments(decoded.tokens, window.seconds))
        whole = " ".join(text for _, _, text, _ in found).encode()
        ratio = len(whole) / len(zlib.compress(whole))
        figures = Figures(round(offset * 100), decoded.mean_log_probability, ratio, guess.no_speech)
        for start, end, text, tokens in found:
            text = text if decoded.has_ended else _REPEATS.sub(r"\1", text).strip()
            times = round(offset + start, 2), round(offset + end, 2)
            segment = Segment(*times, text, tokens, window.language, figures)
            window.transcript.segments.append(segment)
        if left_off := self.whisper.left_off(decoded.tokens):
            yield window.part(round(left_off * RATE))


def _language(window: _Window, guess: Guess) -> str:
    """A recording's first clear window decides, whichever batch each window falls in."""
    if window.language:
        return window.language
    if not window.transcript.language and guess.probability * (1 - guess.no_speech) > _CLEAR:
        window.transcript.language = guess.language
    return window.transcript.language or guess.language


def _is_invented(guess: Guess, decoded: Decoded) -> bool:
    is_unsure = decoded.mean_log_probability < _UNSURE
    is_suspect = is_unsure or len(decoded.tokens) <= _STOCK_PHRASE_TOKENS or not decoded.has_ended
    return guess.no_speech > _NO_SPEECH and is_suspect
