"""Tells which tokens could end a turn, and keeps a server from finding one in a message.

The chat protocol has no way to mark content as plain text. But a tokenizer finds a special token
by its exact spelling, so a zero-width space after its first character makes it ordinary text.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from batchwell.kinds.llm.backend import Prompt, Raw

_BREAK = "\u200b"

COMMON = re.compile(
    r"(?=<[|\uff5c][^\s<>]{1,64}>|<[^\s<>]{1,64}\|>"  # ChatML, Llama 3, DeepSeek and many more
    r"|<(?:start_of_turn|end_of_turn|bos|eos|/?s|</?SYS>|extra_id_\d+|SPECIAL_\d+)>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|gMASK)\]"
    r"|\[\|\w{1,64}\|\])."
)
"""The spellings of the well-known families, for a server whose tokenizer is out of reach."""


def is_control(token: str, is_special: bool, template: str) -> bool:
    """For an added token. Some models leave the tokens of their turns unmarked, and many add
    tokens for ordinary text, such as runs of spaces and HTML tags.
    """
    is_markup = token.startswith(("<", "[")) and token in template
    return is_special or is_markup or token.startswith(("<|", "<\uff5c"))


def of_model(added: Iterable[tuple[str, bool]], template: str) -> re.Pattern[str]:
    """`added` has each added token, and whether it is marked as special."""
    tokens = [token for token, is_special in added if is_control(token, is_special, template)]
    if not (tokens := [token for token in tokens if len(token) > 1]):
        return re.compile("(?!)")
    # Gemma has thousands of tokens, which are too many to try at every character of a row.
    firsts = re.escape("".join({token[0] for token in tokens}))
    return re.compile(f"(?=[{firsts}])(?={'|'.join(map(re.escape, tokens))}).", re.DOTALL)


def defused(prompt: Prompt, starts: re.Pattern[str]) -> Prompt:
    """`starts` matches the first character of each special token."""
    if isinstance(prompt, Raw):
        return prompt
    return [replace(each, content=starts.sub(rf"\g<0>{_BREAK}", each.content)) for each in prompt]
