"""The columns that --split adds. `document[start:end]` is the passage, counted in characters."""

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import columns

PASSAGE = "passage"
"""Null in the one row of a document that is empty or cannot be read, as are its offsets."""
INDEX = "passage_index"
"""From 0 in each document."""
START = "passage_start"
END = "passage_end"

SCHEMA = pa.schema({PASSAGE: pa.string(), INDEX: pa.int64(), START: pa.int64(), END: pa.int64()})


def require_free(kept: list[str]) -> list[str]:
    """Raises if one of the input's columns has the name of one that passages have."""
    for name in kept:
        if columns.key(name) in SCHEMA.names:
            raise InputError(
                f"The input has a column {name!r}, and --split adds one of that name. Rename it, "
                "or name the others with --keep."
            )
    return kept
