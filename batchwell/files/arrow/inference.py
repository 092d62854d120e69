"""Whether every cell of a column of text is a number or a boolean, so that a type loses nothing."""

import pyarrow as pa
import pyarrow.compute as pc

from batchwell.files.arrow import casting, cells, parsing

_INTEGER = r"0|-?[1-9]\d*"
_SHORT_INTEGER = r"0|-?[1-9]\d{0,14}"
# As programs print them. With neither a point nor a sign in it, as in 1e5, it may well be a code.
_EXPONENT = r"-?\d((\.\d+)?[eE][-+]|\.\d+[eE])\d+"
_FLOAT = rf"{_SHORT_INTEGER}|-?(0|[1-9]\d*)?\.\d+|{_EXPONENT}|nan|NaN|-?(inf|Inf|Infinity)"
_FORMS = {
    pa.bool_(): "true|false|True|False|TRUE|FALSE",
    pa.int64(): _INTEGER,
    pa.float64(): _FLOAT,
}
_LIKE_A_NUMBER = r"[-+]?[\d.,]*\d([eE][-+]?\d+)?"


class Inference:
    """Of one column, which it sees a piece at a time."""

    def __init__(self) -> None:
        self._kinds = list(_FORMS)
        self._decimals: set[int] = set()
        self._padded: str | None = None
        self._odd: str | None = None
        self._has_text = self._has_numbers = False
        self.has_gaps = False

    @property
    def kind(self) -> pa.DataType | None:
        """None if it has no text, and so has its type already."""
        if not self._has_text:
            return None
        fits = [kind for kind in self._kinds if self._has_numbers or kind == pa.bool_()]
        return fits[0] if fits else pa.string()

    @property
    def obstacle(self) -> str | None:
        """The cell that keeps a column with numbers in it from being one of numbers."""
        return self._odd if self._has_numbers else None

    def see(self, column: pa.ChunkedArray) -> None:
        if not cells.is_text(column.type):
            self.has_gaps |= column.null_count > 0
            if not (casting.is_missing(column) or cells.is_number(cells.stored(column.type))):
                self._kinds = [kind for kind in self._kinds if kind == column.type]
        elif self._kinds or not self._has_text:
            texts = parsing.trimmed(cells.plain(column)).drop_null()
            self.has_gaps |= len(texts) < len(column)
            if len(texts):
                self._see(texts)

    def _see(self, texts: pa.Array) -> None:
        self._has_text = True
        if not parsing.matches(texts, _SHORT_INTEGER).false_count:
            self._has_numbers = True
            self._kinds = [kind for kind in self._kinds if kind != pa.bool_()]
            return
        self._has_numbers = (
            self._has_numbers or parsing.matches(texts, _LIKE_A_NUMBER).true_count > 0
        )
        for kind in list(self._kinds):
            if (odd := self._misfit(texts, kind)) is not None:
                self._kinds.remove(kind)
                self._odd = None if self._kinds else odd

    def _misfit(self, texts: pa.Array, kind: pa.DataType) -> str | None:
        if (odd := _first(texts, pc.invert(parsing.matches(texts, _FORMS[kind])))) is not None:
            return odd
        for at in parsing.parse(texts, kind)[1]:
            return texts[at].as_py()
        return self._version(texts) if kind == pa.float64() else None

    def _version(self, texts: pa.Array) -> str | None:
        """The last zero of 9.50 among prices is padding, but not that of 3.10 beside 3.9."""
        fractions = texts.filter(parsing.matches(texts, r"-?\d*\.\d+"))
        decimals = pc.subtract(pc.binary_length(fractions), pc.find_substring(fractions, "."))
        self._decimals.update(pc.unique(decimals).to_pylist())
        self._padded = self._padded or _first(fractions, parsing.matches(fractions, r".*\.\d+0"))
        return self._padded if len(self._decimals) > 1 else None


def is_numeric(texts: pa.ChunkedArray) -> bool:
    (found := Inference()).see(texts)
    return found.kind is not None and cells.is_number(found.kind)


def _first(texts: pa.Array, is_wanted: pa.Array) -> str | None:
    return texts[pc.index(is_wanted, True).as_py()].as_py() if is_wanted.true_count else None
