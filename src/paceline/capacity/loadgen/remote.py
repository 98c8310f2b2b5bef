"""A server at a URL: how to reach it, and what it will tell about itself."""

import asyncio
import json
import socket
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from paceline.capacity.loadgen.exchange import network_problem
from paceline.errors import PacelineError
from paceline.telemetry.run import Run, is_run, run_of_document

COMPLETIONS, CHAT, DECISIONS = "/v1/completions", "/v1/chat/completions", "/v1/systemone"

_PATIENCE_SECONDS = 20
# Shorter than any server keeps an idle connection, so that none is reused just as it is closed.
_KEEP_ALIVE_SECONDS = 1


@dataclass(frozen=True)
class Remote:
    root: str  # with no /v1, and no credentials
    route: str | None = None  # if the URL named one
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def at(cls, url: str, api_key: str | None) -> Self:
        """Takes the server's root, its /v1, or one of its routes."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or not url.isprintable() or " " in url:
            raise PacelineError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
        if parts.username is not None:
            raise PacelineError("give a key with --api-key, and not in the URL")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise PacelineError("--api-key must be printable ASCII, to go in a header")
        path = parts.path.rstrip("/")
        route = next((each for each in (COMPLETIONS, CHAT, DECISIONS) if path.endswith(each)), None)
        path = path.removesuffix(route) if route else path.removesuffix("/run").removesuffix("/v1")
        return cls(f"{parts.scheme}://{parts.netloc}{path}", route, api_key)

    def session(self) -> aiohttp.ClientSession:
        """With no limit on connections, since a queue in the client would hide the server's."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def get(self, session: aiohttp.ClientSession, path: str) -> Any:
        """The JSON at `path`, or None if this server has none there."""
        status, document = await self._fetch(session, path)
        return document if status == 200 else None

    async def _fetch(self, session: aiohttp.ClientSession, path: str) -> tuple[int | None, Any]:
        try:
            async with (
                asyncio.timeout(_PATIENCE_SECONDS),
                session.get(self.root + path, allow_redirects=False) as response,
            ):
                self.check_key(response.status)
                return response.status, json.loads(await response.read())
        except TimeoutError:
            raise self.unreachable(f"no answer in {_PATIENCE_SECONDS} s") from None
        except aiohttp.ClientConnectorError as error:
            raise self.unreachable(network_problem(error)) from None
        except (aiohttp.ClientError, ValueError, RecursionError):
            return None, None

    def check_key(self, status: int | None) -> None:
        if status in (401, 403):
            what = "refused the API key" if self.api_key else "needs an API key; give --api-key"
            raise PacelineError(f"{self.root} {what} (HTTP {status})")

    def unreachable(self, why: str) -> PacelineError:
        return PacelineError(f"cannot reach {self.root}: {why}")

    def recent_run(self, steps: bool = False) -> Run:
        """A Paceline server's recent past."""

        async def fetch() -> tuple[int | None, Any]:
            async with self.session() as session:
                return await self._fetch(session, "/run" if steps else "/run?steps=0")

        status, document = asyncio.run(fetch())
        match status, document:
            case 409, {"error": {"message": str(message)}} if message.isprintable():
                raise PacelineError(message)  # it has replicas, and says where each one's run is
        if status != 200 or not is_run(document):
            raise PacelineError(f"{self.root} has no GET /run, so it is not a Paceline server")
        return run_of_document(document, f"{self.root}/run")

    def is_this_machine(self) -> bool:
        """Only an address of this machine can be bound to. Nothing is sent."""
        try:
            for family, *_, address in socket.getaddrinfo(urlsplit(self.root).hostname, 0)[:1]:
                with socket.socket(family) as unused:
                    unused.bind(address)
        except OSError:
            return False
        return True
