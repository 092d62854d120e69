"""OpenAI's /v1/embeddings."""

import base64
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from batchwell.api.endpoint import Request, texts_or_ids
from batchwell.api.refusals import FieldNames, Refusal, wrong
from batchwell.data.batches import Batch

_MAY_EMBED = (None, "embed", "embed-image", "pipeline", "torch", "onnx")
_INPUT = Meta(
    description="A text, texts, the model's own token ids, or lists of those ids.",
    examples=[["a sentence", "another"]],
)
_DIMENSIONS = Meta(description="Keep the first so many, scaled to length 1.")
_Ids = Annotated[list[int], Meta(min_length=1)]


class Embedding(msgspec.Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float | None] | str


class TokenUsage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int


class Embeddings(msgspec.Struct):
    object: Literal["list"]
    model: str
    usage: TokenUsage
    data: list[Embedding]


class EmbeddingRequest(Request, kw_only=True):
    path: ClassVar = "/v1/embeddings"
    field_names: ClassVar = FieldNames("input", "input[{}]", "model")

    input: Annotated[str | Annotated[list[str | int | _Ids], Meta(min_length=1)], _INPUT]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[Annotated[int, Meta(ge=1)] | None, _DIMENSIONS] = None
    user: Annotated[str | None, Meta(description="Ignored.")] = None

    @classmethod
    def params(cls, model: str, kind: str | None) -> dict[str, Any]:
        if kind not in _MAY_EMBED:
            raise _gives_no_vectors(model)
        return {"count_tokens": True} if kind == "embed" else {}

    def rows(self) -> list[Any]:
        return texts_or_ids(self.input, "input")

    def response(self, model: str, kind: str | None, outputs: Batch) -> Embeddings:
        vectors, usage = self.vectors(model, kind, outputs)
        return Embeddings("list", model, usage, [self.shown(*each) for each in enumerate(vectors)])

    def vectors(
        self, model: str, kind: str | None, outputs: Any
    ) -> tuple[NDArray[Any], TokenUsage]:
        tokens = 0
        if kind == "embed":
            outputs, tokens = outputs["vector"], int(outputs["token_count"].sum())
        if kind in ("embed", "pipeline") and getattr(outputs, "dtype", None) in (np.int8, np.uint8):
            # This route cannot ask for floats, as the first release's workers have no `precision`.
            raise wrong(
                "model",
                f"{model!r} gives 8-bit codes or packed bits, and this endpoint gives floats. "
                "Use /v1/infer, or a model whose options set no such precision.",
            )
        return self._shortened(_as_vectors(outputs, model), model), TokenUsage(tokens, tokens)

    def shown(self, index: int, vector: NDArray[Any]) -> Embedding:
        is_packed = self.encoding_format == "base64"
        value = base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
        return Embedding("embedding", index, value)

    def _shortened(self, vectors: NDArray[Any], model: str) -> NDArray[Any]:
        if self.dimensions in (None, width := vectors.shape[1]):
            return vectors
        if self.dimensions > width:
            raise wrong("dimensions", f"model {model!r} has only {width}.")
        kept = vectors[:, : self.dimensions]
        lengths = np.linalg.norm(kept, axis=1, keepdims=True)
        return kept / np.where(lengths > 0, lengths, 1)


def _as_vectors(outputs: Any, model: str) -> NDArray[Any]:
    with suppress(TypeError, ValueError):
        if (vectors := np.asarray(outputs, "<f4")).ndim == 2:
            return vectors
    raise _gives_no_vectors(model)


def _gives_no_vectors(model: str) -> Refusal:
    return wrong("model", f"{model!r} does not give one vector for each text. Use /v1/infer.")
