"""The bytes that each of a model's tokens stands for, and the tokens that end an answer."""

from typing import Any

import llguidance

from batchwell.errors import ModelLoadError


class Vocabulary:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.size: int = model.get_input_embeddings().num_embeddings
        named = model.generation_config, model.config.get_text_config(), tokenizer
        listed = [getattr(each, "eos_token_id", None) for each in named]
        ends = [id for ids in listed for id in (ids if isinstance(ids, list) else [ids])]
        self.ends = frozenset(id for id in ends if id is not None)
        try:
            self.guidance = llguidance.LLTokenizer(
                tokenizer.backend_tokenizer.to_str(),
                n_vocab=max(self.size, len(tokenizer)),
                eos_token=sorted(self.ends),
            )
        except (AttributeError, ValueError) as error:
            raise ModelLoadError(
                f"Its tokenizer does not say which bytes its tokens are ({error}). "
                'Run it with engine = "vllm", or use kind = "generate".'
            ) from None
        self._added = {
            id: b"" if token.special else token.content.replace("▁", " ").encode()
            for id, token in tokenizer.added_tokens_decoder.items()
        }
        word = tokenizer.encode("a a", add_special_tokens=False)[-1:]
        self.drops_first_space = self.bytes_of(word[0]) == b" a" and tokenizer.decode(word) == "a"
        """Whether a text's first word has a space that is not shown, as SentencePiece's has."""

    def bytes_of(self, token: int) -> bytes:
        """A special token has none, nor has an id that only pads the model's table."""
        if token in self._added:
            return self._added[token]
        return b"" if self.guidance.is_special_token(token) else self.guidance.decode_bytes([token])
