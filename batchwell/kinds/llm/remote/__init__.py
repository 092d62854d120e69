"""A chat model on a server that speaks OpenAI's protocol."""

from batchwell.kinds.llm.remote.backend import start

__all__ = ["start"]
