"""The class that users extend to serve their own model."""

from abc import ABC
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Predictor(ABC):
    """Holds one model, in a process of its own. `__init__` receives the model's `options`."""

    example: Any = None
    """One valid row. A worker runs it through the model before it reports ready."""

    precision: str | None = None
    """Shown by `batchwell status`."""

    revision: str | None = None
    """Names the weights. A file job resumes only with the revision that it began with."""

    source: Path
    """Before `load`, if the config has a `source`: its folder or file, fetched and unsealed."""

    def load(self, device: str) -> None:  # noqa: B027
        """Load the model onto `device`, "cuda:0" or "cpu". Called once."""

    def predict(self, batch: Any, **params: Any) -> Any:
        """Return one output per row: a list, an array, a tensor or a dict of such columns.

        The batch may hold rows from several callers, in any order. Leave the rows unchanged:
        after an error they are tried again in smaller batches.
        """
        raise NotImplementedError

    async def predict_row(self, row: Any, **params: Any) -> Any:
        """In place of `predict`: return one row's output. Up to `max_batch_rows` run at once.

        They share one event loop, so it must await anything slow, and never block.
        """
        raise NotImplementedError

    def stream(self, batch: Any, **params: Any) -> Iterator[tuple[int, Any]]:
        """Yield (row index, piece) as each is made. Other calls run between two pieces."""
        raise NotImplementedError

    def check_params(self, **params: Any) -> None:  # noqa: B027
        """Raise `InputError` to refuse a caller's parameters, before any row is touched."""

    def prepare(self, batch: Any, **params: Any) -> Any:
        """Turn each row into what `predict` takes: tokenise, decode, look up.

        Runs on several threads at once, while the model works on other rows.
        """
        return batch

    def cost(self, row: Any) -> int:
        """A prepared row's length in tokens, or any other unit that the model pads.

        With this method, rows of like cost share a micro-batch, within `max_batch_tokens`.
        """
        return 1

    def is_truncated(self, row: Any) -> bool:
        """Whether `prepare` cut this row short. File jobs and partial results count such rows."""
        return False
