"""One request to a server, and what its reply says about time and tokens.

While a reply arrives, only its bytes and their times are noted, since the load generator may share
its cores with the server. It is read once it is whole.
"""

import asyncio
import json
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import aiohttp

from paceline.records import Limit

_MAX_REPLY_BYTES = 64 * 2**20
_TOO_LONG = re.compile(r"context|too long|must fit|max\w*[-_ ](model|total|input)", re.IGNORECASE)
_CONTENT = ("content", "reasoning_content", "reasoning", "tool_calls")

_Pieces = list[tuple[float, bytes]]


class _WrongShape(Exception):
    """A reply of 200 that no OpenAI client could read."""


@dataclass(slots=True)
class MeasuredReply:
    """Moments are on the monotonic clock. What the server did not tell is None."""

    ended_at: float = 0.0
    status: int | None = None  # None if no reply began
    failure: str | None = None  # as in a run file
    problem: str = ""  # in words, perhaps the server's own
    wrong_shape: bool = False
    token_times: list[float] = field(default_factory=list)  # one for each chunk of the answer
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    timing: dict[str, Any] = field(default_factory=dict)  # fields of a `RequestRecord`


async def send(
    session: aiohttp.ClientSession, url: str, body: Mapping[str, Any], deadline: float
) -> MeasuredReply:
    """Never raises for what a server does: a failure is part of the measurement."""
    reply, pieces = MeasuredReply(), list[tuple[float, bytes]]()
    try:
        async with (
            asyncio.timeout(deadline - time.monotonic()),
            session.post(url, json=body, allow_redirects=False) as response,
        ):
            reply.status = response.status
            async for data in response.content.iter_any():
                pieces.append((time.monotonic(), data))
                if response.content.total_bytes > _MAX_REPLY_BYTES:
                    raise _WrongShape("a reply that does not end")
        reply.ended_at = time.monotonic()
        if reply.status != 200:
            _read_refusal(reply, pieces)
        elif body.get("stream"):
            _read_stream(reply, pieces)
        else:
            _read_whole(reply, pieces, "answers" if "questions" in body else "choices")
        reply.timing = reply.timing or _timing_of_headers(response.headers)
    except TimeoutError:
        reply.failure, reply.problem = "timeout", "no whole reply in time (--timeout)"
    except (aiohttp.ClientError, OSError) as error:
        reply.failure, reply.problem = "error", network_problem(error)
    except _WrongShape as error:
        reply.failure, reply.problem, reply.wrong_shape = "error", str(error), True
    return reply


def network_problem(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        return "connection refused" if refused else str(error.os_error)
    if isinstance(error, aiohttp.ClientResponseError):
        return "what answers there does not speak HTTP"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the connection closed in the middle of a reply"
    return str(error) or type(error).__name__


def _read_refusal(reply: MeasuredReply, pieces: _Pieces) -> None:
    text = b"".join(data for _, data in pieces).decode(errors="replace")
    try:
        text = _message(json.loads(text))
    except (ValueError, RecursionError):
        text = text.strip()
    reply.problem = f"HTTP {reply.status}: {text:.200}"
    too_long = reply.status in (400, 413, 422) and _TOO_LONG.search(text)
    reply.failure = "queue_full" if reply.status == 429 else "too_long" if too_long else "error"


def _message(error: Any) -> str:
    """The words in OpenAI's, TGI's or jev's error."""
    for key in ("error", "detail", "message", "msg"):
        if isinstance(error, dict) and key in error:
            return _message(error[key])
    return _message(error[0]) if isinstance(error, list) and error else str(error)


def _read_whole(reply: MeasuredReply, pieces: _Pieces, key: str) -> None:
    document = _object(b"".join(data for _, data in pieces))
    if key not in document:
        raise _WrongShape(f"a reply with no `{key}`")
    _read_usage_and_timing(reply, document)


def _read_stream(reply: MeasuredReply, pieces: _Pieces) -> None:
    any_event = finished = False
    for moment, data in _events(pieces):
        any_event = True
        if data == b"[DONE]":
            finished, reply.ended_at = True, moment
            break
        event = _object(data)
        if event.get("error"):
            # TGI refuses a stream with a 200 and an event.
            reply.failure = "queue_full" if event.get("error_type") == "overloaded" else "error"
            reply.problem = f"an error in the stream: {_message(event):.200}"
            return
        choices = event.get("choices", [] if "usage" in event else None)
        if not isinstance(choices, list) or not all(isinstance(each, dict) for each in choices):
            raise _WrongShape("a stream whose events have no `choices`")
        for choice in choices:
            ends = bool(choice.get("finish_reason"))
            finished |= ends
            # Once the answer has begun, an empty chunk is a token that ends inside a character.
            if _has_content(choice) or (reply.token_times and not ends):
                reply.token_times.append(moment)
        _read_usage_and_timing(reply, event)
    if not any_event:
        raise _WrongShape("something other than a stream of `data:` events; try --no-stream")
    if not finished:
        reply.failure, reply.problem = "error", "the stream stopped before its answer had ended"


def _events(pieces: _Pieces) -> Iterator[tuple[float, bytes]]:
    pending = b""
    for moment, data in [*pieces, *((moment, b"\n") for moment, _ in pieces[-1:])]:
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()):
                yield moment, event


def _object(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise _WrongShape(f"{data[:40].decode(errors='replace')!r} where a JSON object belongs")
    return document


def _has_content(choice: Mapping[str, Any]) -> bool:
    delta = _section(choice, "delta")
    return bool(choice.get("text")) or any(delta.get(key) for key in _CONTENT)


def _read_usage_and_timing(reply: MeasuredReply, document: Mapping[str, Any]) -> None:
    if usage := _section(document, "usage"):
        reply.prompt_tokens = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
        reply.output_tokens = _count(usage.get("completion_tokens", usage.get("output_tokens")))
        details = _section(usage, "prompt_tokens_details") or usage  # a decision's has none
        reply.cached_tokens = _count(details.get("cached_tokens")) or 0
    timing = _section(document, "timing")
    queue, prefill, decode, paused = (
        _seconds(timing.get(f"{part}_ms")) for part in ("queue", "prefill", "decode", "paused")
    )
    if queue is not None and prefill is not None and decode is not None:
        limit = timing.get("waited_for")
        reply.timing = {
            "wait": queue,
            "inference": round(prefill + decode, 6),
            "paused": paused,
            "other_models": _seconds(timing.get("other_models_ms")) or 0.0,
            "loading": _seconds(timing.get("load_ms")) or 0.0,
            "preemptions": _count(timing.get("preemptions")) or 0,
            "drafted_tokens": _count(timing.get("drafted_tokens")) or 0,
            "accepted_tokens": _count(timing.get("accepted_tokens")) or 0,
            "waited_for": limit if limit in get_args(Limit) else None,
        }


def _timing_of_headers(headers: Mapping[str, str]) -> dict[str, Any]:
    """From `Server-Timing`, or from TGI's headers."""
    metrics = re.findall(r"([\w-]+)[^,]*?;\s*dur=\"?([\d.]+)", headers.get("Server-Timing", ""))
    queue, inference, total = (
        _seconds(dict(metrics).get(name, headers.get(f"x-{name}-time")))
        for name in ("queue", "inference", "total")
    )
    if queue is None and inference is not None and total is not None:
        queue = max(0.0, round(total - inference, 6))
    return {"wait": queue, "inference": inference}


def _section(document: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = document.get(key)
    return section if isinstance(section, dict) else {}


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**40 else None


def _seconds(milliseconds: Any) -> float | None:
    try:
        seconds = float(milliseconds) / 1000
    except (TypeError, ValueError, OverflowError):
        return None
    return round(seconds, 6) if 0 <= seconds < 1e9 else None
