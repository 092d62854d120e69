"""The `chat` kind's model in the predictor's own process, on transformers' continuous batching."""

from batchwell.kinds.llm.local.backend import start

__all__ = ["start"]
