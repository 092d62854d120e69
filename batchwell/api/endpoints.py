"""The endpoints that a batch may use, by their paths."""

from batchwell.api.chat import ChatRequest
from batchwell.api.completions import CompletionRequest
from batchwell.api.embeddings import EmbeddingRequest
from batchwell.api.endpoint import Request

ENDPOINTS: dict[str, type[Request]] = {
    each.path: each for each in (ChatRequest, CompletionRequest, EmbeddingRequest)
}
