"""A streaming client that costs next to nothing, since it shares its cores with the server.

While the clock runs it only notes when bytes arrive. They are parsed once the load is over.

    replies = run(server.port, [Call(completion(prompt, 128)) for prompt in prompts], clients=16)
"""

import asyncio
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import httptools
import uvloop

Received = list[tuple[float, bytes]]  # seconds since the load began, and what arrived then


@dataclass(frozen=True)
class Call:
    body: Mapping[str, Any]
    at: float = 0.0  # seconds after the load begins
    path: str = "/v1/completions"


@dataclass
class Reply:
    """One streamed answer. Times are seconds since the load began."""

    start: float
    token_times: list[float] = field(default_factory=list)  # one for each chunk of the answer
    text: str = ""
    prompt_tokens: int = 0  # counts come from `usage`, since a chunk may hold several tokens
    cached_tokens: int = 0
    output_tokens: int = 0
    timing: Mapping[str, Any] = field(default_factory=dict)  # the server's own account
    error: str | None = None

    @property
    def end(self) -> float:
        return self.token_times[-1]

    @property
    def ttft(self) -> float:
        return self.token_times[0] - self.start

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.token_times)]


def completion(prompt: str | Sequence[int], output_tokens: int, **more: Any) -> dict[str, Any]:
    """The body of a greedy, streamed request for exactly `output_tokens` tokens."""
    return {
        "model": "benchmark",
        "prompt": prompt,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **more,
    }


def run(port: int, calls: Sequence[Call], clients: int | None = None) -> list[Reply]:
    """Send `calls` to a server on loopback, and return their replies in the same order.

    With `clients`, that many are in flight at most, and a reply's time runs from when it was
    sent. Without, it runs from its call's `at`, so that a late send cannot hide any waiting.
    """
    return [parse(*exchange) for exchange in uvloop.run(_send_all(port, calls, clients))]


async def _send_all(
    port: int, calls: Sequence[Call], clients: int | None
) -> list[tuple[float, Received]]:
    requests = [_request_bytes(call) for call in calls]
    seats = asyncio.Semaphore(clients or len(calls))
    loop = asyncio.get_running_loop()
    began = time.perf_counter()

    async def send(call: Call, request: bytes) -> tuple[float, Received]:
        await asyncio.sleep(began + call.at - time.perf_counter())
        async with seats:
            start = time.perf_counter() - began if clients else call.at
            _, recorder = await loop.create_connection(
                lambda: _Recorder(request, began), "127.0.0.1", port
            )
            await recorder.closed.wait()
            return start, recorder.received

    return await asyncio.gather(*map(send, calls, requests))


def _request_bytes(call: Call) -> bytes:
    body = json.dumps(call.body).encode()
    head = (
        f"POST {call.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


class _Recorder(asyncio.Protocol):
    def __init__(self, request: bytes, began: float) -> None:
        self.received: Received = []
        self.closed = asyncio.Event()
        self._request = request
        self._began = began

    def connection_made(self, transport: Any) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self.received.append((time.perf_counter() - self._began, data))

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()


def parse(start: float, received: Received) -> Reply:
    """Read an HTTP response that holds OpenAI's server-sent events."""
    reply, body = Reply(start), _Body(received)
    if body.status != 200:
        reply.error = f"HTTP {body.status}: {b''.join(data for _, data in body.pieces).decode()}"
        return reply
    for seconds, event in body.events():
        if "error" in event:
            reply.error = event["error"]["message"]
            return reply
        reply.timing = event.get("timing") or reply.timing
        if usage := event.get("usage"):
            reply.prompt_tokens = usage["prompt_tokens"]
            reply.output_tokens = usage["completion_tokens"]
            reply.cached_tokens = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        for choice in event["choices"]:
            delta = choice.get("delta", {})
            text = choice.get("text", delta.get("content"))
            if text or "role" not in delta:  # a chunk with only a role is no token
                reply.token_times.append(seconds)
                reply.text += text or ""
    if not reply.output_tokens:
        reply.error = "the stream ended without usage"
    return reply


class _Body:
    """A response without its HTTP framing, each piece still with the time of its arrival."""

    def __init__(self, received: Received) -> None:
        self.pieces: Received = []
        parser = httptools.HttpResponseParser(self)
        for seconds, data in received:
            self._seconds = seconds
            parser.feed_data(data)
        self.status = parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self.pieces.append((self._seconds, data))

    def events(self) -> Iterator[tuple[float, dict[str, Any]]]:
        pending = b""
        for seconds, data in self.pieces:
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    yield seconds, json.loads(line.removeprefix(b"data: "))
