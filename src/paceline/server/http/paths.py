"""Reads a path as its client meant it, when a base URL has a slash or `/v1` too many or too few.

This comes before the guards, so they and the router see one and the same path.
"""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

_VERSIONED = re.compile(
    r"(?:/v1)*(/(?:chat/completions|completions|responses|messages|embeddings|rerank"
    r"|models|files|batches)(?:/.*)?)",
    re.DOTALL,
)
# What follows these is a name, such as a model's folder, whose slashes are its own.
_NAMED = re.compile(r"(/+(?:v1/+)*(?:models|requests)/)(/*[^/].*)", re.DOTALL)


def canonical_path(path: str) -> str:
    named = _NAMED.match(path)
    route, name = named.groups() if named else (path, "")
    route = re.sub("/+", "/", route)
    if not name and route not in ("/", "/ui/"):
        route = route.removesuffix("/")
    if versioned := _VERSIONED.fullmatch(route):
        route = f"/v1{versioned[1]}"
    return route + name


class CanonicalPaths:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = canonical_path(scope["path"])
        await self._app(scope, receive, send)
