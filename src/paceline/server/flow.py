"""What every route that uses the engine does: read, translate, submit, then wait or stream."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from paceline.engine.engine import Engine
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Completion, Delta, Event
from paceline.errors import Overloaded, PacelineError
from paceline.protocols.wire import KEEP_ALIVE, read_object
from paceline.records import Logprobs
from paceline.server.http.body import read_body
from paceline.server.http.failures import error_response
from paceline.server.http.memory import footprint_bytes, reserve
from paceline.server.http.responses import (
    EventStream,
    timed_response,
    unless_client_leaves,
    wait_for_ending,
)
from paceline.server.relay import Relay

# Work up to these sizes takes about a millisecond, so it is done on the event loop.
_SHORT_BODY_BYTES = 2048
_FEW_LOGPROBS = 256

# One thread, so that a burst of long prompts takes at most one core from the batch.
_text_worker = ThreadPoolExecutor(1, "paceline-text")
_chat_worker = ThreadPoolExecutor(1, "paceline-chat")  # so that no short chat waits for those
_reply_worker = ThreadPoolExecutor(1, "paceline-reply")  # and no stream either

_Result = TypeVar("_Result")


def is_long(body: bytes) -> bool:
    return len(body) > _SHORT_BODY_BYTES


async def text_work(
    request: Request, work: Callable[[], _Result], long: bool, chat: bool = False
) -> _Result:
    """Parse and tokenise: off the event loop if it is `long`, or may render the `chat` template."""
    if not (long or chat):
        return work()
    worker = _text_worker if long else _chat_worker
    pending = [work]
    try:
        return await unless_client_leaves(request, worker.submit(lambda: pending.pop()()))
    finally:
        pending.clear()  # cancelled work stays in the worker's queue, and would keep its body there


async def serve_text_work(
    request: Request,
    answer: Callable[[dict[str, Any]], str],
    is_long: Callable[[bytes], bool] = is_long,
) -> Response:
    """For a route that needs the tokenizer and the template, but no seat. `answer` gives JSON."""
    body = await read_body(request)
    text = await text_work(request, lambda: answer(read_object(body)), is_long(body), chat=True)
    return Response(text, media_type="application/json")


@dataclass(slots=True)
class Exchange:
    """A request as a protocol has translated it, and how that protocol writes the reply."""

    submission: Submission
    whole: Callable[[Completion], Response]
    event: Callable[[Event], str] | None = None  # for a stream
    stream_headers: Mapping[str, str] = field(default_factory=dict)
    keep_alive: Callable[[], str] = lambda: KEEP_ALIVE
    # What the engine must have run before `submission`, and who takes its completion.
    first: tuple[Submission, Callable[[Completion], None]] | None = None


class Translated(Protocol):
    """A protocol's reply-to-be, whose whole document has `timing`."""

    submission: Submission

    def whole(self, completion: Completion) -> Mapping[str, Any]: ...

    def event(self, event: Event) -> str: ...


def exchange_of(reply: Translated, keep_alive: Callable[[], str] = lambda: KEEP_ALIVE) -> Exchange:
    headers = {"X-Request-Id": reply.submission.id}

    def whole(completion: Completion) -> Response:
        return timed_response(reply.whole(completion), headers)

    return Exchange(reply.submission, whole, reply.event, headers, keep_alive)


class Flow:
    """A refusal is raised as a `PacelineError`, before any of a reply has been sent."""

    def __init__(self, engine: Engine, relay: Relay) -> None:
        self._engine = engine
        self._relay = relay

    async def serve(
        self,
        request: Request,
        translate: Callable[[bytes, float], Exchange],
        chat: bool = False,
        is_long: Callable[[bytes], bool] = is_long,
    ) -> Response:
        """`translate` takes the body, and when it was received on the monotonic clock."""
        received = time.monotonic()
        try:
            body = await read_body(request)
            self._engine.check_available()  # under overload, spend nothing on a refusal
            long = is_long(body)
            exchange = await text_work(request, lambda: translate(body, received), long, chat)
            return await self._answer(request, exchange)
        except Overloaded:
            self._engine.history.add_refusal(time.monotonic())
            raise

    async def _answer(self, request: Request, exchange: Exchange) -> Response:
        submission = exchange.submission
        reserve(footprint_bytes(submission))
        if submission.grammar:  # a short schema can still be slow to compile
            compile = self._engine.compiler.compile
            submission.matcher = await unless_client_leaves(request, compile(submission.grammar))
        if exchange.first:
            first, take = exchange.first
            reserve(footprint_bytes(first))
            ending = await wait_for_ending(self._relay, self._relay.open(first), request)
            if not isinstance(ending, Completion):
                return _failed(request, first, ending)
            take(ending)
        inbox = self._relay.open(submission)
        if submission.stream:
            assert exchange.event
            render = partial(self._render, exchange.event)
            return EventStream(
                self._relay, inbox, render, exchange.keep_alive, exchange.stream_headers
            )
        ending = await wait_for_ending(self._relay, inbox, request)
        if not isinstance(ending, Completion):
            return _failed(request, submission, ending)
        return await self._write(lambda: exchange.whole(ending), ending.choices)

    async def _render(self, event: Callable[[Event], str], events: list[Event]) -> str:
        deltas = [each for each in events if isinstance(each, Delta) and each.logprobs]
        return await self._write(lambda: "".join(map(event, events)), deltas)

    async def _write(self, work: Callable[[], _Result], parts: Sequence[Choice | Delta]) -> _Result:
        """Write a reply: off the event loop if its `parts` have many logprobs."""
        if sum(map(_logprobs, parts)) <= _FEW_LOGPROBS:
            return work()
        with self._relay.writing():
            return await asyncio.wrap_future(_reply_worker.submit(work))


def _failed(request: Request, submission: Submission, error: PacelineError) -> Response:
    response = error_response(request.scope, error)
    response.headers["X-Request-Id"] = submission.id  # by which /requests tells its story
    return response


def _logprobs(part: Choice | Delta) -> int:
    own = [part.logprobs] if isinstance(part.logprobs, Logprobs) else part.logprobs
    runs = filter(None, (own, part.prompt_logprobs))
    return sum(len(run) * (1 + len(run[0].top) + len(run[0].labels)) for run in runs)
