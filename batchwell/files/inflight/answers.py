"""What a job asks of a language model, and its answers as a column of one type."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from batchwell.data import answer_schemas, batches
from batchwell.data.answer_schemas import bad_answer
from batchwell.errors import BatchwellError, InputError
from batchwell.files.arrow import answer_types, cells
from batchwell.files.arrow.tables import ANSWER
from batchwell.files.output.manifest import ModelVersion
from batchwell.files.plan import Plan
from batchwell.files.prompts.options import PARAMS

CHAT = "chat"

_DETAILS = {
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int64(),
    "completion_tokens": pa.int64(),
}
_CUT_OFF = (
    "was cut off. Allow more with --param max_new_tokens=N, or keep such answers with "
    "--param details=true"
)

_Note = Callable[[str], None]

_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode


class Answered(NamedTuple):
    column: pa.Array
    """With a null for each of `errors`."""
    errors: dict[int, BatchwellError]
    tokens: list[tuple[int, int]]
    """Of each row's prompt and answer, if the model counts them."""


class Answers:
    def __init__(self, plan: Plan, is_chat: bool, pydantic_model: Any, note: _Note) -> None:
        """A model that is not of the chat kind is a user's own, which takes the same parameters."""
        self._is_chat, self._model, self._note = is_chat, pydantic_model, note
        self._has_noted = False
        given = {name: getattr(plan, name) for name in PARAMS if getattr(plan, name) is not None}
        for name in given.keys() & plan.params.keys():
            raise InputError(f"{name} is given twice: as an option, and as a parameter.")
        self.params = plan.params | given
        asked = self.params if is_chat else given
        self._schema, self._choices = asked.get("schema"), asked.get("choices")
        self._keeps_details = is_chat and plan.params.get("details") is True
        if is_chat:
            self.params |= _for_chat(self.params)
        self._kind = self._answer_type()

    @property
    def kind(self) -> pa.DataType:
        """The type of the column. Where that is open, any later type may take its place."""
        if self._keeps_details:
            return pa.struct({ANSWER: self._kind or pa.null()} | _DETAILS)
        return self._kind or (pa.string() if self._is_chat else pa.null())

    def read(self, outputs: batches.Batch) -> Answered:
        rows = list(batches.rows(outputs))
        values: list[Any] = [None] * len(rows)
        errors: dict[int, BatchwellError] = {}
        for at, row in enumerate(rows):
            try:
                values[at] = self._of_chat(row) if self._is_chat else self._of_other(row)
            except InputError as error:
                errors[at] = error
        kind = self._kind
        column = cells.column(values) if kind is None else answer_types.column(values, kind)
        if self._keeps_details:
            details = [pa.array([row[name] for row in rows], k) for name, k in _DETAILS.items()]
            is_null = pa.array([at in errors for at in range(len(rows))])
            column = pa.StructArray.from_arrays(
                [column, *details], [ANSWER, *_DETAILS], mask=is_null
            )
        counted = rows if self._is_chat else []
        tokens = [(row["prompt_tokens"] or 0, row["completion_tokens"] or 0) for row in counted]
        return Answered(column, errors, tokens)

    def _answer_type(self) -> pa.DataType | None:
        """None if it is open: a text as a rule, but the model's config may have a schema."""
        if not isinstance(self._schema, dict):
            return pa.string() if self._choices else None
        if self._model:  # Its values are those that it gives back, with its defaults and changes.
            return answer_types.of(answer_schemas.of_pydantic(self._model, "serialization"))
        answer_schemas.require_valid(self._schema)
        return answer_types.of(self._schema)

    def _of_chat(self, row: dict[str, Any]) -> Any:
        if row["finish_reason"] != "stop" and not self._keeps_details:
            raise bad_answer(_CUT_OFF, _text(row["answer"]))
        return self._typed(row["answer"])

    def _of_other(self, answer: Any) -> Any:
        """The chat kind checks its own answers, but a user's predictor may not."""
        if self._choices and not (isinstance(answer, str) and answer in self._choices):
            raise bad_answer("is not one of the choices", _text(answer))
        if self._schema is not None:
            answer = msgspec.json.decode(_encode(answer))
            if fault := answer_schemas.fault(self._schema, answer):
                raise bad_answer(f"does not fit the schema: {fault}", _text(answer))
        return self._typed(answer)

    def _typed(self, answer: Any) -> Any:
        if self._schema is None:
            return answer
        value = _validated(self._model, answer) if self._model else answer
        try:
            return answer_types.fitted(value, self._kind, self._note_extra)
        except answer_types.MisfitError as error:
            raise bad_answer(f"cannot be kept: {error}", _text(answer)) from None

    def _note_extra(self, path: str) -> None:
        if not self._has_noted:
            self._has_noted = True
            self._note(
                f"Fields that the schema does not name, such as {path[:100]!r}, are left out. To "
                'forbid them, put "additionalProperties": false in it.'
            )


def of(plan: Plan, is_chat: bool, pydantic_model: Any, note: _Note) -> Answers | None:
    """None for a job that has no need of any of this."""
    if is_chat or any(getattr(plan, name) is not None for name in PARAMS):
        return Answers(plan, is_chat, pydantic_model, note)
    return None


def require_taken(plan: Plan, model: ModelVersion, has_named_inputs: bool) -> None:
    """A user's own predictor has no kind, and refuses for itself what it does not take."""
    if model.kind == CHAT and has_named_inputs and plan.prompt is None:
        raise InputError(
            "A chat model takes one text for each row. Name one column, or put several in a "
            "--prompt, as in '{subject}: {body}'."
        )
    for name in PARAMS if model.kind not in (None, CHAT) else ():
        if getattr(plan, name) is not None:
            advice = {
                "generate": " If it is an instruct model, give --kind chat.",
                "zero-shot": ' Its labels are a parameter: --param \'labels=["a", "b"]\'.',
            }
            raise InputError(
                f"--{name} is for a chat model, and {model.name!r} is of the kind {model.kind}."
                f"{advice.get(str(model.kind), '')}"
            )


def _for_chat(params: dict[str, Any]) -> dict[str, Any]:
    """The details have the token counts. A job's constraint replaces any in the model's config."""
    if not isinstance(params.get("details", False), bool):
        raise InputError(f"The parameter details is true or false, not {params['details']!r}.")
    constraints = {name: params.get(name) for name in ("choices", "schema")}
    is_constrained = any(value is not None for value in constraints.values())
    return {"details": True} | (constraints if is_constrained else {})


def _validated(model: Any, answer: Any) -> Any:
    from pydantic import ValidationError

    try:
        found = model.model_validate_json(_encode(answer))
        return msgspec.json.decode(found.model_dump_json(by_alias=True))
    except ValidationError as error:
        first = error.errors()[0]
        why = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
    except Exception as error:  # A validator may raise anything, and that costs only its row.
        why = f"{type(error).__name__}: {error}"
    raise bad_answer(f"does not fit {model.__name__}: {why.rstrip('.')}", _text(answer))


def _text(answer: Any) -> str:
    return answer if isinstance(answer, str) else _encode(answer).decode()
