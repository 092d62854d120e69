"""Finds the methods that a predictor's class has written, and calls each with its parameters."""

import inspect
from collections.abc import Callable
from typing import Any

from batchwell.errors import ModelLoadError
from batchwell.predictor import Predictor


class Hook:
    """A predictor's method, called with those of the caller's parameters that it takes."""

    def __init__(self, method: Callable[..., Any], positional: int = 1) -> None:
        self._method = method
        rest = list(inspect.signature(method).parameters.values())[positional:]
        named = [p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in rest)
        self.names = {p.name for p in named}
        self.required = {p.name for p in named if p.default is p.empty}

    def takes(self, name: str) -> bool:
        return self._takes_any or name in self.names

    def __call__(self, params: dict[str, Any], *positional: Any) -> Any:
        return self._method(*positional, **{k: v for k, v in params.items() if self.takes(k)})


def own(predictor: Predictor, name: str) -> Callable[..., Any] | None:
    """Its class's own method. An attribute, such as a CUDA `stream`, may have the same name."""
    method = getattr(type(predictor), name)
    is_own = inspect.isfunction(method) and method is not getattr(Predictor, name)
    return method.__get__(predictor) if is_own else None


def runs_by_row(predictor: Predictor) -> bool:
    """Beside `predict`, a `predict_row` is the class's own helper."""
    name = type(predictor).__name__
    if _is_written(predictor, "predict"):
        return False
    if not _is_written(predictor, "predict_row"):
        raise ModelLoadError(f"{name} needs a method predict, or an async method predict_row.")
    method = predictor.predict_row
    if not any(map(inspect.iscoroutinefunction, (method, inspect.unwrap(method)))):
        raise ModelLoadError(
            f"Write {name}.predict_row with `async def`, and have it return the row's output. "
            "It can run blocking code with `await asyncio.to_thread(...)`."
        )
    if own(predictor, "stream"):
        raise ModelLoadError(f"{name} has stream, which goes with predict and not predict_row.")
    return True


def _is_written(predictor: Predictor, name: str) -> bool:
    return getattr(getattr(predictor, name), "__func__", None) is not getattr(Predictor, name)
