"""Uvicorn's HTTP/1.1, mended for clients that offer to switch to HTTP/2."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HTTP2_OFFER = re.compile(rb"\r\nupgrade:[ \t]*h2c[ \t]*(?=\r\n|\Z)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    """Java's HttpClient and `curl --http2` send `Upgrade: h2c` with an ordinary request.

    The parser takes whatever follows such a head for HTTP/2, and so loses the body. A server may
    ignore the offer, so it is struck out before the parser sees it.
    """

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:
            head, blank_line, body = data.partition(b"\r\n\r\n")
            data = _HTTP2_OFFER.sub(b"", head) + blank_line + body
        super().data_received(data)
