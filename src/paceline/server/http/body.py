"""Reads a request's body, and never more of it than the limit, compressed or not."""

import asyncio
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from paceline.errors import Aborted
from paceline.server.http.memory import reserve

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = 4 * 2**20
MAX_FRAMES = 64  # empty ones add no bytes, but each takes time

# One thread, so that however many bodies arrive together, one at a time can swell.
_decompression_worker = ThreadPoolExecutor(1, "paceline-unpack")


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "deflate": zlib.decompressobj,
}


async def read_body(request: Request) -> bytes:
    """The body, whatever content type it claims: curl calls JSON a form unless told otherwise."""
    encoding = ",".join(request.headers.getlist("content-encoding")).strip().lower()
    if encoding not in ("", "identity", *_DECOMPRESSORS):
        known = ", ".join(_DECOMPRESSORS)
        message = f"Content-Encoding must be one of {known}, or left out"
        raise HTTPException(415, message, {"Accept-Encoding": known})
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            _check_size(len(body))  # a chunked body declares no length
    except ClientDisconnect:
        raise Aborted("the client left before it had sent its request") from None
    reserve(len(body))
    if encoding not in _DECOMPRESSORS:
        return bytes(body)
    decompressed = await asyncio.wrap_future(
        _decompression_worker.submit(_decompress, bytes(body), encoding)
    )
    reserve(len(decompressed))
    return decompressed


def _decompress(compressed: bytes, encoding: str) -> bytes:
    """Stops one byte past the limit, so a small body that would swell to gigabytes costs little."""
    body = bytearray()
    try:
        for _ in range(MAX_FRAMES):
            frame = _DECOMPRESSORS[encoding]()
            body += frame.decompress(compressed, MAX_BODY_BYTES + 1 - len(body))
            _check_size(len(body))
            if not frame.eof:
                raise HTTPException(400, f"the body's {encoding} data is cut short")
            compressed = frame.unused_data
            if not compressed:
                return bytes(body)
    except (zlib.error, zstd.ZstdError) as error:
        raise HTTPException(400, f"the body is not valid {encoding} data: {error}") from None
    raise HTTPException(400, f"the body has more than {MAX_FRAMES} {encoding} frames")


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
