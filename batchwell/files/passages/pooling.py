"""--pool mean: one vector for each document, from those of its passages."""

from typing import Any

import numpy as np

from batchwell.data.batches import Indices
from batchwell.errors import BatchwellError, InputError
from batchwell.files.input.section import Section
from batchwell.partial import PartialResult

# Wide enough for a unit vector that has been rounded to float16.
_UNIT_WITHIN = 2e-3


def pooled(section: Section, result: PartialResult) -> tuple[Section, PartialResult]:
    """The two as they would be if each document had been sent whole."""
    sent, owners = np.unique(section.sent, return_inverse=True)
    errors: dict[int, BatchwellError] = {}
    for at in sorted(result.errors):
        errors.setdefault(int(owners[at]), result.errors[at])
    answered = owners[result.rows]
    rows, firsts = np.unique(answered, return_index=True)
    is_whole = ~np.isin(rows, list(errors))
    means: Any = _means(_vectors(result.outputs), firsts)[is_whole] if len(rows) else []
    truncated = sorted(set(owners[result.truncated].tolist()) - errors.keys())
    return section._replace(sent=sent), PartialResult(means, rows[is_whole], errors, truncated)


def _vectors(outputs: Any) -> np.ndarray:
    if isinstance(outputs, np.ndarray) and outputs.ndim == 2 and outputs.dtype.kind == "f":
        return outputs
    raise InputError(
        "--pool mean takes one vector of floats for each passage, and the model gives something "
        "else. Leave out --pool, or the --param that changes the model's output."
    )


def _means(vectors: np.ndarray, firsts: Indices) -> np.ndarray:
    exact, counts = vectors.astype(np.float64), np.diff(firsts, append=len(vectors))
    means = np.add.reduceat(exact, firsts) / counts[:, None]
    is_unit = abs(np.linalg.norm(exact, axis=1) - 1) < _UNIT_WITHIN
    lengths = np.linalg.norm(means, axis=1)
    is_scaled = np.logical_and.reduceat(is_unit, firsts) & (counts > 1) & (lengths > 0)
    means[is_scaled] /= lengths[is_scaled, None]
    return means.astype(vectors.dtype)
