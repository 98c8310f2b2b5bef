"""Carries the engine's reports to the event loop, and each event to the request that it is for."""

import asyncio
import contextlib
from collections.abc import Iterator

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Delta, Event, Report
from paceline.errors import Aborted, PacelineError, Unavailable

MAX_UNREAD_TOKENS = 4096
"""How far a stream may run ahead of its reader, beyond what the socket's buffers hold."""

_WATCH_SECONDS = 0.5


class Inbox:
    """One request's events. Whatever happens, the last one is an ending."""

    def __init__(self, request_id: str, engine: Engine) -> None:
        self.request_id = request_id
        self.engine = engine
        self.unread: list[Event] = []
        self._filled = asyncio.Event()

    def put(self, event: Event) -> None:
        self.unread.append(event)
        self._filled.set()

    def wake(self) -> None:
        """Have `take` return, even with nothing."""
        self._filled.set()

    async def take(self) -> list[Event]:
        """All that is unread, so that a reader who fell behind catches up in one write."""
        await self._filled.wait()
        self._filled.clear()
        events, self.unread = self.unread, []
        return events


class Relay:
    """The event loop's side of the engines."""

    _loop: asyncio.AbstractEventLoop  # known from the first request on

    def __init__(self, engines: Engines) -> None:
        self._engines = engines
        self._inboxes: dict[str, Inbox] = {}  # the requests that have not ended
        self._writes = 0
        self._emptier = asyncio.Event()
        self._watchdog: asyncio.TimerHandle | None = None

    def open(self, engine: Engine, submission: Submission) -> Inbox:
        """Hand a request to the engine, which may refuse it here and now."""
        self._loop = asyncio.get_running_loop()
        engine.submit(submission, self._listen)
        inbox = self._inboxes[submission.id] = Inbox(submission.id, engine)
        self._watchdog = self._watchdog or self._loop.call_later(_WATCH_SECONDS, self._watch)
        return inbox

    def end(self, request_id: str, error: PacelineError) -> None:
        """End a request now, unless it has ended. This does not wait for the engine's step."""
        if inbox := self._inboxes.get(request_id):
            inbox.engine.abort(request_id, error)
            self._close(request_id, error)

    def end_all(self, error: PacelineError) -> None:
        for request_id in list(self._inboxes):
            self.end(request_id, error)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Hold up a drain for a reply that is still being written, though its request has ended."""
        self._writes += 1
        try:
            yield
        finally:
            self._writes -= 1
            self._emptier.set()

    async def wait_until_empty(self, seconds: float) -> None:
        """Return when every request has ended and has its reply written, or after `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._inboxes or self._writes:
                    self._emptier.clear()
                    await self._emptier.wait()

    def _listen(self, report: Report) -> None:
        """Runs on the engine's thread. All requests share it, so a step wakes the loop once."""
        with contextlib.suppress(RuntimeError):  # the loop has closed, and its clients are gone
            self._loop.call_soon_threadsafe(self._distribute, report)

    def _distribute(self, report: Report) -> None:
        for request_id, event in report:
            inbox = self._inboxes.get(request_id)
            if inbox is None:
                continue  # it was ended on this side while the step ran
            if not isinstance(event, Delta):
                self._close(request_id, event)
            elif len(inbox.unread) < MAX_UNREAD_TOKENS:
                inbox.put(event)
            else:
                behind = f"the client fell {MAX_UNREAD_TOKENS} tokens behind in reading its stream"
                self.end(request_id, Aborted(behind))

    def _close(self, request_id: str, ending: Event) -> None:
        self._inboxes.pop(request_id).put(ending)
        self._emptier.set()

    def _watch(self) -> None:
        """A stuck engine cannot end its own requests. With none open, no timer is left running."""
        if stall := self._engines.stall():
            self.end_all(Unavailable(stall))
        self._watchdog = None
        if self._inboxes:
            self._watchdog = self._loop.call_later(_WATCH_SECONDS, self._watch)
