"""Sends a request's events to its client, whole or as a stream, and notices if the client goes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline.engine.outputs import Delta, Ending, Event
from paceline.errors import Aborted
from paceline.protocols.openai.shapes import RequestTiming
from paceline.protocols.wire import to_json_in_slices
from paceline.server.http.request_log import note_ending
from paceline.server.relay import Inbox, Relay

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds tokens back
}
KEEP_ALIVE_SECONDS = 5.0
_LOGPROB_DEPTH = 5  # how deep one token's entry lies: choices[0].logprobs.content[0]
_GONE = "the client closed the connection"

_Result = TypeVar("_Result")


def json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(
        to_json_in_slices(document, _LOGPROB_DEPTH), status, headers, "application/json"
    )


def timed_response(document: Mapping[str, Any], headers: Mapping[str, str]) -> Response:
    return json_response(document, headers={**headers, **server_timing(document["timing"])})


def server_timing(timing: RequestTiming) -> dict[str, str]:
    """The header. Its total less its inference is the time not spent in a step."""
    inference_ms = timing["prefill_ms"] + timing["decode_ms"]
    parts = {"queue": timing["queue_ms"], "inference": inference_ms, "total": timing["total_ms"]}
    return {"Server-Timing": ", ".join(f"{name};dur={ms:.3f}" for name, ms in parts.items())}


async def unless_client_leaves(request: Request, work: Future[_Result]) -> _Result:
    """A thread's result. If the client goes first, work that has not begun is never done."""
    result = asyncio.wrap_future(work)
    disconnect: asyncio.Future[Any] = asyncio.create_task(wait_for_disconnect(request.receive))
    try:
        await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise Aborted(_GONE)
        return result.result()
    finally:
        disconnect.cancel()
        result.cancel()
        del result, work  # an error's traceback holds this frame, and these hold the error


async def wait_for_ending(relay: Relay, inbox: Inbox, request: Request) -> Ending:
    """The one event of a request that is not streamed."""
    with _while_connected(relay, inbox, request.receive):
        (ending,) = await inbox.take()
    assert not isinstance(ending, Delta)
    note_ending(request.scope, ending)
    return ending


class EventStream(Response):
    """Server-sent events, written by `render` as they come.

    Clients and proxies give up on a silent stream, so while a request waits it gets `keep_alive`.
    """

    def __init__(
        self,
        relay: Relay,
        inbox: Inbox,
        render: Callable[[list[Event]], Awaitable[str]],
        keep_alive: Callable[[], str],
        headers: Mapping[str, str],
    ) -> None:
        self._keep_alive = keep_alive
        self._relay = relay
        self._inbox = inbox
        self._render = render
        self.background = None
        self.status_code = 200
        self.raw_headers = Headers({**_STREAM_HEADERS, **headers}).raw

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _while_connected(self._relay, self._inbox, receive):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            ticker = asyncio.create_task(self._tick())
            try:
                await self._send_events(scope, send)
            finally:
                ticker.cancel()

    async def _send_events(self, scope: Scope, send: Send) -> None:
        more, sent_at = True, time.monotonic()
        while more:
            events = await self._inbox.take()
            if events and not isinstance(events[-1], Delta):
                more = False
                note_ending(scope, events[-1])
            text = await self._render(events)
            if more and not text:
                if time.monotonic() - sent_at < KEEP_ALIVE_SECONDS / 2:
                    continue
                text = self._keep_alive()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            sent_at = time.monotonic()

    async def _tick(self) -> None:
        """One timer for the stream, which is cheaper than a timeout for each token."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            self._inbox.wake()


@contextmanager
def _while_connected(relay: Relay, inbox: Inbox, receive: Receive) -> Iterator[None]:
    """End the request when its client leaves, or when the code that serves it does.

    A failed write would be too late to tell: a queued request writes nothing for a long time.
    """

    def leave() -> None:
        relay.end(inbox.request_id, Aborted(_GONE))

    async def watch() -> None:
        await wait_for_disconnect(receive)
        leave()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        leave()


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
