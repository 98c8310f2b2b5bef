"""One log line for each request.

A line is built from numbers and from words that the server chose, and the path without its query.
Bodies, headers and error messages can all quote a prompt or a key, so none of them is read.
"""

import logging
import secrets
import time
from email.utils import formatdate

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.engine.outputs import Completion, Ending
from paceline.errors import Aborted
from paceline.protocols.anthropic.requests import MESSAGES

LOGGED_ELSEWHERE = "paceline.logged_elsewhere"  # set in the scope of what a replica answered

_POLLED_PATHS = frozenset({"/health", "/metrics", "/run", "/ui/server"})  # logged only if they fail
_MAX_PATH_BYTES = 200
_ENDINGS = "paceline.endings"
_MODEL = "paceline.model"

_log = logging.getLogger(__name__)


def note_ending(scope: Scope, ending: Ending) -> None:
    """Tell the log how the engine ended a request, or one of its prompts."""
    scope.setdefault(_ENDINGS, []).append(ending)


def note_model(scope: Scope, name: str) -> None:
    """Of a server's several models, this one has the request."""
    scope[_MODEL] = name


def noted_model(scope: Scope) -> str:
    return str(scope.get(_MODEL, ""))


class RequestLog:
    """Plain ASGI middleware. It also dates each reply, and gives an id to one that has none."""

    def __init__(self, app: ASGIApp, wanted: bool) -> None:
        self._app = app
        self._wanted = wanted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, request_id = time.monotonic(), 500, None

        async def watched_send(message: Message) -> None:
            nonlocal status, request_id
            if message["type"] == "http.response.start":
                status, headers = message["status"], [*message.get("headers", []), date_header()]
                request_id = dict(headers).get(b"x-request-id")
                if request_id is None:
                    request_id = _new_id()
                    headers.append((b"x-request-id", request_id))
                if scope["path"].startswith(MESSAGES) and b"request-id" not in dict(headers):
                    headers.append((b"request-id", request_id))  # where Anthropic's clients look
                message["headers"] = headers
            await send(message)

        try:
            await self._app(scope, receive, watched_send)
        finally:
            routine = status == 200 and scope["path"] in _POLLED_PATHS
            if self._wanted and not (routine or scope.get(LOGGED_ELSEWHERE)):
                fields = {
                    "id": (request_id or _new_id()).decode("latin-1"),
                    "method": scope["method"],
                    "path": scope["raw_path"][:_MAX_PATH_BYTES].decode("latin-1"),
                    **({"model": scope[_MODEL]} if _MODEL in scope else {}),
                    "status": status,
                    "total_ms": round((time.monotonic() - began) * 1000, 1),
                    **_engine_fields(scope.pop(_ENDINGS, [])),
                }
                _log.info("request", extra={"fields": fields})


def date_header() -> tuple[bytes, bytes]:
    """Uvicorn renews its own on a tick, which we leave out so that an idle process can sleep."""
    return b"date", formatdate(usegmt=True).encode()


def _new_id() -> bytes:
    return f"req-{secrets.token_hex(12)}".encode()


def _engine_fields(endings: list[Ending]) -> dict[str, object]:
    """What the engine did. Of several prompts, the slowest gives the times."""
    completions = [ending for ending in endings if isinstance(ending, Completion)]
    if len(completions) < len(endings):
        left = any(isinstance(ending, Aborted) for ending in endings)
        return {"outcome": "aborted" if left else "failed"}
    if not completions:
        return {}
    timing = max((each.timing for each in completions), key=lambda timing: timing.total_ms)
    return {
        "outcome": "completed",
        "queue_ms": round(timing.queue_ms, 1),
        "prefill_ms": round(timing.prefill_ms, 1),
        "decode_ms": round(timing.decode_ms, 1),
        "paused_ms": round(timing.paused_ms, 1),
        **({"load_ms": round(timing.load_ms, 1)} if timing.load_ms else {}),
        "ttft_ms": timing.ttft_ms and round(timing.ttft_ms, 1),
        "preemptions": timing.preemptions,
        "waited_for": timing.waited_for,
        "prompt_tokens": sum(each.prompt_tokens for each in completions),
        "cached_tokens": sum(each.cached_tokens for each in completions),
        "output_tokens": sum(each.output_tokens for each in completions),
    }
