"""Plain JSON, for any model: an answer at once, or a stream of pieces."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from batchwell import InputError, PartialResult, Timings
from batchwell.api.endpoint import ModelName
from batchwell.api.refusals import wrong
from batchwell.data import failures
from batchwell.data.batches import Batch
from client.gateway import numbers, replies
from client.gateway.bodies import off_the_loop
from client.gateway.catalog import LiveModel
from client.gateway.replies import EVENTS, Reply
from client.gateway.routes import Call, Routes

routes = Routes("Plain JSON")

_INPUTS = Meta(
    description='A list of rows, or equally long lists by name. Bytes are {"b64": "..."}.',
    examples=[["a sentence", "another"]],
)
_NOT_BASE64 = "its b64 is not base64."


class StreamRequest(msgspec.Struct, forbid_unknown_fields=True):
    inputs: Annotated[list[Any] | dict[str, list[Any]], _INPUTS]
    model: ModelName = None
    params: Annotated[dict[str, Any], Meta(description="The model's own.")] = {}


class JobRequest(StreamRequest):
    partial: Annotated[bool, Meta(description="Answer the good rows even if some fail.")] = False


class InferRequest(JobRequest):
    timings: Annotated[bool, Meta(description="Say where the time went.")] = False


class RowFailure(msgspec.Struct):
    row: int
    message: str


class Outputs(msgspec.Struct):
    outputs: Annotated[list[Any], Meta(description="One for each row that succeeded, in order.")]
    rows: Annotated[list[int], Meta(description="With `partial`: the place of each output.")] = []
    errors: Annotated[list[RowFailure], Meta(description="With `partial`.")] = []
    truncated: Annotated[list[int], Meta(description="With `partial`: rows cut short.")] = []
    timings: Annotated[Timings | None, Meta(description="If asked for, and for every job.")] = None


@routes.add("POST", "/v1/infer", takes=InferRequest, gives=Outputs, is_work=True)
async def infer(call: Call) -> Reply:
    """Run a batch of any size, and wait for its outputs."""
    asked = await call.json(InferRequest)
    client, work = call.gateway.client, await work_of(call, asked)
    found = await client.ainfer(*work, partial=asked.partial, timings=asked.timings)
    return await (with_outputs(*found) if asked.timings else with_outputs(found))


@routes.add("POST", "/v1/stream", takes=StreamRequest, content_type=EVENTS, is_work=True)
async def stream(call: Call) -> Reply:
    """Get outputs as they are made.

    Each `piece` event has a `row` and its `piece`. The last event is `done` or `error`.
    """
    work = await work_of(call, await call.json(StreamRequest))

    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(call.context.stream(*work)) as pieces:
            async for row, piece in pieces:
                yield replies.event("piece", {"row": row, "piece": piece})
        yield replies.event("done", {})

    return Reply(events(), EVENTS)


async def work_of(call: Call, asked: StreamRequest) -> tuple[Batch, str, dict[str, Any]]:
    model = await call.context.find(asked.model)
    return await off_the_loop(len(call.body), _batch, asked, model), model.name, asked.params


async def with_outputs(result: Any, timings: Timings | None = None) -> Reply:
    fields: dict[str, Any] = {"timings": timings} if timings else {}
    if isinstance(result, PartialResult):
        errors = [RowFailure(row, str(error)) for row, error in result.errors.items()]
        fields |= {"rows": result.rows, "errors": errors, "truncated": result.truncated}
        result = result.outputs
    return await replies.with_rows(fields, "outputs", result)


def _batch(asked: StreamRequest, model: LiveModel) -> Batch:
    inputs, is_partial = asked.inputs, isinstance(asked, JobRequest) and asked.partial
    if isinstance(inputs, dict):
        return {name: _rows(rows, f"inputs.{name}", is_partial) for name, rows in inputs.items()}
    sketch = model.served.sketch
    if sketch and sketch.takes_array and sketch.inputs[0].dtype not in ("str", "bytes"):
        return _array(inputs, np.dtype(sketch.inputs[0].dtype))
    return _rows(inputs, "inputs", is_partial)


def _rows(rows: list[Any], field: str, is_partial: bool) -> list[Any]:
    for index, row in enumerate(rows):
        if isinstance(row, dict):
            try:
                named = {name: _bytes_of(value) for name, value in row.items()}
                rows[index] = _bytes_of(named)
            except (TypeError, ValueError):
                if not is_partial:
                    raise wrong(f"{field}[{index}]", _NOT_BASE64) from None
                error = failures.on_row(InputError, "Reading failed", index, _NOT_BASE64)
                rows[index] = failures.Failure.of(error)  # The worker reports it as unsendable.
    return rows


def _bytes_of(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"b64"}:
        # The `base64` command breaks its lines.
        return base64.b64decode(str.replace(value["b64"], "\n", ""), validate=True)
    return value


def _array(rows: list[Any], dtype: np.dtype[Any]) -> Batch:
    """For a model whose example is a NumPy array, which JSON can only send as nested lists."""
    with suppress(ValueError):
        return numbers.array(rows, dtype)
    row = numbers.first_misfit(rows, lambda some: numbers.array(some, dtype))
    problem = f"the model takes rows of one shape, whose numbers fit {dtype.name}."
    raise wrong(f"inputs[{row}]", problem)
