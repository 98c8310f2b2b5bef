"""Uvicorn's HTTP/1.1, with bounds on what a connection may hold, and for how long.

Timers belong to connections, so a server that has none never wakes.
"""

import asyncio
import re
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from paceline.machine import allow_open_files
from paceline.server.http.body import MAX_BODY_BYTES
from paceline.server.http.failures import refusal
from paceline.server.http.request_log import date_header
from paceline.timers import Timer

IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close first
STALL_SECONDS = 60.0  # with no progress in sending a body, or in reading a reply
MIN_BYTES_PER_SECOND = 1024  # of a body
MAX_HEAD_BYTES = 64 * 1024
MAX_HELD_BYTES = 256 * 2**20  # of all the bodies that are still arriving
DEFAULT_CONNECTION_LIMIT = 4096

_OTHER_FILES = 128
_LINGER_SECONDS = 1.0
_HTTP2_OFFER = re.compile(rb"\r\nupgrade:[ \t]*h2c[ \t]*(?=\r\n|\Z)", re.IGNORECASE)


def connection_limit(queue_limit: int | None) -> int:
    """Enough for a full queue and as many again, if the process may open that many files."""
    wanted = max(DEFAULT_CONNECTION_LIMIT, 2 * (queue_limit or 0)) + _OTHER_FILES
    files = allow_open_files(wanted)
    return max(files - _OTHER_FILES, files // 2)


class ConnectionSet:
    """What a server's connections share. At a limit, the one silent for longest is closed."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held_bytes = 0
        self.open: set[Connection] = set()
        self.awaited: dict[Connection, None] = {}  # yet to send a request; longest silent first


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, peers: ConnectionSet, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._peers = peers
        self._read_timer: Timer | None = None
        self._write_timer: Timer | None = None
        self._in_body = False
        self._head_bytes = 0  # of the headers or trailers that are now arriving
        self._held_bytes = 0
        self._discarding = False  # whatever else arrives is thrown away

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        peers = self._peers
        peers.open.add(self)
        self._start_read_timer(IDLE_SECONDS, idle=True)
        if len(peers.open) > peers.limit:
            message = f"the server has {peers.limit} connections open; try again shortly"
            next(iter(peers.awaited))._close_with(503, message)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._release()

    def data_received(self, data: bytes) -> None:
        if self._discarding:
            return
        head = b""
        if not self._in_body:
            # Java's HttpClient and `curl --http2` offer HTTP/2 with an ordinary request. The parser
            # would take the body for HTTP/2 and lose it, and a server may ignore the offer.
            head, blank_line, body = data.partition(b"\r\n\r\n")
            data = _HTTP2_OFFER.sub(b"", head) + blank_line + body
        if self._head_bytes + len(head) > MAX_HEAD_BYTES:
            self._close_with(431, f"the request's headers are over {MAX_HEAD_BYTES // 1024} KiB")
            return
        self._head_bytes += len(data)
        super().data_received(data)

    def send_400_response(self, msg: str) -> None:
        self._close_with(400, "the request is not valid HTTP")

    # The parser's callbacks.

    def on_headers_complete(self) -> None:
        if self._discarding or (self.cycle and not self.cycle.response_complete):
            # Pipelining. Uvicorn would queue requests without end, and stop noticing a disconnect.
            # Closing after the present reply tells the client to send the others again.
            self._discarding, self.cycle.keep_alive = True, False
            return
        self._in_body, self._head_bytes = True, 0
        self._start_read_timer(STALL_SECONDS)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._discarding:
            return
        self._head_bytes = 0
        if self.cycle.response_complete:
            return  # the rest of a refused body earns no more time
        if timer := self._read_timer:
            earned_seconds = len(body) / MIN_BYTES_PER_SECOND
            timer.seconds_left = min(timer.seconds_left + earned_seconds, STALL_SECONDS)
            self._peers.awaited[self] = self._peers.awaited.pop(self)  # now the last in order
        super().on_body(body)
        # Past that size a body holds no more memory: an upload is on disk, and others are refused.
        self._set_held_bytes(min(self._held_bytes + len(body), MAX_BODY_BYTES))
        while self._peers.held_bytes > MAX_HELD_BYTES:
            holder = next(each for each in self._peers.awaited if each._held_bytes)
            holder._close_with(503, "too many large requests are being received; try again shortly")

    def on_message_complete(self) -> None:
        if self._discarding:
            return
        self._in_body, self._head_bytes = False, 0
        self._set_held_bytes(0)  # from here on `memory` counts it
        if not self.cycle.response_complete:
            self._stop_read_timer()  # an answer may take as long as it takes
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # ours replaces it: one byte cancels uvicorn's
        self._start_read_timer(IDLE_SECONDS, idle=True)
        self._set_held_bytes(0)

    def _set_held_bytes(self, body_bytes: int) -> None:
        self._peers.held_bytes += body_bytes - self._held_bytes
        self._held_bytes = body_bytes

    # A client that does not read.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _watch_reader(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._write_timer = Timer(STALL_SECONDS, lambda: self._watch_reader(unsent))

    # A client that does not send.

    def _start_read_timer(self, seconds: float, idle: bool = False) -> None:
        self._stop_read_timer()
        if self in self._peers.open:
            self._peers.awaited[self] = None
            self._read_timer = Timer(seconds, self._on_read_timeout, sleepy=idle)

    def _stop_read_timer(self) -> None:
        self._peers.awaited.pop(self, None)
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _on_read_timeout(self) -> None:
        if self.flow.read_paused or self.flow.write_paused:  # it is not the client's turn to send
            self._start_read_timer(STALL_SECONDS)
        elif self._head_bytes or self._in_body:
            self._close_with(408, "the request was sent too slowly")
        else:
            self._close_with(None, "")

    def _close_with(self, status: int | None, message: str) -> None:
        """Close, and say why unless that would land in the middle of another reply."""
        if status and not (self._replying() or self.transport.is_closing()):
            scope: Any = self.scope if self._in_body else {}
            reply = refusal(scope, status, message, {"Connection": "close"})
            head = b"".join(
                b"%s: %s\r\n" % header for header in [*reply.raw_headers, date_header()]
            )
            self.transport.write(STATUS_LINE[status] + head + b"\r\n" + reply.body)
        if self.cycle:
            self.cycle.disconnected = True
        self._release()
        self._discarding = True
        self.transport.close()
        self._write_timer = Timer(_LINGER_SECONDS, self.transport.abort)

    def _replying(self) -> bool:
        """Whether the latest request has a reply under way, or had one before its body ended."""
        if not (self.cycle and self.cycle.response_started):
            return False
        return self._in_body or not self.cycle.response_complete

    def _release(self) -> None:
        self._peers.open.discard(self)
        self._set_held_bytes(0)
        self._stop_read_timer()
        if self._write_timer:
            self._write_timer.cancel()
