"""Carries one request to a replica and its reply back, and says so clearly if that breaks off."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any
from urllib.parse import quote

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.types import Scope, Send
from yarl import URL

from paceline.cluster.serve.roster import SECRET_HEADER, TICKET_HEADER, Address
from paceline.errors import Aborted, PacelineError, Unavailable
from paceline.server.http.failures import error_response, stream_ending
from paceline.server.http.responses import wait_for_disconnect

REPLICA_HEADER = "x-replica"

Dispatch = Callable[["ProxiedRequest"], Coroutine[Any, Any, None]]

# The front has dealt with the rest: what marks a browser, the body's encoding, the connection.
_REQUEST_HEADERS = ("authorization", "x-api-key", "content-type", "host", "range", "if-range")
_HOP_BY_HOP_HEADERS = (b"connection", b"transfer-encoding", b"date", b"server")
_EVENT_ENDS = {"text/event-stream": b"\n\n", "application/x-ndjson": b"\n"}  # by media type


def open_session() -> aiohttp.ClientSession:
    """With no limit of its own on connections or time: the replicas have those."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["content-type"],
    )


def headers_for(address: Address, request: Request) -> dict[str, str]:
    given = request.headers
    # aiohttp writes UTF-8, so this gives the replica the very bytes of a key that is not ASCII.
    kept = {
        name: given[name].encode("latin-1").decode(errors="replace")
        for name in _REQUEST_HEADERS
        if name in given
    }
    return kept | {SECRET_HEADER: address.secret}


def url_for(address: Address, scope: Scope) -> URL:
    """From the decoded path, so that the replica routes by just what the guards saw."""
    query = scope["query_string"].decode("latin-1")
    return URL(f"{address.url}{quote(scope['path'])}?{query}", encoded=True)


class ReplicaLost(Unavailable):
    def __init__(self, address: Address) -> None:
        super().__init__(
            f"replica {address.name} stopped before the answer was complete; try again"
        )


class ProxiedRequest:
    """A request to a replica, and its reply. With no `body`, that is passed on as it arrives."""

    def __init__(self, request: Request, body: bytes | None, send: Send) -> None:
        self._request = request
        self._body = body
        self._send = send
        self._error: asyncio.Future[PacelineError] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []
        self._replying = self._streaming = self._complete = False
        self.reached_a_replica = False

    async def run(self, dispatch: Dispatch) -> PacelineError | None:
        """Run `dispatch`, which calls `send_to`. If it is ended early, tell the client why."""
        main = self.spawn(dispatch(self))
        either: list[asyncio.Future[Any]] = [main, self._error]
        if self._body is not None:
            self.spawn(self._watch_the_client())
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in self._tasks:
                task.cancel()  # which closes the connection, and so frees the replica's seat
        if self._complete or not self._error.done():
            if main.done():
                main.result()
            return None
        await self._report(self._error.result())
        return self._error.result()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` until this request ends."""
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    def end(self, error: PacelineError) -> None:
        if not self._error.done():
            self._error.set_result(error)

    async def send_to(
        self, session: aiohttp.ClientSession, address: Address, ticket: str = ""
    ) -> None:
        request, body = self._request, self._body
        headers = headers_for(address, request) | {TICKET_HEADER: ticket}
        if body is None and (length := request.headers.get("content-length")):
            headers["content-length"] = length
        self.reached_a_replica = True
        try:
            async with session.request(
                request.method,
                url_for(address, request.scope),
                headers=headers,
                data=self._pieces() if body is None else body or None,
                allow_redirects=False,
            ) as reply:
                await self._pass_back(reply, address)
        except aiohttp.ClientError:
            self.end(ReplicaLost(address))

    async def _pass_back(self, reply: aiohttp.ClientResponse, address: Address) -> None:
        lowered = ((name.lower(), value) for name, value in reply.raw_headers)
        headers = [header for header in lowered if header[0] not in _HOP_BY_HOP_HEADERS]
        headers.append((REPLICA_HEADER.encode(), address.name.encode()))
        self._replying, self._streaming = True, reply.content_type in _EVENT_ENDS
        await self._send(
            {"type": "http.response.start", "status": reply.status, "headers": headers}
        )
        unsent = b""
        while not self._complete:
            ready = unsent + await reply.content.readany()
            last, unsent = reply.content.at_eof(), b""
            if self._streaming and not last:  # only whole events, so that an error can follow any
                events, end, unsent = ready.rpartition(_EVENT_ENDS[reply.content_type])
                ready = events + end
            await self._send({"type": "http.response.body", "body": ready, "more_body": not last})
            self._complete = last

    async def _report(self, error: PacelineError) -> None:
        """A reply that has begun and is no stream can only be cut short."""
        scope = self._request.scope
        if not self._replying:
            await error_response(scope, error)(scope, self._request.receive, self._send)
        elif self._streaming:
            event = stream_ending(scope, error).encode()
            await self._send({"type": "http.response.body", "body": event})

    async def _pieces(self) -> AsyncIterator[bytes]:
        with contextlib.suppress(ClientDisconnect):
            async for piece in self._request.stream():
                yield piece
            return
        self.end(Aborted("the client left before it had sent its request"))
        raise ConnectionAbortedError  # or the replica would take what it has for the whole

    async def _watch_the_client(self) -> None:
        await wait_for_disconnect(self._request.receive)
        self.end(Aborted("the client closed the connection"))
