"""One request on a socket of its own, which can be dropped at any point, and what came of it."""

import asyncio
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import httptools

from benchmarks.soak.traffic import Ask

PATIENCE_SECONDS = 120
_KEEP_ALIVES = ("ping", "response.in_progress")
# What two runs of one request may differ in, beside Ollama's durations.
_INCIDENTAL = ("id", "timing", "usage", "created_at")
# Each protocol's mark of an ending. Vectors and rankings only ever come whole.
_ENDINGS = (
    "finish_reason",
    "generated_text",
    "answers",
    "done_reason",
    "data",
    "embeddings",
    "results",
)


@dataclass(slots=True)
class Told:
    """The client's view of a request."""

    ask: Ask
    status: int | None = None
    id: str | None = None
    left: bool = False  # before the reply was over
    answer: str | None = None  # a digest of its text, logprobs and ending
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    problem: str | None = None  # why the reply was not exactly one ending

    def take_answer(self, documents: list[dict[str, Any]]) -> None:
        """From a reply, or a stream's events."""
        self.answer = answer_digest(documents)
        # An event of Responses holds the whole in `response`, where Ollama has a text.
        last = (it.get("response", it) if "type" in it else it for it in reversed(documents))
        timing = next(each for each in last if "timing" in each)["timing"]
        self.preemptions = timing["preemptions"]
        self.drafted_tokens = timing["drafted_tokens"]
        self.accepted_tokens = timing["accepted_tokens"]


class Response:
    def __init__(self) -> None:
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.body = b""
        self.endings = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.endings += 1


async def tell(port: int, ask: Ask) -> tuple[Told, Response]:
    told, response = Told(ask), Response()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await _converse(port, ask, response)
        told.left = bool(ask.leaves) and not response.endings
        if not told.left:
            _judge(told, response)
    except (OSError, ValueError, LookupError, httptools.HttpParserError) as error:
        told.problem = repr(error)
    told.status, told.id = response.status, response.headers.get("x-request-id")
    return told, response


async def _converse(port: int, ask: Ask, response: Response) -> None:
    body = ask.body or b""
    head = (
        f"{'GET' if ask.body is None else 'POST'} {ask.path} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Connection: close\r\n{ask.headers}Content-Length: {len(body)}\r\n\r\n"
    ).encode()
    cuts = {"in headers": len(head) // 2, "in body": len(head) + len(body) // 2}
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    parser = httptools.HttpResponseParser(response)

    async def read(until: bytes | None = None) -> None:
        while not (until and until in response.body) and (data := await reader.read(2**16)):
            parser.feed_data(data)
            response.status = parser.get_status_code()

    try:
        if ask.leaves == "without reading":
            writer.transport.pause_reading()  # to close on unread bytes resets the connection
        writer.write((head + body)[: cuts.get(ask.leaves)])
        if ask.leaves is None:
            await read()
        elif ask.leaves == "in reply":
            await read(until=b"}\n")
        elif ask.leaves == "while waiting":
            reading = asyncio.create_task(read())
            await asyncio.wait([reading], timeout=ask.patience_seconds)
            reading.cancel()
        elif ask.leaves == "without reading":
            await asyncio.sleep(ask.patience_seconds)
    finally:
        writer.close()


def _judge(told: Told, response: Response) -> None:
    _require(response.endings == 1, f"{response.endings} whole replies")
    if response.status == 429:
        _require("retry-after" in response.headers, "a 429 with no Retry-After")
    elif response.status != told.ask.status:
        raise ValueError(f"status {response.status}: {response.body[:200]!r}")
    elif response.status == 200 and told.ask.kind != "errand":
        media_type = response.headers["content-type"].partition(";")[0]
        read = {"text/event-stream": _events, "application/x-ndjson": _lines}.get(media_type)
        told.take_answer(read(response.body) if read else [json.loads(response.body)])


def _lines(body: bytes) -> list[dict[str, Any]]:
    *lines, rest = body.split(b"\n")
    _require(not rest, "the stream stops inside a line")
    return [json.loads(line) for line in lines]


def _events(body: bytes) -> list[dict[str, Any]]:
    *blocks, rest = body.split(b"\n\n")
    lines = (line for block in blocks for line in block.split(b"\n"))
    frames = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: ")]
    _require(not rest, "the stream stops inside an event")
    if b'"choices"' in frames[0]:
        _require(frames.pop() == b"[DONE]", "the stream has no [DONE]")
    return [json.loads(frame) for frame in frames]


def answer_digest(documents: list[dict[str, Any]]) -> str:
    """What a reply or a stream's events say, less ids, times and the order that choices ran in.

    Raises `ValueError` unless each answer has one ending, with nothing after it.
    """
    choices = defaultdict(list)
    for document in documents:
        _require(not document.get("error"), f"an error after the 200: {document.get('error')}")
        if _is_keep_alive(document):
            continue
        if "type" in document or "output" in document:
            choices[0].append(_gist(document))
        elif "choices" not in document:
            lasting = (k for k in document if k not in _INCIDENTAL and not k.endswith("_duration"))
            choices[0].append({key: document[key] for key in lasting})
        for choice in document.get("choices", ()):
            choice.get("delta", {}).pop("role", None)
            choices[choice["index"]].append(choice)
    said = {}
    for index, parts in choices.items():
        ends = [any(part.get(key) is not None for key in _ENDINGS) for part in parts]
        _require(sum(ends) == 1 and ends[-1], f"answer {index} has {sum(ends)} endings")
        # A chat choice that is overtaken opens with an empty chunk.
        said[index] = [p for p in parts[:-1] if p.get("delta") != {"content": ""}] + parts[-1:]
    _require(bool(said), "no answer")
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


def _is_keep_alive(document: dict[str, Any]) -> bool:
    """Ollama's is a line that says nothing."""
    if document.get("done") is False:
        text = document.get("response") or document.get("message", {}).get("content")
        return not (text or document.get("logprobs"))
    return document.get("type") in _KEEP_ALIVES


def _gist(document: dict[str, Any]) -> dict[str, Any]:
    """Of a reply or an event of Responses or Messages, in which nearly everything has an id."""
    whole = document.get("response", document)
    ending = whole.get("stop_reason") or (whole.get("usage") and whole.get("status"))
    return {
        "type": document.get("type"),
        "said": document.get("delta")
        or whole.get("content")
        or [item["content"] for item in whole.get("output", ())],
        "finish_reason": "stop" if document.get("type") == "message_stop" else ending or None,
    }


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
