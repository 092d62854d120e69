"""OpenAI's Files. They live in the store, so any gateway on it can answer for any of them."""

import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec
from msgspec import Meta, field

from batchwell.api.refusals import Refusal, wrong
from batchwell.batch_api import uploads
from batchwell.batch_api.files import Files
from batchwell.batch_api.records import FILE_PREFIX, KEPT_S, FileRecord
from batchwell.batch_api.uploads import Upload
from client.gateway import bodies, forms, paging, replies
from client.gateway.creating import Creation
from client.gateway.paging import After, Page
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes("Files and batches")

KeptSeconds = Annotated[int, Meta(ge=3600, le=KEPT_S)]
_BYTES = "application/octet-stream"
_BLOCK_BYTES = 2**20


class FileForm(msgspec.Struct, forbid_unknown_fields=True):
    file: forms.FileName
    purpose: Annotated[
        Literal["assistants", "batch", "fine-tune", "vision", "user_data", "evals"],
        Meta(description="A batch reads only a file whose purpose is `batch`.", examples=["batch"]),
    ]
    anchor: Literal["created_at"] = field(default="created_at", name="expires_after[anchor]")
    kept_s: KeptSeconds = field(default=KEPT_S, name="expires_after[seconds]")


class FileQuery(msgspec.Struct):
    after: After = ""
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""


class File(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class DeletedFile(msgspec.Struct):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


@routes.add("POST", "/v1/files", form=FileForm, gives=File, is_work=True)
async def create_file(call: Call) -> Reply:
    """Upload a file of up to 1 GiB. It is kept for 30 days, or for `expires_after`."""
    store = call.gateway.require_batch_service().store
    declared = bodies.declared_bytes(call.request)
    uploads.require_size(declared - forms.MAX_OTHER_BYTES)
    upload = Upload(store.files, store.space)
    async with Creation(call.context, upload.discard) as creation:
        await creation.step(upload.begin, int(declared))
        asked = await forms.read(call, FileForm, partial(creation.step, upload.write))
        async with bodies.until_hang_up(call.request, call.context):
            record = await creation.step(upload.finish, asked.file, asked.purpose, asked.kept_s)
            await creation.commit(upload.publish, record)
    return replies.of(_shown(record))


@routes.add("GET", "/v1/files", query=FileQuery, gives=Page[File])
async def list_files(call: Call) -> Reply:
    """List the files, newest first."""
    service = call.gateway.require_batch_service()
    return replies.of(await service.run(_page, service.store.files, call.query(FileQuery)))


@routes.add("GET", "/v1/files/{file_id}", gives=File)
async def get_file(call: Call) -> Reply:
    """Describe a file."""
    return replies.of(_shown(await _named(call)))


@routes.add("GET", "/v1/files/{file_id}/content", content_type=_BYTES, is_work=True)
async def download_file(call: Call) -> Reply:
    """Download a file."""
    service, record = call.gateway.require_batch_service(), await _named(call)

    async def blocks() -> AsyncGenerator[bytes, None]:
        reader = await service.run(service.store.files.reader, record)
        try:
            yield b""  # An empty file has headers too.
            while call.request.method == "GET" and (
                block := await service.run(reader.read, _BLOCK_BYTES)
            ):
                yield block
        finally:
            service.threads.submit(reader.close)  # It waits for a read that is still running.

    headers = {
        "content-length": str(record.bytes),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(record.filename, safe='')}",
    }
    return Reply(blocks(), _BYTES, headers=headers)


@routes.add("DELETE", "/v1/files/{file_id}", gives=DeletedFile)
async def delete_file(call: Call) -> Reply:
    """Delete a file. A batch that is reading it goes on."""
    service, record = call.gateway.require_batch_service(), await _named(call)
    await service.run(service.store.delete_file, record.id)
    return replies.of(DeletedFile(record.id))


async def find(call: Call, id: str, param: str) -> FileRecord:
    service = call.gateway.require_batch_service()
    if (record := await service.run(service.store.files.get, id)) is None:
        raise missing(id, param)
    return record


def missing(id: str, param: str) -> Refusal:
    return wrong(param, f"there is no file {id[:80]!r}. It may have expired.", 404)


async def _named(call: Call) -> FileRecord:
    return await find(call, call.request.path_params["file_id"], "file_id")


def _page(files: Files, asked: FileQuery) -> Page[File]:
    def read(ids: list[str]) -> list[File]:
        kept = (each for each in files.read(ids) if each.expires_at > time.time())
        return [_shown(each) for each in kept if asked.purpose in ("", each.purpose)]

    ids = paging.following(files.ids(), asked.after, FILE_PREFIX, asked.order == "desc")
    return paging.page(ids, asked.limit, read)


def _shown(record: FileRecord) -> File:
    return msgspec.convert(record, File, from_attributes=True)
