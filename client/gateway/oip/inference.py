"""What an inference request means, over HTTP or gRPC."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.api.refusals import FieldNames, wrong
from batchwell.data import batches, tensors
from batchwell.data.batches import Batch, Column
from batchwell.data.signature import Tensor
from batchwell.errors import suggest
from client.gateway import numbers, replies
from client.gateway.bodies import off_the_loop
from client.gateway.catalog import LiveModel
from client.gateway.gateway import RequestContext
from client.gateway.oip import datatypes
from client.gateway.oip.datatypes import Given

Arrays = dict[str, NDArray[Any]]

ROW = "row"
"""The name of the output that says which row a streamed piece belongs to."""
EMPTY_FINAL_RESPONSE = "triton_enable_empty_final_response"

# Clients send these as 0 or false to say that a request is in no sequence.
_OF_A_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")
_FOR_THE_SERVER = ("timeout", "priority", "binary_data_output", *_OF_A_SEQUENCE)
_UNSUPPORTED = (*_OF_A_SEQUENCE, "classification", "shared_memory_region")
_as_text = np.frompyfunc(bytes.decode, 1, 1)


class ParsedRequest(NamedTuple):
    parameters: dict[str, Any]
    inputs: list[Given]
    outputs: list[str]
    size: int


async def infer(context: RequestContext, model: LiveModel, asked: ParsedRequest) -> Arrays:
    outputs = await context.gateway.client.ainfer(*await _work(context, model, asked))
    return await off_the_loop(replies.size_of(outputs), _chosen, outputs, model, asked.outputs)


async def stream(
    context: RequestContext, model: LiveModel, asked: ParsedRequest
) -> AsyncGenerator[Arrays, None]:
    work = await _work(context, model, asked)
    async with aclosing(context.stream(*work)) as pieces:
        async for row, piece in pieces:
            found = tensors.named(batches.of_one(piece), tensors.OUTPUT) | {ROW: np.array([row])}
            yield _only(found, asked.outputs)


def size_of(found: Arrays) -> int:
    return sum(sum(map(len, a.ravel())) if a.dtype == object else a.nbytes for a in found.values())


def refuse_unsupported(parameters: dict[str, Any], field: str) -> None:
    for name in filter(parameters.get, _UNSUPPORTED):
        raise wrong(f"{field}.{name}", "it is not supported.")


async def _work(
    context: RequestContext, model: LiveModel, asked: ParsedRequest
) -> tuple[Batch, str, dict[str, Any]]:
    context.field_names = FieldNames(row="inputs", params="parameters")
    refuse_unsupported(asked.parameters, "parameters")
    timeout_us = asked.parameters.get("timeout", 0)
    if type(timeout_us) not in (int, float) or not 0 <= timeout_us < 2**64:
        raise wrong("parameters.timeout", "it must be a number of microseconds.")
    if timeout_us:
        context.shorten_deadline(timeout_us / 1e6)
    params = {
        name: value
        for name, value in asked.parameters.items()
        if name not in _FOR_THE_SERVER and not name.startswith("triton_")
    }
    if model.served.signature and model.served.signature.outputs and asked.outputs:
        _require_known(asked.outputs, [tensor.name for tensor in model.tensors.outputs])
        params["outputs"] = asked.outputs  # So that the others are not computed.
    return await off_the_loop(asked.size, _batch, asked.inputs, model), model.name, params


def _batch(inputs: list[Given], model: LiveModel) -> Batch:
    """One tensor is the batch itself, whatever its name. Several are its columns."""
    if len({tensor.name for tensor in inputs}) != len(inputs) or not inputs:
        raise wrong("inputs", "there must be at least one, and each needs a name of its own.")
    described = model.tensors.inputs
    known = {tensor.name: tensor for tensor in described}
    if len(inputs) == len(described) == 1:
        known = {inputs[0].name: described[0]}
    columns = {
        tensor.name: _column(tensor, known.get(tensor.name), f"inputs[{index}]")
        for index, tensor in enumerate(inputs)
    }
    if (
        len(inputs) == 1
        and not model.served.signature
        and inputs[0].name not in _example_keys(model)
    ):
        return columns[inputs[0].name]
    batch = batches.as_batch(columns)
    return list(batches.rows(batch)) if _example_keys(model) else batch


def _example_keys(model: LiveModel) -> list[str]:
    """The keys of the model's example, if that is a dict. Such a model gets dicts as rows."""
    sketch = None if model.served.signature else model.served.sketch
    names = [tensor.name for tensor in sketch.inputs] if sketch else []
    return [] if names == [tensors.INPUT] else names


def _column(given: Given, known: Tensor | None, field: str) -> Column:
    array = datatypes.decode(given, field)
    if array.dtype != object:
        return array
    # Triton's clients are used to giving each text an axis of its own.
    if array.shape[1:] == (1,) and not (known and len(known.shape or ()) == 2):
        array = array[:, 0]
    if known and known.dtype == "bytes":
        return array.tolist()
    with suppress(UnicodeDecodeError):
        return _as_text(array).tolist()
    if known:
        row = numbers.first_misfit(array, _as_text)
        raise wrong(f"{field}.data", f"the model takes text, and row {row} is not UTF-8.")
    return array.tolist()


def _chosen(outputs: Batch, model: LiveModel, names: list[str]) -> Arrays:
    if isinstance(outputs, list) and not outputs and model.tensors.outputs:
        return _only({each.name: datatypes.empty(each) for each in model.tensors.outputs}, names)
    if model.served.kind == "entities":  # Rows with no entity would pass for numbers.
        outputs = [tensors.as_json(row).decode() for row in batches.rows(outputs)]
    exported = model.served.signature.outputs if model.served.signature else []
    return _only(tensors.named(outputs, exported[0].name if exported else tensors.OUTPUT), names)


def _only(found: Arrays, names: list[str]) -> Arrays:
    _require_known(names, list(found))
    return {name: found[name] for name in names or found}


def _require_known(asked: list[str], names: list[str]) -> None:
    for index, name in enumerate(asked):
        if name not in names:
            hint = suggest(name[:256], names)
            raise wrong(f"outputs[{index}].name", f"there is no {name[:256]!r}. {hint}")
