"""Columns as the cells of a CSV file."""

import json

import pyarrow as pa
import pyarrow.compute as pc

from batchwell.files.arrow import cells, json_text, mending

# A spreadsheet may drop spaces before the sign, and takes the full-width signs as well.
_FORMULA = r"^([\t\r]|[\s\x{3000}\x{a0}]*[-=+@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
_NUMBER = r"^[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?$|^-(inf|Infinity)$"


def of(column: pa.Array, on_loss: json_text.OnLoss) -> pa.Array:
    """Texts and numbers as they are, and anything else as its JSON without the outer quotes."""
    if cells.is_text(column.type) or cells.is_number(column.type):
        return column.cast(pa.float32()) if column.type == pa.float16() else column
    texts = json_text.of(column, None if column.type == cells.NUMBERS else on_loss)
    if column.type.num_fields:
        return texts
    unquoted = [
        mending.value(json.loads(text)) if text and text[0] == '"' else text
        for text in texts.to_pylist()
    ]
    return pa.array(unquoted, pa.string())


def escape_formulas(column: pa.Array) -> pa.Array:
    """Put an apostrophe before each text that a spreadsheet would run as a formula.

    If there is none, this returns the very column that it was given.
    """
    if not cells.is_text(column.type):
        return column
    if not (is_formula := _is_formula(column)).true_count:
        return column
    return pc.if_else(is_formula, json_text.joined("'", column), column)


def may_be_escaped(texts: pa.Array) -> pa.Array:
    """Whether `escape_formulas` may have made each text from another."""
    after_first = pc.utf8_slice_codeunits(texts, 1)
    return pc.and_(pc.starts_with(texts, "'"), _is_formula(after_first)).fill_null(False)


def _is_formula(column: pa.Array) -> pa.Array:
    return pc.and_not(
        pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER)
    )
