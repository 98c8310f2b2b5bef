"""The API key. It guards whatever is not listed as open, so a new route cannot forget it."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.protocols.openai.errors import error_reply
from paceline.server.responses import json_response

OPEN_PATHS = frozenset({"/health", "/metrics"})


class RequireKey:
    """Plain ASGI middleware, which adds nothing to a stream and hides no disconnect."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode(errors="surrogateescape")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS and not self._has_key(scope):
            message = "this server needs its API key, in the header Authorization: Bearer KEY"
            refusal = error_reply(401, message, code="invalid_api_key")
            answer = json_response(refusal, 401, {"WWW-Authenticate": "Bearer"})
        await answer(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.encode("latin-1").strip(), self._key)
        return matches and scheme.lower() == "bearer"
