"""pandas' periods and intervals as plain Arrow values. pandas itself may not be installed."""

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchwell.errors import InputError

PERIOD, INTERVAL = "pandas.period", "pandas.interval"

# NumPy counts these from 1970 as pandas does. Before 2.2, pandas had other letters for most.
_UNITS = {"A": "Y", "H": "h", "min": "m", "T": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}
_UNITS |= {unit: unit for unit in ("Y", "M", "D", "h", "s", "ms", "us", "ns")}
_WEEKDAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]


def plain(storage: pa.Array, column: str, kind: str, details: bytes) -> pa.Array:
    """A period becomes the text that pandas prints, and an interval gains `closed`."""
    with suppress(ValueError, TypeError, KeyError, pa.ArrowException):
        found, is_null = json.loads(details), storage.is_null()
        if kind == PERIOD:
            texts = _period_texts(storage.fill_null(0).to_numpy(), found["freq"])
            return pa.array(texts, pa.string(), mask=is_null.to_numpy(zero_copy_only=False))
        parts = [*storage.flatten(), pa.repeat(str(found["closed"]), len(storage))]
        return pa.StructArray.from_arrays(parts, ["left", "right", "closed"], mask=is_null)
    raise InputError(
        f"its column {column!r} is a {kind} that cannot be read: {details[:100]!r}. Save that as "
        "text, or leave it out with --keep and --column."
    )


def _period_texts(ordinals: NDArray[Any], frequency: str) -> list[str]:
    unit, _, anchor = re.sub(r"^\d+", "", frequency).partition("-")
    if unit == "Q":
        return [f"{1970 + each // 4}Q{each % 4 + 1}" for each in ordinals.tolist()]
    if unit == "W":  # Week 0 ends on the anchor's day in the week from Sunday, 1969-12-28.
        ends = ordinals * 7 + _WEEKDAYS.index(anchor) - 4
        return list(map("{}/{}".format, _texts(ends - 6, "D"), _texts(ends, "D")))
    if unit == "B":
        return _texts(np.busday_offset(np.zeros(1, "datetime64[D]"), ordinals), "D")
    return _texts(ordinals * 60, "m") if _UNITS[unit] == "h" else _texts(ordinals, _UNITS[unit])


def _texts(counts: NDArray[Any], unit: str) -> list[str]:
    times = np.datetime_as_string(counts.astype(f"datetime64[{unit}]"))
    return [each.replace("T", " ") for each in times.tolist()]
