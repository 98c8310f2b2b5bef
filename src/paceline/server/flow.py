"""What every route that uses the engine does: read, translate, submit, then wait or stream."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Completion, Delta, Event
from paceline.errors import InvalidRequest, Overloaded, PacelineError
from paceline.models import Task
from paceline.protocols.wire import KEEP_ALIVE, read_object
from paceline.records import Logprobs
from paceline.server.http.body import read_body
from paceline.server.http.failures import error_response
from paceline.server.http.memory import footprint_bytes, reserve, vector_bytes
from paceline.server.http.request_log import note_model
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
_FEW_VECTOR_VALUES = 1024

# One thread, so that a burst of long prompts takes at most one core from the batch.
_text_worker = ThreadPoolExecutor(1, "paceline-text")
_chat_worker = ThreadPoolExecutor(1, "paceline-chat")  # so that no short chat waits for those
_bulk_worker = ThreadPoolExecutor(1, "paceline-bulk")  # no long one for texts to embed
_reply_worker = ThreadPoolExecutor(1, "paceline-reply")  # and no stream for any

_Result = TypeVar("_Result")


def is_long(body: bytes) -> bool:
    return len(body) > _SHORT_BODY_BYTES


async def text_work(
    request: Request,
    work: Callable[[], _Result],
    long: bool,
    chat: bool = False,
    bulk: bool = False,
) -> _Result:
    """Parse and tokenise: off the event loop if it is `long`, or may render the `chat` template."""
    if not (long or chat):
        return work()
    worker = _bulk_worker if bulk else _text_worker if long else _chat_worker
    pending = [work]
    try:
        return await unless_client_leaves(request, worker.submit(lambda: pending.pop()()))
    finally:
        pending.clear()  # cancelled work stays in the worker's queue, and would keep its body there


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


class Streamable(Translated, Protocol):
    def event(self, event: Event) -> str: ...


def exchange_of(reply: Streamable, keep_alive: Callable[[], str] = lambda: KEEP_ALIVE) -> Exchange:
    return replace(unstreamed_exchange_of(reply), event=reply.event, keep_alive=keep_alive)


def unstreamed_exchange_of(reply: Translated) -> Exchange:
    headers = {"X-Request-Id": reply.submission.id}

    def whole(completion: Completion) -> Response:
        return timed_response(reply.whole(completion), headers)

    return Exchange(reply.submission, whole, stream_headers=headers)


class Flow:
    """A refusal is raised as a `PacelineError`, before any of a reply has been sent."""

    def __init__(
        self,
        engines: Engines,
        relay: Relay,
        rename: Callable[[str | None], str | None] = lambda name: name,
    ) -> None:
        """`rename` is for a protocol that has model names of its own."""
        self._engines = engines
        self._relay = relay
        self._rename = rename

    async def serve(
        self,
        request: Request,
        translate: Callable[[Engine, bytes, float], Exchange],
        chat: bool = False,
        is_long: Callable[[bytes], bool] = is_long,
        task: Task = "generate",
    ) -> Response:
        """`translate` takes the engine that the body names, the body, and when that was received on
        the monotonic clock."""
        received, engine = time.monotonic(), None
        try:
            body = await read_body(request)
            work = partial(text_work, request, long=is_long(body), bulk=task != "generate")
            if len(self._engines) == 1:  # its protocol checks the name, so the body is read once
                engine = self._engines.choose(None, task)
            else:
                engine = await work(lambda: self._choose(request, _name_in(body), task))
            engine.check_available()  # under overload, spend nothing on a refusal
            exchange = await work(partial(translate, engine, body, received), chat=chat)
            return await self._answer(request, engine, exchange)
        except Overloaded:
            (engine or self._engines[0]).history.add_refusal(time.monotonic())
            raise

    async def serve_text(
        self,
        request: Request,
        answer: Callable[[Engine, dict[str, Any]], str],
        is_long: Callable[[bytes], bool] = is_long,
        task: Task | None = "generate",
    ) -> Response:
        """For a route that needs the tokenizer and template, but no seat. `answer` gives JSON."""
        body = await read_body(request)

        def work() -> str:
            given = read_object(body)
            name = given.get("model") if len(self._engines) > 1 else None
            return answer(self._choose(request, name, task), given)

        text = await text_work(request, work, is_long(body), chat=True)
        return Response(text, media_type="application/json")

    def _choose(self, request: Request, name: object, task: Task | None) -> Engine:
        """A name that is not text is left for the protocol to refuse, in its own words."""
        engine = self._engines.choose(self._rename(name if isinstance(name, str) else None), task)
        if len(self._engines) > 1:
            note_model(request.scope, engine.name)
        return engine

    async def _answer(self, request: Request, engine: Engine, exchange: Exchange) -> Response:
        submission = exchange.submission
        reserve(footprint_bytes(submission) + vector_bytes(submission, engine.texts.dimensions))
        if submission.grammar:  # a short schema can still be slow to compile
            compile = engine.compiler.compile
            submission.matcher = await unless_client_leaves(request, compile(submission.grammar))
        if exchange.first:
            first, take = exchange.first
            reserve(footprint_bytes(first))
            ending = await wait_for_ending(self._relay, self._relay.open(engine, first), request)
            if not isinstance(ending, Completion):
                return _failed(request, first, ending)
            take(ending)
        inbox = self._relay.open(engine, submission)
        if submission.stream:
            assert exchange.event
            render = partial(self._render, exchange.event)
            return EventStream(
                self._relay, inbox, render, exchange.keep_alive, exchange.stream_headers
            )
        ending = await wait_for_ending(self._relay, inbox, request)
        if not isinstance(ending, Completion):
            return _failed(request, submission, ending)
        long = _has_many_logprobs(ending.choices) or ending.vectors.size > _FEW_VECTOR_VALUES
        return await self._write(lambda: exchange.whole(ending), long)

    async def _render(self, event: Callable[[Event], str], events: list[Event]) -> str:
        deltas = [each for each in events if isinstance(each, Delta) and each.logprobs]
        return await self._write(lambda: "".join(map(event, events)), _has_many_logprobs(deltas))

    async def _write(self, work: Callable[[], _Result], long: bool) -> _Result:
        """Write a reply: off the event loop if it is `long`."""
        if not long:
            return work()
        with self._relay.writing():
            return await asyncio.wrap_future(_reply_worker.submit(work))


def _name_in(body: bytes) -> object:
    try:
        return read_object(body).get("model")
    except InvalidRequest:
        return None  # the protocol says what is wrong with it, in its own words


def _failed(request: Request, submission: Submission, error: PacelineError) -> Response:
    response = error_response(request.scope, error)
    response.headers["X-Request-Id"] = submission.id  # by which /requests tells its story
    return response


def _has_many_logprobs(parts: Sequence[Choice | Delta]) -> bool:
    return sum(map(_logprobs, parts)) > _FEW_LOGPROBS


def _logprobs(part: Choice | Delta) -> int:
    own = [part.logprobs] if isinstance(part.logprobs, Logprobs) else part.logprobs
    runs = filter(None, (own, part.prompt_logprobs))
    return sum(len(run) * (1 + len(run[0].top) + len(run[0].labels)) for run in runs)
