"""The texts on which int8 is calibrated and checked: those in texts.txt, and any of the user's."""

import random
from collections.abc import Callable, Iterator
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from batchwell.errors import ModelLoadError

BUILT_IN = "built-in"

_MOST_OWN_LINES, _MOST_CHARACTERS = 300, 4000
_VARIANTS = 240

_Vary = Callable[[random.Random, list[str]], str]


class Samples(NamedTuple):
    """No line is in two of them, so each step is judged on text that the earlier ones never saw."""

    rounding: list[str]
    """Shows what each layer's inputs are like."""
    choosing: list[str]
    """Decides which layers stay in float."""
    gate: list[str]
    """Decides whether `auto` may take the result."""


def read(calibration: str | None, base: Path) -> Samples:
    lines = files(__package__).joinpath("texts.txt").read_text("utf-8").splitlines()
    own = [] if calibration in (None, BUILT_IN) else _own(base / Path(calibration).expanduser())
    lines = list(dict.fromkeys(lines + own))
    return Samples(
        _varied(lines[::3], _VARIANTS // 2), *(_varied(lines[n::3], _VARIANTS) for n in (1, 2))
    )


def _own(path: Path) -> list[str]:
    """Evenly spaced lines. The file may be a whole corpus, so it is read twice and never held."""
    try:
        step = -(-sum(1 for _ in _lines(path)) // _MOST_OWN_LINES)
        lines = list(islice(_lines(path), 0, None, step or 1))
    except UnicodeDecodeError:
        raise ModelLoadError(f"The calibration sample {path} must be saved as UTF-8.") from None
    except OSError as error:
        raise ModelLoadError(f"Cannot read the calibration sample {path}: {error}") from None
    if not lines:
        raise ModelLoadError(f"The calibration sample {path} is empty. Give it a text a line.")
    return lines


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        yield from filter(None, (line.strip()[:_MOST_CHARACTERS] for line in file))


def _varied(lines: list[str], count: int) -> list[str]:
    """The lines, two long texts, and that many made from the lines. Short texts err the most."""
    draw = random.Random(0)
    long = [" ".join(draw.sample(lines, size)) for size in (8, 24)]
    made = [_WAYS[n % len(_WAYS)](draw, draw.choice(lines).split()) for n in range(count)]
    return [*lines, *long, *made]


def _some(draw: random.Random, words: list[str], most: int) -> list[str]:
    return draw.sample(words, draw.randint(1, min(most, len(words))))


_WAYS: list[_Vary] = [
    lambda draw, words: draw.choice(words),
    lambda draw, words: " ".join(words[: draw.randint(2, 8)]),
    lambda draw, words: " ".join(words[-draw.randint(2, 8) :]),
    lambda draw, words: " ".join(_some(draw, words, 6)),
    lambda draw, words: " ".join(_some(draw, words, 4)).upper() + draw.choice("?!.:"),
    lambda draw, words: " ".join([draw.choice(words)[:8]] * draw.randint(2, 8)),
    lambda draw, words: f"{draw.choice(words)[::-1][:12]} {draw.randrange(10**5)}",
]
