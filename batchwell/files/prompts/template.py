"""A prompt with places for cells, as in "Subject: {subject}". Nothing else in it has a meaning."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from batchwell.errors import InputError

ESCAPE = "For a brace itself, as in a JSON example, write it twice: {{ and }}."

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_SHOWN_CHARACTERS = 40


class Template(NamedTuple):
    texts: list[str]
    """What stands before each name, and then what follows the last."""
    names: list[str]

    @classmethod
    def of(cls, prompt: str) -> Self:
        texts, names, end = [""], [], 0
        for found in _BRACES.finditer(prompt):
            texts[-1] += prompt[end : found.start()]
            end = found.end()
            if found[0] in ("{{", "}}"):
                texts[-1] += found[0][0]
            elif found[1] and found[1].strip():
                names.append(found[1])
                texts.append("")
            else:
                line = prompt.count("\n", 0, found.start()) + 1
                raise InputError(
                    f"Line {line} of the prompt has a brace with no column's name in it, at "
                    f"{shown(prompt[found.start() :])}. {ESCAPE}"
                )
        texts[-1] += prompt[end:]
        if not names:
            raise InputError(
                "The prompt names no column, so every row would get the same one. Put a column's "
                "name in single braces where its cell belongs, as in 'Summarise: {text}'."
            )
        return cls(texts, names)

    def fill(self, cells: Iterable[str]) -> str:
        """There is a cell for each of `names`. Braces in a cell mean nothing."""
        pairs = zip(self.texts, [*cells, ""], strict=True)
        return "".join(part for pair in pairs for part in pair)


def shown(text: str) -> str:
    return repr(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)
