"""Who may use the server: whoever has its key, or with no key, anyone but a stranger's web page.

Both guards stand before every route, so a new one cannot forget them. They are plain ASGI
middleware, which adds nothing to a stream and hides no disconnect.
"""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.server.http.failures import refusal
from paceline.server.http.paths import CanonicalPaths
from paceline.settings import Settings

OPEN_PATHS = frozenset({"/health", "/metrics"})
_PAGE_PATHS = frozenset({"/", "/ui", "/ui/"})  # open to GET: the page holds no data, only code


def guard(app: Starlette, settings: Settings) -> None:
    origins = settings.cors_allow_origin or ()
    if settings.api_key:
        app.add_middleware(RequireKey, key=settings.api_key)
    elif "*" not in origins:
        app.add_middleware(RefuseForeignPages, origins=origins, host=settings.host)
    if origins:  # added later, so it comes sooner: a browser sends no key with its preflight
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
            allow_private_network=True,
        )
    app.add_middleware(CanonicalPaths)


def exposure_warning(url: str, settings: Settings) -> str | None:
    """What to tell the operator of a server at `url`, if strangers can use it."""
    if settings.api_key:
        return None
    advice = "Set --api-key, or PACELINE_API_KEY."
    if not ipaddress.ip_address(urlsplit(url).hostname or "").is_loopback:
        return f"Warning: there is no API key, so anyone who can reach {url} can use it. {advice}"
    if "*" in (settings.cors_allow_origin or ()):
        return f"Warning: there is no API key, so any web page that you open can use it. {advice}"
    return None


def given_keys(scope: Scope) -> list[str]:
    """In the header of OpenAI's clients, and in that of Anthropic's, which may send both."""
    headers = Headers(scope=scope)
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key for each in keys if (key := each.strip(" \t"))]


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode(errors="surrogateescape")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        is_page = scope["method"] in ("GET", "HEAD") and scope["path"] in _PAGE_PATHS
        if not (is_page or scope["path"] in OPEN_PATHS or self._has_key(scope)):
            message = "this server needs its API key, as Authorization: Bearer KEY or in X-Api-Key"
            answer = refusal(scope, 401, message, {"WWW-Authenticate": "Bearer"})
        await answer(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        keys = given_keys(scope)
        return any(hmac.compare_digest(key.encode("latin-1"), self._key) for key in keys)


class RefuseForeignPages:
    """Any page can have a browser POST to a local port, and the lack of CORS hides only the reply.

    With DNS rebinding it reads the reply too: its own name comes to mean this machine. So a browser
    must also call the server by a name that no stranger controls. Other clients may use any name,
    as they do behind a proxy or in a cluster.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str], host: str) -> None:
        self._app = app
        self._origins = origins
        self._names = {"localhost", host.lower(), *(_host_name(origin) for origin in origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if not self._admits(scope["method"], Headers(scope=scope)):
            message = (
                "this server has no API key, so it refuses web pages from other origins; start it "
                "with --cors-allow-origin and the page's origin, or with --api-key"
            )
            answer = refusal(scope, 403, message)
        await answer(scope, receive, send)

    def _admits(self, method: str, headers: Headers) -> bool:
        """A page can neither forge nor remove `Origin`, `Host` or `Sec-Fetch-*`."""
        origin, host = headers.get("origin"), headers.get("host", "").lower()
        if origin in self._origins:
            return True
        # Sent only over TLS or to the local host by its own name, and so never after rebinding.
        if site := headers.get("sec-fetch-site"):
            follows_a_link = method == "GET" and headers.get("sec-fetch-mode") == "navigate"
            return site in ("same-origin", "none") or follows_a_link
        if origin is not None:
            return origin.partition("://")[2] == host and self._is_ours(host)
        # A page's GET to its own origin has no `Origin`, but it does have a language, which a page
        # can change and not remove. Node's `fetch` has one too, but with `Sec-Fetch-Mode`.
        from_a_browser = "accept-language" in headers and "sec-fetch-mode" not in headers
        return not from_a_browser or self._is_ours(host)

    def _is_ours(self, host: str) -> bool:
        name = _host_name(host)
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._names or name.endswith(".localhost")
        return True


def _host_name(origin_or_host: str) -> str:
    authority = origin_or_host.rpartition("://")[2]
    return authority[1:].partition("]")[0] if authority[:1] == "[" else authority.partition(":")[0]
