"""Which library a table is of. None is imported here: whoever holds a table has done that."""

import sys
from pkgutil import resolve_name
from typing import Any

from batchwell.errors import InputError
from batchwell.files.frames.frame import Frame

_FRAMES = {
    "pandas.DataFrame": "pandas_frame:PandasFrame",
    "polars.DataFrame": "polars_frame:PolarsFrame",
    "pyarrow.Table": "arrow_table:ArrowFrame",
    "pyarrow.RecordBatch": "arrow_table:ArrowFrame",
    "datasets.Dataset": "dataset:DatasetFrame",
}
_SERIES = "Give series.to_frame(), or use client.infer(series)."
_ADVICE = {
    "pandas.Series": _SERIES,
    "polars.Series": _SERIES,
    "polars.LazyFrame": "Give frame.collect().",
    "datasets.DatasetDict": 'Give one of its splits, such as dataset["train"].',
    "datasets.IterableDataset": "Give Dataset.from_list(list(dataset)), or a part of it at a time.",
}


def frame_of(table: Any) -> Frame:
    if name := _entry(table, _FRAMES):
        return resolve_name(f"{__package__}.{name}")(table)
    advice = _entry(table, _ADVICE) or "For files use client.run, and for a batch client.infer."
    raise InputError(
        "map takes a pandas or Polars DataFrame, an Arrow table or a datasets.Dataset, not "
        f"{type(table).__name__}. {advice}"
    )


def is_table(value: Any) -> bool:
    """A Series is not one: it may be a list of paths."""
    return _entry(value, _FRAMES | _ADVICE) not in (None, _SERIES)


def _entry(value: Any, by_class: dict[str, str]) -> str | None:
    for path, entry in by_class.items():
        module, name = path.split(".")
        kind = getattr(sys.modules.get(module), name, None)
        if isinstance(kind, type) and isinstance(value, kind):
            return entry
    return None
