"""An answer's text as it grows, without what may yet turn out to be a stop text."""

import codecs


class Text:
    """Bytes in and whole characters out, up to the first stop text."""

    def __init__(self, stops: list[str]) -> None:
        self.is_stopped = False
        self._stops, self._decoder = stops, codecs.getincrementaldecoder("utf-8")("replace")
        self._settled: list[str] = []
        self._held = ""

    def add(self, new: bytes) -> None:
        text = self._held + self._decoder.decode(new)
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:  # The one that ends first, so that the tokens' boundaries make no difference.
            self.is_stopped, text = True, text[: min(found)[1]]
            cut = len(text)
        else:
            cut = min((_start_of_part(stop, text) for stop in self._stops), default=len(text))
        self._settled.append(text[:cut])
        self._held = text[cut:]

    def flush(self) -> None:
        """What might have begun a stop text did not. Half a character is dropped."""
        self._settled.append(self._held)
        self._held = ""

    def take(self) -> str:
        text, self._settled = "".join(self._settled), []
        return text


def _start_of_part(stop: str, text: str) -> int:
    """Where the text's end begins to spell `stop`, or else its length."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
