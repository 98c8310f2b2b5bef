"""Serves engines on a socket until it is told to stop, and then finishes what it began."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp

from paceline.engine.engines import Engines
from paceline.errors import PacelineError, Unavailable
from paceline.server.app import create_app
from paceline.server.http.access import exposure_warning
from paceline.server.http.connection import Connection, ConnectionSet, connection_limit
from paceline.server.http.request_log import RequestLog
from paceline.server.http.sockets import BACKLOG, url_of
from paceline.server.relay import Relay
from paceline.settings import Settings

DRAIN_SECONDS = 25.0  # inside the 30 s that Kubernetes allows before it kills
SWITCH_SECONDS = 0.001  # the longest that HTTP work keeps the next step from the GIL
_LAST_WORDS_SECONDS = 2.0  # for clients to read their endings
_ACCEPTS_IN_A_TURN = 16

_log = logging.getLogger(__name__)


def serve_forever(engines: Engines, listener: socket.socket) -> None:
    """Serve from a process that does nothing else."""
    server = Server(engines)
    gc.freeze()  # a full collection would otherwise walk every module, in the middle of a step
    sys.setswitchinterval(SWITCH_SECONDS)
    server.run([listener])
    if engines.failure.done():  # a status of 1 has a supervisor start a new process
        raise PacelineError(engines.failure.result())


class Admission(Protocol):
    """What takes requests in: engines, or the front of some replicas."""

    @property
    def open_requests(self) -> int: ...

    def refuse_more(self, reason: str) -> None: ...


class Replies(Protocol):
    """What holds the clients that are still owed an ending."""

    async def wait_until_empty(self, seconds: float) -> None: ...

    def end_all(self, error: PacelineError) -> None: ...


class DrainingServer(uvicorn.Server):
    """Uvicorn, with a drain, and without the tick that would wake an idle process."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        admission: Admission,
        replies: Replies,
        drain_seconds: float = DRAIN_SECONDS,
    ) -> None:
        self._settings = settings
        self._admission = admission
        self._replies = replies
        self._drain_seconds = drain_seconds
        self._stopping = asyncio.Event()
        peers = ConnectionSet(connection_limit(settings.max_concurrent_requests))
        config = uvicorn.Config(
            RequestLog(app, settings.request_log),
            loop="uvloop",
            http=partial(Connection, peers=peers),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
        )
        super().__init__(config)

    def stop(self) -> None:
        """The first call begins the drain, and a second ends it. Call it on the event loop."""
        if self._stopping.is_set():
            self._end_the_rest()
        self._stopping.set()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own would raise the signal again at the end, and the exit would not be 0."""
        with contextlib.suppress(ValueError, RuntimeError):  # only the main thread gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # libuv accepts one connection from a socket in each turn of the loop. Under load turns are
        # long, and newcomers, /health among them, would queue unseen in the kernel for seconds.
        copies = [each.dup() for each in sockets or [] for _ in range(_ACCEPTS_IN_A_TURN - 1)]
        await super().startup([*(sockets or []), *copies])
        for listener in sockets or []:
            self.announce(url_of(listener))

    def announce(self, url: str) -> None:
        if warning := exposure_warning(url, self._settings):
            _log.warning("%s", warning)
        _log.info("Ready at %s/v1; the page is at %s/ui, and the API reference at /docs", url, url)

    async def main_loop(self) -> None:
        await self._stopping.wait()
        # The socket stays open meanwhile, so a newcomer is told 503 and why.
        self._admission.refuse_more("the server is shutting down")
        if count := self._admission.open_requests:
            notice = "Stopping: %d open requests have %g s to finish. Signal again to end them now."
            _log.info(notice, count, self._drain_seconds)
        await self._replies.wait_until_empty(self._drain_seconds)
        self._end_the_rest()
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, self._hang_up)

    def _end_the_rest(self) -> None:
        self._replies.end_all(Unavailable("the server shut down before the answer was complete"))

    def _hang_up(self) -> None:
        """A client that neither reads nor finishes its request must not keep the process alive."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class Server(DrainingServer):
    """The routes of some engines."""

    def __init__(
        self,
        engines: Engines,
        drain_seconds: float = DRAIN_SECONDS,
        keeps_jobs: bool = True,
        replica: str = "",
    ) -> None:
        self._engines = engines
        self._relay = Relay(engines)
        self.app = create_app(engines, self._relay, keeps_jobs, replica)
        # The limit on connections follows from this.
        queues = sum(engine.config.max_concurrent_requests or 0 for engine in engines)
        settings = replace(engines.settings, max_concurrent_requests=queues or None)
        super().__init__(self.app, settings, engines, self._relay, drain_seconds)

    async def main_loop(self) -> None:
        failure = asyncio.shield(asyncio.wrap_future(self._engines.failure))
        failure.add_done_callback(lambda _: self._stopping.set())
        await super().main_loop()
