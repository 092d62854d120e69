"""Fills a job's prompt with the cells of each row. The model gets plain texts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import cell_text, cells, columns, selection
from batchwell.files.plan import Plan
from batchwell.files.prompts.template import ESCAPE, Template, shown

# A folder's files are rows with the one column "path", and a prompt may use "text" as well.
_PATH, _TEXT = "path", "text"
_LIKE_JSON = re.compile(r"""\s*["'“‘]|.*:\s""", re.DOTALL)  # noqa: RUF001
_LIKE_PYTHON = re.compile(r"[:!.\[]")


class Prompt:
    def __init__(self, plan: Plan, names: Sequence[str], has_file_rows: bool = False) -> None:
        """`names` are the input's columns."""
        self._template = Template.of(plan.prompt or "")
        self.nbytes = len((plan.prompt or "").encode())
        names = [_PATH, _TEXT] if has_file_rows else names
        found = {name: _find(name, names) for name in self._template.names}
        self._files = _files(plan, found, names, has_file_rows)
        self.inputs: dict[str | None, str] = {
            name: _PATH if has_file_rows else column for name, column in found.items()
        }
        """The column for each name in the prompt."""
        self.path_columns = {self.inputs[name] for name in self._files}

    def fill(
        self, fragments: list[pa.Table], files: Mapping[str, list[Any]]
    ) -> tuple[list[str | None], dict[int, str]]:
        """Each row's prompt, or None if it has nothing to put in it; and the faults of rows.

        `files` has the contents for each of `path_columns`.
        """
        texts: dict[str | None, list[str | None]] = {}
        faults: dict[int, str] = {}
        for name, column in self.inputs.items():
            if name in self._files:
                texts[name] = list(map(_text_of_file, files[column]))
                what = "Its file"
            else:
                # From each fragment, as the type that joins them may spell a value otherwise.
                pieces = (cells.plain(fragment[column]) for fragment in fragments)
                texts[name] = [text for piece in pieces for text in cell_text.of(piece)]
                what = f"Column {column!r}"
            fault = f"{what} has bytes that are not UTF-8 text, and so cannot be in a prompt."
            faults |= {at: fault for at, text in enumerate(texts[name]) if text is None}
        # A file's name alone is nothing to ask about.
        deciding = self._files if self.path_columns == set(self.inputs.values()) else texts
        prompts = [
            self._template.fill(texts[name][at] or "" for name in self._template.names)
            if any((texts[name][at] or "").strip() for name in deciding)
            else None
            for at in range(sum(map(len, fragments)))
        ]
        return prompts, faults


def _find(name: str, names: Sequence[str]) -> str:
    try:
        return columns.find(name, names)
    except InputError as error:
        if _LIKE_JSON.match(name):
            raise InputError(
                f"The prompt has {shown('{' + name + '}')}, which looks like JSON and is no "
                f"column. {ESCAPE} The columns are: {', '.join(names[:100])}."
            ) from None
        is_python = _LIKE_PYTHON.search(name)
        advice = "Only a name goes in the braces, with no format, index or attribute."
        raise InputError(f"In the prompt: {error} {advice if is_python else ESCAPE}") from None


def _files(
    plan: Plan, found: dict[str, str], names: Sequence[str], has_file_rows: bool
) -> set[str]:
    """The names in the prompt that stand for a file's contents."""
    if has_file_rows:
        if _TEXT not in found.values():
            raise InputError("Each file is a row. Put {text} in the prompt, for its contents.")
        return {name for name, column in found.items() if column == _TEXT}
    asked = {
        item
        for text in plan.column
        for item in ([text] if columns.is_asked(text, names) else selection.items(text))
    }
    chosen = {columns.find(item, names) for item in asked if "=" not in item or item in names}
    if len(chosen) < len(asked) or not chosen <= set(found.values()):
        raise InputError(
            "With a prompt, the model gets only the columns that the prompt names. Put each of "
            "them there in braces, and leave --column out."
        )
    if plan.paths and not chosen and len(set(found.values())) > 1:
        raise InputError("Say with --column which of the prompt's columns holds the paths.")
    return {n for n, column in found.items() if plan.paths and (column in chosen or not chosen)}


def _text_of_file(contents: Any) -> str | None:
    """A file that could not be read has its error here, and its row has that fault already."""
    if isinstance(contents, bytes):
        return cell_text.of(pa.array([contents], pa.large_binary()))[0]
    return contents if isinstance(contents, str) else ""
