"""python -m benchmarks.speech: `transcribe` against transformers' pipeline and faster-whisper.

All start from the files' bytes, and decode greedily at fp32 on the CPU, with the language detected.
It needs `pip install faster-whisper`.
"""

import argparse
import io
import os
import re
import statistics
import tempfile
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import faster_whisper
import numpy as np
import torch
import transformers

from batchwell.weights import sources
from benchmarks import bench

_STORY = Path(__file__).parents[1] / "tests/recordings/story"
_RATE = 16000
_BATCH_SIZES = (1, 4, 16)
_CLIPS_PER_STORY = 6

Way = Callable[[list[bytes]], list[str]]


def _transformers(folder: Path, is_long: bool) -> dict[str, Way]:
    pipeline = transformers.pipeline(
        "automatic-speech-recognition", str(folder), dtype="float32", device="cpu"
    )

    def run(rows: list[bytes], **options: Any) -> list[str]:
        found = pipeline(list(map(_samples, rows)), generate_kwargs={"num_beams": 1}, **options)
        return [each["text"] for each in found]

    if not is_long:
        return {f"batch {size}": partial(run, batch_size=size) for size in _BATCH_SIZES}
    return {"sequential": partial(run, return_timestamps=True)} | {
        f"chunks, batch {size}": partial(run, chunk_length_s=30, batch_size=size)
        for size in _BATCH_SIZES[1:]
    }


def _faster_whisper(folder: str, is_long: bool) -> dict[str, Way]:
    model = faster_whisper.WhisperModel(
        folder, "cpu", compute_type="float32", cpu_threads=torch.get_num_threads()
    )

    def run(peer: Any, rows: list[bytes], **options: Any) -> list[str]:
        found = (peer.transcribe(_samples(r), beam_size=1, temperature=0, **options) for r in rows)
        return ["".join(segment.text for segment in segments) for segments, _ in found]

    ways: dict[str, Way] = {"sequential": partial(run, model, without_timestamps=not is_long)}
    if is_long:  # It batches only the windows of one recording.
        ways["batched"] = partial(
            run, faster_whisper.BatchedInferencePipeline(model), batch_size=16
        )
    return ways


def measure(
    name: str, rows: list[bytes], spoken: str, ways: dict[str, Way], rounds: int
) -> bench.Lines:
    heard: dict[str, str] = {}

    def run(way: str) -> None:
        heard[way] = " ".join(ways[way](rows))

    seconds = bench.race({way: partial(run, way) for way in ways}, rounds)
    length = sum(len(_samples(row)) for row in rows) / _RATE

    def detail(way: str) -> str:
        speed = length / statistics.median(seconds[way])
        return f"{speed:.0f}x real time, {_word_errors(spoken, heard[way]):.1%} of words wrong"

    yield f"{name}, {length:.0f} s: Batchwell", "", "", detail("Batchwell")
    library = [way for way in ways if way.startswith("transformers")]
    best = min(library, key=lambda way: statistics.median(seconds[way]))
    for way in [best, *(way for way in ways if way.startswith("faster-whisper"))]:
        yield (
            f"Against {way}",
            bench.ratio(seconds[way], seconds["Batchwell"]),
            ">= 1x",
            detail(way),
        )


def _samples(row: bytes) -> Any:
    return faster_whisper.decode_audio(io.BytesIO(row))


def _wav(samples: Any) -> bytes:
    with wave.open(written := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes((samples * (2**15 - 1)).astype("<i2").tobytes())
    return written.getvalue()


def _word_errors(spoken: str, heard: str) -> float:
    """The edit distance in words, for each word that was spoken."""
    truth, found = (re.findall(r"\w+", text.lower()) for text in (spoken, heard))
    above = list(range(len(found) + 1))
    for word in truth:
        row = [above[0] + 1]
        for at, other in enumerate(found):
            row.append(min(row[at] + 1, above[at + 1] + 1, above[at] + (word != other)))
        above = row
    return above[-1] / len(truth)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech")
    parser.add_argument("--source", default="openai/whisper-tiny")
    parser.add_argument("--repeats", type=int, default=1, help="of a story of 73 s")
    parser.add_argument("--rounds", type=int, default=1)
    asked = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    transformers.logging.set_verbosity_error()
    folder = sources.fetch(asked.source, Path())
    sound = np.tile(_samples(_STORY.with_suffix(".opus").read_bytes()), asked.repeats)
    spoken = _STORY.with_suffix(".txt").read_text() * asked.repeats
    clips = list(map(_wav, np.array_split(sound, _CLIPS_PER_STORY * asked.repeats)))
    config = f'kind = "transcribe"\nsource = "{folder}"\nprecision = "fp32"'
    lines: list[tuple[str, ...]] = []
    with (
        tempfile.TemporaryDirectory(prefix="batchwell-") as converted,
        bench.serving(config) as service,
    ):
        kept = ["tokenizer.json", "preprocessor_config.json"]
        converter = ctranslate2.converters.TransformersConverter(str(folder), copy_files=kept)
        converter.convert(converted, force=True)
        for name, rows in {f"{len(clips)} clips": clips, "One recording": [_wav(sound)]}.items():
            ways: dict[str, Way] = {"Batchwell": service.client.infer}
            for peer, its in {
                "transformers": _transformers(folder, is_long=len(rows) == 1),
                "faster-whisper": _faster_whisper(converted, is_long=len(rows) == 1),
            }.items():
                next(iter(its.values()))(clips[:1])  # To warm it up.
                ways |= {f"{peer}, {way}": run for way, run in its.items()}
            lines += measure(name, rows, spoken, ways, asked.rounds)
    bench.print_table(lines)


if __name__ == "__main__":
    main()
