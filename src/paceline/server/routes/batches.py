"""The routes of OpenAI's Files and Batch APIs."""

import asyncio
import reprlib
from collections.abc import AsyncGenerator, Callable

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from paceline.engine.engines import Engines
from paceline.errors import Aborted, DiskTrouble, InvalidRequest, Overloaded
from paceline.jobs.batches import Batches
from paceline.jobs.keys import KeyStore, warn_of_unowned
from paceline.protocols.openai import batches as shapes
from paceline.protocols.openai.errors import NotFound, error_reply
from paceline.server.http.body import read_body
from paceline.server.http.responses import json_response
from paceline.server.routes.reference import documented

MAX_FILE_BYTES = 200 * 2**20
MAX_UPLOADS = 8  # at once, since each is a temporary file until it is whole
MAX_NAME_CHARACTERS = 255
MAX_LISTED_FILES = 10_000
MAX_LISTED_BATCHES = 100

_FORM_BYTES = 2**16  # of an upload's body, beside the file

_UPLOAD_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": ["batch"]},
    },
}
_UPLOAD = {"requestBody": {"content": {"multipart/form-data": {"schema": _UPLOAD_SCHEMA}}}}


def batch_routes(engines: Engines) -> APIRouter:
    """This also resumes whatever batches the data directory holds."""
    warn_of_unowned(engines.settings.data_dir, engines.settings.api_key)
    store = KeyStore(engines.settings.data_dir, engines.settings.api_key)
    batches, uploads = Batches(engines, store), asyncio.Semaphore(MAX_UPLOADS)
    batches.wake()
    router = APIRouter(prefix="/v1")

    async def respond(work: Callable[..., object], *arguments: object) -> Response:
        """The work is done off the event loop, since it waits for the disk."""
        try:
            done = await asyncio.to_thread(work, *arguments)
        except NotFound as error:
            return json_response(error_reply(404, str(error), code="not_found"), 404)
        except DiskTrouble as error:
            return json_response(error_reply(507, str(error), code="storage"), 507)
        # A batch may be ready: a new one, one that was short of disk, or one whose server died.
        batches.wake()
        return done if isinstance(done, Response) else json_response(done)

    @router.post("/files", **documented(shapes.FileObject), openapi_extra=_UPLOAD)
    async def upload_file(request: Request) -> Response:
        """Store a file of requests, one on each line."""
        if uploads.locked():
            raise Overloaded(f"{MAX_UPLOADS} uploads are already under way; try again shortly")
        async with uploads:
            form = await _read_form(request)
            try:
                file = _file_of(form)
                name = (file.filename or "")[:MAX_NAME_CHARACTERS]
                return await respond(store.add_file, file.file, file.size or 0, name)
            finally:
                await form.close()

    @router.get("/files", **documented(shapes.FileList))
    async def list_files(
        after: str = "", limit: str = "10000", order: str = "desc", purpose: str = ""
    ) -> Response:
        """List uploaded files and batches' outputs."""
        if order not in ("asc", "desc"):
            raise InvalidRequest(f"order must be asc or desc; got {reprlib.repr(order)}", "order")
        count = _limit(limit, MAX_LISTED_FILES)
        return await respond(store.page, "files", after, count, order == "desc", purpose)

    @router.get("/files/{file_id}", **documented(shapes.FileObject))
    async def get_file(file_id: str) -> Response:
        """Describe a file."""
        return await respond(store.file, file_id)

    @router.get("/files/{file_id}/content", response_class=FileResponse)
    async def download_file(file_id: str) -> Response:
        """Send a file's contents."""
        return await respond(_contents, store, file_id)

    @router.delete("/files/{file_id}", **documented(shapes.FileDeleted))
    async def delete_file(file_id: str) -> Response:
        """Delete a file that no unfinished batch needs."""
        return await respond(store.delete_file, file_id)

    @router.post("/batches", **documented(shapes.Batch, shapes.BatchRequest))
    async def create_batch(request: Request) -> Response:
        """Run a file's requests as background work. The batch outlives a restart."""
        body = await read_body(request)
        return await respond(lambda: batches.create(shapes.BatchRequest.parse(body)))

    @router.get("/batches", **documented(shapes.BatchList))
    async def list_batches(after: str = "", limit: str = "20") -> Response:
        """List batches, newest first."""
        return await respond(store.page, "batches", after, _limit(limit, MAX_LISTED_BATCHES))

    @router.get("/batches/{batch_id}", **documented(shapes.Batch))
    async def get_batch(batch_id: str) -> Response:
        """Say how far a batch has got."""
        return await respond(store.batch, batch_id)

    @router.post("/batches/{batch_id}/cancel", **documented(shapes.Batch))
    async def cancel_batch(batch_id: str) -> Response:
        """Stop a batch. The rows that are done become its output."""
        return await respond(batches.cancel, batch_id)

    return router


def _contents(store: KeyStore, file_id: str) -> Response:
    name, path = store.file(file_id)["filename"], store.file_path(file_id)
    if not path.is_file():
        raise NotFound(f"the contents of {file_id} are gone from the data directory")
    headers = {"X-Content-Type-Options": "nosniff"}  # an upload is never a page
    return FileResponse(path, 200, headers, "application/octet-stream", filename=name)


def _limit(given: str, most: int) -> int:
    if not (given.isascii() and given.isdigit() and len(given) < 9 and 1 <= int(given) <= most):
        raise InvalidRequest(f"limit must be from 1 to {most}; got {reprlib.repr(given)}", "limit")
    return int(given)


async def _read_form(request: Request) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("send a multipart form, as in curl -F purpose=batch -F file=@in.jsonl")
    _check_size(int(request.headers.get("content-length", 0)) - _FORM_BYTES)
    try:
        return await MultiPartParser(
            request.headers, _pieces(request), max_files=1, max_fields=8
        ).parse()
    except MultiPartException as error:
        raise InvalidRequest(f"the form cannot be read: {error.message}") from None
    except ClientDisconnect:
        raise Aborted("the client left before it had sent its file") from None
    except OSError as error:
        raise HTTPException(507, f"cannot write a temporary file: {error.strerror}") from None


async def _pieces(request: Request) -> AsyncGenerator[bytes, None]:
    size_bytes = 0
    async for piece in request.stream():
        size_bytes += len(piece)
        _check_size(size_bytes - _FORM_BYTES)  # a chunked body declares no length
        yield piece


def _file_of(form: FormData) -> UploadFile:
    file = form.get("file")
    if not isinstance(file, UploadFile):
        raise InvalidRequest("the form needs a whole file, in the field called file", "file")
    if form.get("purpose") != "batch":
        raise InvalidRequest("purpose must be batch", "purpose")
    if any(key.startswith("expires_after") for key in form):
        raise InvalidRequest("expires_after is not supported; leave it out", "expires_after")
    _check_size(file.size or 0)
    return file


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise HTTPException(413, f"the file is over the limit of {MAX_FILE_BYTES / 2**20:g} MiB")
