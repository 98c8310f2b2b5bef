"""A replica: the whole single-process server, inside a Ray Serve deployment.

Ray chooses the replica and counts the request, but the bytes go over plain HTTP from the front.
Through Ray, each token would be a message of its own, and nothing would hold back a fast writer.
"""

import asyncio
import contextlib
import hmac
import logging
import secrets
import sys
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from ray import serve
from ray.util import get_node_ip_address
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.cluster.ray.shares import Share
from paceline.cluster.serve.roster import SECRET_HEADER, TICKET_HEADER, Address
from paceline.errors import PacelineError
from paceline.records import BLOCK_TOKENS
from paceline.scheduling.routing import Marks
from paceline.server.http import request_log
from paceline.server.http.failures import refusal
from paceline.server.http.logs import server_log
from paceline.server.http.sockets import listen, url_of
from paceline.server.process import SWITCH_SECONDS, Server
from paceline.settings import ServedModel

_ARRIVAL_SECONDS = 10.0  # for a request to follow its ticket

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Ticketed:
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class _QuietServer(Server):
    def announce(self, url: str) -> None:
        """Its address is no business of the user's."""


class Replica:
    async def __init__(self, served: list[ServedModel], share: Share, keeps_jobs: bool) -> None:  # type: ignore[misc]
        name = serve.get_replica_context().replica_id.unique_id
        self._open = contextlib.ExitStack()
        self._open.enter_context(server_log(share.settings.log_format == "json"))
        _adapt_the_log(name)
        try:
            self._engines, self._summary = await asyncio.to_thread(share.launch_all, served)
        except PacelineError as error:  # Ray tries a replacement again and again, in silence
            _log.error("Replica %s could not start: %s", name, error)
            raise
        self._open.callback(self._engines.close)
        sys.setswitchinterval(SWITCH_SECONDS)

        listener = listen(get_node_ip_address(), 0)  # type: ignore[no-untyped-call]
        self._address = Address(name, url_of(listener), secrets.token_hex(32))
        self._by_ticket: dict[str, _Ticketed] = {}
        self._server = _QuietServer(self._engines, keeps_jobs=keeps_jobs, replica=name)
        self._app = cast(ASGIApp, self._server.config.app)
        self._server.config.app, self._server.config.interface = self._admit, "asgi3"
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def hold(self, marks: Marks, holder: str) -> AsyncIterator[tuple[Address, str]]:
        """Give a ticket for one request, and last as long as that does.

        So Ray's autoscaler sees every request, and Ray waits for them before it stops a replica.
        Only the router reads the arguments, which are those of an `Affinity`.
        """
        ticket = secrets.token_hex(8)
        request = self._by_ticket[ticket] = _Ticketed()
        try:
            yield self._address, ticket
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(request.arrived.wait(), _ARRIVAL_SECONDS)
                await request.ended.wait()
        finally:
            del self._by_ticket[ticket]

    async def summary(self) -> list[str]:
        return self._summary

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get(SECRET_HEADER, "").encode("latin-1")
        if not hmac.compare_digest(given, self._address.secret.encode()):
            message = "this port is a replica's own; use the address that the server printed"
            await refusal(scope, 403, message)(scope, receive, send)
            return
        request = self._by_ticket.get(headers.get(TICKET_HEADER, "")) or _Ticketed()
        request.arrived.set()
        try:
            await self._app(scope, receive, send)
        finally:
            request.ended.set()

    # What Ray calls.

    async def record_replica_metadata(self) -> dict[str, Any]:
        configs = [engine.config for engine in self._engines]
        cache_tokens = sum(config.kv_cache_tokens for config in configs if config.prefix_cache)
        return {
            "address": asdict(self._address),
            "queue_limit": sum(config.request_window for config in configs),
            "cache_blocks": cache_tokens // BLOCK_TOKENS,
        }

    async def record_routing_stats(self) -> dict[str, Any]:
        return {"is_unhealthy": bool(self._engines.trouble())}

    async def check_health(self) -> None:
        if trouble := self._engines.trouble() or (self._serving.done() and "HTTP has stopped"):
            _log.warning("Replica %s is unhealthy: %s.", self._address.name, trouble)
            raise RuntimeError(trouble)

    async def __del__(self) -> None:
        if hasattr(self, "_serving"):
            self._server.stop()
            await self._serving
        self._open.close()


def _adapt_the_log(name: str) -> None:
    """Request lines name the replica, and Ray's warnings take the format of our own."""

    def sign(record: logging.LogRecord) -> bool:
        vars(record).get("fields", {})["replica"] = name
        return True

    logging.getLogger(request_log.__name__).addFilter(sign)
    rays = logging.getLogger("ray")
    rays.handlers, rays.propagate = [], True
