"""kind = "transcribe": a recording in and its words out, by Whisper."""

import io
import math
import wave
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from batchwell.kinds.accel import linears, transfers
from batchwell.kinds.audio.recording import Recording, Samples
from batchwell.kinds.audio.runtimes import Lean, Runtime, Steps, Stock
from batchwell.kinds.audio.transcripts import Transcript, Transcription
from batchwell.kinds.audio.whisper import Whisper
from batchwell.kinds.audio.windows import RATE
from batchwell.kinds.autotune import precision
from batchwell.kinds.autotune.tuning import STOCK, Trial, Tuned
from batchwell.kinds.hf import pretrained

# How many tokens of a micro-batch's budget a window counts as: the encoder's positions.
_COST = 1500
_WINDOWS_AT_ONCE = {"cpu": 16, "cuda": 32}


class TranscribeParams(msgspec.Struct, frozen=True):
    language: str | None = None
    segments: bool = False
    verbose: bool = False


class Transcriber(Tuned[TranscribeParams]):
    Params = TranscribeParams
    is_unpadded = True

    def load(self, device: str) -> None:
        (folder,), self._device = self.fetch(), torch.device(device)
        model = pretrained.model("WhisperForConditionalGeneration", folder, self.settings)
        self._extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
        self._whisper = Whisper(model, pretrained.Tokenizer(folder, self.settings, model).wrapper)
        self.check_params()
        sweep = (np.sin(np.linspace(0, 100, RATE) ** 2) / 2).astype(np.float32)
        self.example = _wav(sweep)
        trial = Trial(
            partial(self._runtimes, model),
            partial(self._probe, sweep),
            precision.LOGITS,
            on_host=lambda: partial(Stock, model),
        )
        self._runtime = self._tune(model, trial)
        tokens = self.settings.max_batch_tokens or _WINDOWS_AT_ONCE[self._device.type] * _COST
        self.choice = msgspec.structs.replace(self.choice, batch_tokens=tokens)
        self._at_once = max(tokens // _COST, 1)
        # On a processor, a long recording that overlapped would get only a share of the cores.
        self.overlaps = self._device.type == "cuda" and self.choice.runtime != STOCK

    def check_params(self, **params: Any) -> None:
        self._language(self.params(params))

    def prepare(self, batch: Any, **params: Any) -> list[Recording]:
        return list(map(Recording, pretrained.rows_of(batch, "recordings")))

    def cost(self, row: Recording) -> int:
        return _COST * max(math.ceil(row.seconds / self._extractor.chunk_length), 1)

    def predict(self, batch: list[Recording], **params: Any) -> list[Any]:
        asked, longest = self.params(params), self._extractor.n_samples
        is_timed = asked.segments or asked.verbose

        def run(runtime: Runtime, rows: list[Recording]) -> list[Transcript]:
            encode = partial(self._encode, runtime)
            work = Transcription(self._whisper, encode, longest, self._at_once, is_timed)
            with transfers.running(self._device):
                return work.run(rows, self._language(asked))

        found = [each for part in self._finite_parts(run, self._runtime, batch) for each in part]
        if asked.verbose:
            return list(map(_verbose, found))
        return [_with_segments(each) if asked.segments else each.text for each in found]

    def _language(self, asked: TranscribeParams) -> str | None:
        if asked.language is None:
            return self._whisper.own_language
        return self._whisper.language(asked.language)

    def _runtimes(self, model: Any, name: str) -> dict[str, Any]:
        copy = partial(precision.copy_at, model, name, self._device)
        found = {"lean": lambda: Lean(copy(), linears.Dense), STOCK: lambda: partial(Stock, copy())}
        if self._device.type == "cpu":
            return {"onednn": lambda: Lean(copy(), linears.onednn)} | found
        return found

    def _encode(self, runtime: Runtime, windows: list[Samples]) -> Steps:
        extract = partial(self._extractor, sampling_rate=RATE, device=str(self._device))
        features = [extract(samples, return_tensors="pt").input_features for samples in windows]
        return runtime(torch.cat(features))

    def _probe(self, samples: Samples, runtime: Runtime) -> Tensor:
        with transfers.running(self._device):
            steps = self._encode(runtime, [samples])
            return torch.cat([self._whisper.begin(steps, 1) for _ in range(3)])


def _with_segments(transcript: Transcript) -> dict[str, Any]:
    segments = [
        {"start": each.start, "end": each.end, "text": each.text} for each in transcript.segments
    ]
    return {"text": transcript.text, "language": transcript.language, "segments": segments}


def _verbose(transcript: Transcript) -> dict[str, Any]:
    found = _with_segments(transcript)
    for shown, segment in zip(found["segments"], transcript.segments, strict=True):
        shown.update(tokens=segment.tokens, **segment.figures._asdict())
    name = transcript.language and LANGUAGES[transcript.language]
    return found | {"language_name": name, "duration": transcript.seconds}


def _wav(samples: Samples) -> bytes:
    with wave.open(written := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").tobytes())
    return written.getvalue()
