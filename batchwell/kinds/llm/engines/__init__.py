"""A chat model in vLLM, SGLang or llama.cpp, whose server the predictor starts and watches."""

from batchwell.kinds.llm.engines.backend import start

__all__ = ["start"]
