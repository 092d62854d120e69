"""A model that costs next to nothing. It needs only NumPy, as peers import it too."""

from typing import Any

import numpy as np

BATCH_ROWS = 4096


def cheap_vectors(texts: Any) -> Any:
    lengths = np.fromiter(map(len, texts), np.float32, len(texts))
    return lengths[:, None] * np.arange(1, 9, dtype=np.float32)
