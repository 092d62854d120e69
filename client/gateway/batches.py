"""OpenAI's Batches. They live in the store, so these routes work without Redis."""

import time
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from batchwell.api.endpoints import ENDPOINTS
from batchwell.api.faults import Fault
from batchwell.api.refusals import Refusal, wrong
from batchwell.batch_api import records
from batchwell.batch_api.batches import Batches
from batchwell.batch_api.records import BATCH_PREFIX, KEPT_S, BatchRecord, Status
from batchwell.data.failures import encodable
from batchwell.errors import StorageError
from client.gateway import files, paging, replies
from client.gateway.creating import Creation
from client.gateway.paging import After, Page
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes(files.routes.title)

_WINDOW_S = 86400
_CANCELLABLE = ("validating", "in_progress")
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class ExpiresAfter(msgspec.Struct, forbid_unknown_fields=True):
    anchor: Literal["created_at"]
    seconds: files.KeptSeconds


class BatchRequest(msgspec.Struct, forbid_unknown_fields=True):
    input_file_id: Annotated[str, Meta(examples=["FILE_ID"])]
    endpoint: Annotated[
        str, Meta(extra_json_schema={"enum": list(ENDPOINTS)}, examples=["/v1/embeddings"])
    ]
    completion_window: Annotated[Literal["24h"], Meta(examples=["24h"])]
    metadata: _Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class BatchQuery(msgspec.Struct):
    after: After = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class RequestCounts(msgspec.Struct):
    total: int
    completed: int
    failed: int


class BatchUsage(msgspec.Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[Literal["cached_tokens"], int]
    output_tokens_details: dict[Literal["reasoning_tokens"], int]


class Faults(msgspec.Struct):
    data: list[Fault]
    object: Literal["list"] = "list"


class Batch(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str | None
    errors: Faults | None
    input_file_id: str
    completion_window: str
    status: Status
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    in_progress_at: int | None
    expires_at: int
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelling_at: int | None
    cancelled_at: int | None
    request_counts: RequestCounts
    usage: BatchUsage
    metadata: dict[str, str] | None


@routes.add("POST", "/v1/batches", takes=BatchRequest, gives=Batch, is_work=True)
async def create_batch(call: Call) -> Reply:
    """Run each line of an uploaded file as a request. A fault in the file fails the batch later."""
    service = call.gateway.require_batch_service()
    store, batch = service.store, _new(await call.json(BatchRequest))
    file = await files.find(call, batch.input_file_id, "input_file_id")
    if file.purpose != "batch":
        raise wrong("input_file_id", f"the file's purpose is {file.purpose!r}, and not 'batch'.")
    await service.run(store.space.require_room)
    async with Creation(call.context, partial(store.batches.withdraw, batch.id)) as creation:
        if not await creation.commit(store.create_batch, batch):
            raise files.missing(file.id, "input_file_id")
    service.runner.wake()
    return replies.of(_shown(batch))


@routes.add("GET", "/v1/batches", query=BatchQuery, gives=Page[Batch])
async def list_batches(call: Call) -> Reply:
    """List the batches, newest first. Each is kept for 30 days after its end."""
    service = call.gateway.require_batch_service()
    return replies.of(await service.run(_page, service.store.batches, call.query(BatchQuery)))


@routes.add("GET", "/v1/batches/{id}", gives=Batch)
async def get_batch(call: Call) -> Reply:
    """See how far a batch has got."""
    service, id = call.gateway.require_batch_service(), call.request.path_params["id"]
    return replies.of(_shown(await service.run(_find, service.store.batches, id)))


@routes.add("POST", "/v1/batches/{id}/cancel", gives=Batch)
async def cancel_batch(call: Call) -> Reply:
    """Stop a batch, which keeps the lines that it has finished. It is 409 if that is too late."""
    service, id = call.gateway.require_batch_service(), call.request.path_params["id"]
    batch = await service.run(_cancel, service.store.batches, id)
    if batch.status not in ("cancelling", "cancelled"):
        call.context.may_retry = False
        # Programs look for these words of OpenAI's.
        raise Refusal(409, f"Cannot cancel a batch with status '{batch.status}'.")
    service.runner.wake()
    return replies.of(_shown(batch))


def _new(asked: BatchRequest) -> BatchRecord:
    if asked.endpoint not in ENDPOINTS:
        raise wrong("endpoint", f"it may be {', '.join(ENDPOINTS)}.")
    if any(encodable(text) != text for pair in (asked.metadata or {}).items() for text in pair):
        raise wrong("metadata", "it holds half an emoji.")
    now, expiry = int(time.time()), asked.output_expires_after
    return BatchRecord(
        id=records.new_id(BATCH_PREFIX),
        endpoint=asked.endpoint,
        input_file_id=asked.input_file_id,
        completion_window=asked.completion_window,
        metadata=asked.metadata,
        created_at=now,
        expires_at=now + _WINDOW_S,
        keeps_output_s=expiry.seconds if expiry else KEPT_S,
    )


def _find(batches: Batches, id: str) -> BatchRecord:
    if (batch := batches.get(id)) is None:
        raise wrong("batch_id", f"there is no batch {id[:80]!r}.", 404)
    return batch


def _cancel(batches: Batches, id: str) -> BatchRecord:
    if (batch := _find(batches, id)).status not in _CANCELLABLE:
        return batch
    try:
        return batches.cancel(batch)
    except StorageError:
        with suppress(StorageError):  # If it has just ended, its folder has gone.
            if (batch := _find(batches, id)).has_ended:
                return batch
        raise


def _page(batches: Batches, asked: BatchQuery) -> Page[Batch]:
    def read(ids: list[str]) -> list[Batch]:
        return list(map(_listed, records.read_each(batches.get, ids).values()))

    ids = paging.following(batches.ids(), asked.after, BATCH_PREFIX, is_newest_first=True)
    return paging.page(ids, asked.limit, read)


def _listed(batch: BatchRecord) -> Batch:
    """A list has everybody's batches, and a fault's message or field may quote a line."""
    errors = [Fault(each.code, each.summary, line=each.line) for each in batch.errors]
    return _shown(msgspec.structs.replace(batch, errors=errors))


def _shown(batch: BatchRecord) -> Batch:
    def ended_at(status: Status) -> int | None:
        return batch.ended_at if batch.status == status else None

    return Batch(
        id=batch.id,
        endpoint=batch.endpoint,
        model=batch.model,
        errors=Faults(batch.errors) if batch.errors else None,
        input_file_id=batch.input_file_id,
        completion_window=batch.completion_window,
        status=batch.status,
        output_file_id=batch.output_file.id if batch.output_file else None,
        error_file_id=batch.error_file.id if batch.error_file else None,
        created_at=batch.created_at,
        in_progress_at=batch.in_progress_at,
        expires_at=batch.expires_at,
        finalizing_at=batch.finalizing_at,
        completed_at=ended_at("completed"),
        failed_at=ended_at("failed"),
        expired_at=ended_at("expired"),
        cancelling_at=batch.cancelling_at,
        cancelled_at=ended_at("cancelled"),
        request_counts=RequestCounts(batch.total, batch.completed, batch.failed),
        usage=BatchUsage(
            batch.input_tokens,
            batch.output_tokens,
            batch.input_tokens + batch.output_tokens,
            {"cached_tokens": 0},
            {"reasoning_tokens": 0},
        ),
        metadata=batch.metadata,
    )
