"""Finds the passages of documents: at paragraphs, then lines, sentences, words and characters."""

from collections.abc import Callable, Sequence
from itertools import islice

from semantic_text_splitter import TextSplitter

from batchwell.data.text_limit import TextLimit
from batchwell.errors import InputError
from batchwell.files.passages import blocks
from batchwell.files.passages.blocks import Span
from batchwell.files.passages.counting import TokenCounter

USUAL_CHARACTERS_A_TOKEN = 4

# A longer text is too long without being counted. WordPiece makes one token of any huge word.
_MOST_CHARACTERS_A_TOKEN = 16
# Shorter blocks keep an edit to fewer passages, but each ends with a passage that is not full.
# Changing these moves every cut, so that --update computes every long document again.
_BLOCK_BYTES_A_TOKEN, _SHORTEST_BLOCK = 10, 256
_CHARACTERS_AT_ONCE = 2**18


class Splitter:
    def __init__(
        self, limit: TextLimit, tokens: int, overlap: int, note: Callable[[str], None]
    ) -> None:
        self._counter = counter = TokenCounter(limit, tokens)
        if counter.most < 1:
            raise InputError(
                "The model has no room for a passage. Shorten its prompt, prefix or system "
                "message, or lower its max_new_tokens."
            )
        self.tokens, self._overlap = counter.most, overlap
        if self.tokens < tokens:
            note(
                f"Passages have at most {self.tokens:,} tokens, and not {tokens:,}: that is all "
                "the room that the model has for a text."
            )
        if overlap >= self.tokens:
            raise InputError(
                f"--overlap is {overlap:,}, and must be below the {self.tokens:,} tokens that the "
                "model takes of a text."
            )
        # The library measures each character about ten times, which costs too much if exact.
        self._quick = self._by(counter.estimate)
        self._exact = self._by(lambda text: counter.sizes([text])[0])

    def spans(self, documents: Sequence[str], check: Callable[[], None]) -> list[list[Span]]:
        """Each document's passages, with no space at their ends. `check` may raise."""
        nbytes = max(self.tokens * _BLOCK_BYTES_A_TOKEN, _SHORTEST_BLOCK)
        found: list[list[Span]] = [[] for _ in documents]
        waiting: list[tuple[list[Span], int, str]] = []
        characters = 0
        for spans, document in zip(found, documents, strict=True):
            for start, end in blocks.of(document, nbytes, self._may_share):
                waiting.append((spans, start, document[start:end]))
                if (characters := characters + end - start) > _CHARACTERS_AT_ONCE:
                    self._split(waiting)
                    waiting, characters = [], 0
                    check()
        self._split(waiting)
        return found

    def _split(self, waiting: list[tuple[list[Span], int, str]]) -> None:
        """Add each block's passages to its document's. A bad guess is made again, exactly."""
        guesses = [self._guess(block) for _, _, block in waiting]
        texts = [text for guess in guesses for _, text in guess]
        sizes = iter(self._counter.sizes(texts))
        for (spans, start, block), guess in zip(waiting, guesses, strict=True):
            fits = max(islice(sizes, len(guess)), default=0) <= self.tokens
            for at, text in guess if fits else self._exact.chunk_indices(block):
                span = (start + at, start + at + len(text))
                while spans and span[0] <= spans[-1][0] and span[1] > spans[-1][1]:
                    spans.pop()  # Two blocks overlap, and this passage holds all of the last.
                if not spans or span[1] > spans[-1][1]:
                    spans.append(span)

    def _guess(self, block: str) -> list[tuple[int, str]]:
        text = block.strip()
        if 0 < len(text.encode()) <= self.tokens * (USUAL_CHARACTERS_A_TOKEN - 1):
            return [(block.index(text[0]), text)]
        return self._quick.chunk_indices(block)

    def _may_share(self, text: str) -> bool:
        is_short = len(text) <= self._overlap * _MOST_CHARACTERS_A_TOKEN
        return is_short and self._counter.estimate(text) <= self._overlap

    def _by(self, count: Callable[[str], int]) -> TextSplitter:
        def size(text: str) -> int:
            least = -(-len(text) // _MOST_CHARACTERS_A_TOKEN)
            return least if least > self.tokens else max(count(text), least)

        return TextSplitter.from_callback(size, self.tokens, self._overlap)
