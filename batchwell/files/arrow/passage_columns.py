"""The columns that --split adds. `document[start:end]` is the passage, counted in characters."""

import pyarrow as pa

PASSAGE = "passage"
"""Null in the one row of a document that is empty or cannot be read, as are its offsets."""
INDEX = "passage_index"
"""From 0 in each document."""
START = "passage_start"
END = "passage_end"

SCHEMA = pa.schema({PASSAGE: pa.string(), INDEX: pa.int64(), START: pa.int64(), END: pa.int64()})
