"""The one address before the replicas. It checks who is calling, and passes the request on.

It has no model and none of the API's routes. `paceline serve` runs it on its own socket, and a
Serve config file runs it as a deployment behind Ray's proxy.
"""

import asyncio
import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import aiohttp
from fastapi import FastAPI
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.cluster.serve import overview
from paceline.cluster.serve.affinity import Affinity, affinity_of
from paceline.cluster.serve.forwarding import Dispatch, ProxiedRequest, ReplicaLost, open_session
from paceline.cluster.serve.roster import Address, roster
from paceline.errors import Aborted, PacelineError, Unavailable
from paceline.server.app import handle_errors
from paceline.server.flow import is_long, text_work
from paceline.server.http.access import guard
from paceline.server.http.body import read_body
from paceline.server.http.failures import refusal
from paceline.server.http.request_log import LOGGED_ELSEWHERE, note_ending
from paceline.server.monitoring.exposition import Series
from paceline.settings import Settings
from paceline.timers import timeout

REPLICA_WAIT_SECONDS = 30.0  # how long a request waits while no replica is running

_NAMED = "paceline.replica"
_ONE_REPLICA = re.compile(r"/replicas/([0-9A-Za-z]+)(/.*)")
_JOBS = re.compile(r"/v1/(files|batches)(/|$)")
_NO_JOBS = (
    "/v1/files and /v1/batches are off on a Ray cluster, whose replicas share no disk; "
    "use paceline batch with --ray-address"
)


class Front:
    def __init__(
        self, replicas: DeploymentHandle[Any], settings: Settings, keeps_jobs: bool
    ) -> None:
        self._hold = replicas.options(method_name="hold", stream=True)
        self._keeps_jobs = keeps_jobs
        self._open: set[ProxiedRequest] = set()
        self._empty = asyncio.Event()
        self._refusal: str | None = None
        self._refusals = Counter({"503": 0})
        self._failed = 0
        self._app = FastAPI(openapi_url=None)
        self._app.router.default = self._serve
        guard(self._app, settings)
        handle_errors(self._app, self._count_refusal)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Guards and error shapes go by the path, so they see it as the replica will."""
        path = scope["path"].removeprefix(scope.pop("root_path", ""))
        scope["path"] = "/" + path.removeprefix("/")
        if named := _ONE_REPLICA.fullmatch(scope["path"]):
            scope[_NAMED], scope["path"] = named.groups()
        await self._app(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._answer(Request(scope, receive))
        await answer(scope, receive, send)

    async def _answer(self, request: Request) -> ASGIApp:
        scope, replicas = request.scope, roster(self._hold.app_name)
        name = scope.get(_NAMED)
        if name and name not in replicas:
            there_are = f"there are {', '.join(replicas)}" if replicas else "none is running"
            return refusal(scope, 404, f"there is no replica {name[:64]}; {there_are}")
        if not self._keeps_jobs and _JOBS.match(scope["path"]):
            return refusal(scope, 501, _NO_JOBS)
        if not name and (response := await self._for_all(request, replicas)):
            return response
        is_upload = (request.method, scope["path"]) == ("POST", "/v1/files")
        body = None if is_upload else await read_body(request)
        if name:
            return partial(
                self._forward, body, lambda proxied: proxied.send_to(self._session, replicas[name])
            )
        text = body or b""
        read = partial(affinity_of, scope["path"], text)
        affinity = await text_work(request, read, is_long(text))
        return partial(self._forward, body, partial(self._route, affinity))

    async def _for_all(self, request: Request, replicas: dict[str, Address]) -> Response | None:
        ask = partial(overview.ask_all, self._session, replicas.values(), request)
        match request.method, request.scope["path"]:
            case "GET" | "HEAD", "/health":
                if self._refusal:
                    return refusal(request.scope, 503, self._refusal)
                return overview.health(request, await ask())
            case "GET", "/metrics":
                return await asyncio.to_thread(overview.metrics, await ask(), [*self._series()])
            case "GET", "/run":
                return overview.no_single_run(request, replicas)
            case "GET", "/ui":
                return overview.list_of_pages(replicas)
            case "GET", path if path.startswith("/requests/"):
                return overview.story(request, await ask())
        return None

    async def _forward(
        self, body: bytes | None, dispatch: Dispatch, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if self._refusal:
            raise Unavailable(self._refusal)
        proxied = ProxiedRequest(Request(scope, receive), body, send)
        self._open.add(proxied)
        try:
            error = await proxied.run(dispatch)
        finally:
            self._open.remove(proxied)
            if not self._open:
                self._empty.set()
        if error is None or (proxied.reached_a_replica and isinstance(error, Aborted)):
            scope[LOGGED_ELSEWHERE] = True
        elif proxied.reached_a_replica:
            note_ending(scope, error)
            self._failed += isinstance(error, ReplicaLost)
        else:
            self._count_refusal(499 if isinstance(error, Aborted) else 503)

    async def _route(self, affinity: Affinity, proxied: ProxiedRequest) -> None:
        hold: Any = self._hold.remote(*affinity)
        try:
            async with timeout(REPLICA_WAIT_SECONDS):
                address, ticket = await anext(hold)
        except (TimeoutError, RayError, RayServeException):
            proxied.end(Unavailable("no replica is ready; try again shortly"))
            return

        async def watch_the_replica() -> None:
            """A machine that loses power closes no connection, but Ray notices."""
            try:
                await anext(hold, None)
            except RayError:
                proxied.end(ReplicaLost(address))

        proxied.spawn(watch_the_replica())
        await proxied.send_to(self._session, address, ticket)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return open_session()

    def _count_refusal(self, status: int, model: str = "") -> None:
        self._refusals[str(status)] += 1

    def _series(self) -> Iterator[Series]:
        """What no replica could count."""
        ended, refused = {"failed": self._failed}, {**self._refusals}
        yield Series("counter", "paceline_requests_total", ended, "Requests lost.", "outcome")
        yield Series("counter", "paceline_refusals_total", refused, "Requests refused.", "status")

    # Stopping, as for an engine and its relay.

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def refuse_more(self, reason: str) -> None:
        self._refusal = reason

    async def wait_until_empty(self, seconds: float) -> None:
        if self._open:
            self._empty.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), seconds)

    def end_all(self, error: PacelineError) -> None:
        for proxied in self._open:
            proxied.end(error)

    async def close(self) -> None:
        await self._session.close()
