"""Reads a request's body, and never more of it than the limit."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from paceline.engine.outputs import Aborted

MAX_BODY_BYTES = 4 * 2**20


async def read_body(request: Request) -> bytes:
    """The body, whatever content type it claims: curl calls JSON a form unless told otherwise."""
    if request.headers.get("content-encoding", "").lower() not in ("", "identity"):
        message = "Content-Encoding is not supported; send the body uncompressed"
        raise HTTPException(415, message, {"Accept-Encoding": "identity"})
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            _check_size(len(body))  # a chunked body declares no length
    except ClientDisconnect:
        raise Aborted("the client left before it had sent its request") from None
    return bytes(body)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
