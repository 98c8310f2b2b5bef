"""Uvicorn's HTTP/1.1, with bounds on what a connection may hold, and for how long.

Timers belong to connections, so a server that has none never wakes.
"""

import asyncio
import contextlib
import re
import resource
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from paceline.server.http.body import MAX_BODY_BYTES
from paceline.server.http.failures import refusal

IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close first
STALL_SECONDS = 60.0  # with no progress in sending a body, or in reading a reply
LEAST_BYTES_PER_SECOND = 1024  # of a body
MAX_HEAD_BYTES = 64 * 1024
MAX_HELD_BYTES = 256 * 2**20  # of all the bodies that are still arriving
USUAL_CONNECTIONS = 4096

_OTHER_FILES = 128
_FAREWELL_SECONDS = 1.0
_HTTP2_OFFER = re.compile(rb"\r\nupgrade:[ \t]*h2c[ \t]*(?=\r\n|\Z)", re.IGNORECASE)


def connection_limit(queue_limit: int | None) -> int:
    """Room for a full queue and as many again, if the process may open that many files."""
    wanted = max(USUAL_CONNECTIONS, 2 * (queue_limit or 0)) + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:  # "no limit" can be -1
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % 2**63), hard))
        wanted = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(wanted - _OTHER_FILES, wanted // 2)


class Crowd:
    """A server's connections. When it is full, the one that has kept it waiting longest goes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held_bytes = 0
        self.present: set[Connection] = set()
        self.awaited: dict[Connection, None] = {}  # those that owe a request, longest silent first


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, crowd: Crowd, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._crowd = crowd
        self._due = 0.0  # when the client must next have sent something, on the loop's clock
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._in_body = False
        self._head_bytes = 0  # received since the parser last got anywhere: headers or trailers
        self._held_bytes = 0
        self._deaf = False  # whatever else arrives is thrown away

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        crowd = self._crowd
        crowd.present.add(self)
        self._expect(IDLE_SECONDS)
        if len(crowd.present) > crowd.limit:
            message = f"the server has {crowd.limit} connections open; try again shortly"
            next(iter(crowd.awaited))._dismiss(503, message)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._leave_the_crowd()

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        head = b""
        if not self._in_body:
            # Java's HttpClient and `curl --http2` offer HTTP/2 with an ordinary request. The parser
            # would take the body for HTTP/2 and lose it, and a server may ignore the offer.
            head, blank_line, body = data.partition(b"\r\n\r\n")
            data = _HTTP2_OFFER.sub(b"", head) + blank_line + body
        if self._head_bytes + len(head) > MAX_HEAD_BYTES:
            self._dismiss(431, f"the request's headers are over {MAX_HEAD_BYTES // 1024} KiB")
            return
        self._head_bytes += len(data)
        super().data_received(data)

    # The parser's callbacks.

    def on_headers_complete(self) -> None:
        if self._deaf or (self.cycle and not self.cycle.response_complete):
            # Pipelining. Uvicorn would queue requests without end, and stop noticing a disconnect.
            # Closing after the present reply tells the client to send the others again.
            self._deaf, self.cycle.keep_alive = True, False
            return
        self._in_body, self._head_bytes = True, 0
        self._expect(STALL_SECONDS)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._deaf:
            return
        self._head_bytes = 0
        if self.cycle.response_complete:
            return  # the rest of a refused body earns no more time
        left = self._due - self.loop.time() + len(body) / LEAST_BYTES_PER_SECOND
        self._expect(min(left, STALL_SECONDS))
        super().on_body(body)
        # What is over the limit goes to disk, or nowhere.
        self._hold(min(self._held_bytes + len(body), MAX_BODY_BYTES))
        while self._crowd.held_bytes > MAX_HELD_BYTES:
            holder = next(each for each in self._crowd.awaited if each._held_bytes)
            holder._dismiss(503, "too many large requests are being received; try again shortly")

    def on_message_complete(self) -> None:
        if self._deaf:
            return
        self._in_body, self._head_bytes = False, 0
        self._hold(0)  # from here on `memory` counts it
        if not self.cycle.response_complete:
            self._expect_nothing()  # an answer may take as long as it takes
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # any byte would cancel uvicorn's timer for good
        self._expect(IDLE_SECONDS)
        self._hold(0)

    def _hold(self, body_bytes: int) -> None:
        self._crowd.held_bytes += body_bytes - self._held_bytes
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
            self._write_timer = self.loop.call_later(STALL_SECONDS, self._watch_reader, unsent)

    # A client that does not send.

    def _expect(self, seconds: float) -> None:
        self._expect_nothing()
        if self in self._crowd.present:
            self._crowd.awaited[self] = None
            self._due = self.loop.time() + seconds
            self._read_timer = self.loop.call_later(seconds, self._overdue)

    def _expect_nothing(self) -> None:
        self._crowd.awaited.pop(self, None)
        if self._read_timer:
            self._read_timer.cancel()

    def _overdue(self) -> None:
        if self.flow.read_paused or self.flow.write_paused:  # it is not the client's turn to send
            self._expect(STALL_SECONDS)
        elif self._head_bytes or self._in_body:
            self._dismiss(408, "the request was sent too slowly")
        else:
            self._dismiss(None, "")

    def _dismiss(self, status: int | None, message: str) -> None:
        """Close, and say why unless that would land in the middle of another reply."""
        if status and not (self._replying() or self.transport.is_closing()):
            scope: Any = self.scope if self._in_body else {}
            reply = refusal(scope, status, message, {"Connection": "close"})
            head = b"".join(b"%s: %s\r\n" % header for header in reply.raw_headers)
            self.transport.write(STATUS_LINE[status] + head + b"\r\n" + reply.body)
        if self.cycle:
            self.cycle.disconnected = True
        self._leave_the_crowd()
        self._deaf = True
        self.transport.close()
        self._write_timer = self.loop.call_later(_FAREWELL_SECONDS, self.transport.abort)

    def _replying(self) -> bool:
        """Whether the latest request has a reply under way, or had one before its body ended."""
        if not (self.cycle and self.cycle.response_started):
            return False
        return self._in_body or not self.cycle.response_complete

    def _leave_the_crowd(self) -> None:
        self._crowd.present.discard(self)
        self._hold(0)
        self._expect_nothing()
        if self._write_timer:
            self._write_timer.cancel()
