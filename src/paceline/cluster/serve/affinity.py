"""Turns a request into what routing goes by, from its text alone, with no tokenizer."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from paceline.errors import InvalidRequest
from paceline.protocols.anthropic.content import without_billing_line
from paceline.protocols.responses.items import kind_of
from paceline.protocols.responses.requests import RESPONSES
from paceline.protocols.responses.store import replica_of
from paceline.protocols.wire import read_object
from paceline.scheduling.routing import Marks

_CHARACTERS_PER_TOKEN = 4
_PIECE_CHARACTERS = 128  # about two blocks of the cache
_MOST_MARKS = 1024


class Affinity(NamedTuple):
    marks: Marks
    holder: str  # the replica that has the stored response which the request names, if any


def affinity_of(path: str, body: bytes) -> Affinity:
    """For a request of any protocol. One that cannot be read has none, and is refused elsewhere."""
    try:
        given = read_object(body)
    except InvalidRequest:
        given = {}
    holder = _holder(path, given) if path.startswith(RESPONSES) else ""
    return Affinity(_marks(given), holder)


def _holder(path: str, given: Mapping[str, Any]) -> str:
    references = (
        item.get("id") for item in _objects(given.get("input")) if kind_of(item) == "item_reference"
    )
    ids = (path.rpartition("/")[2], given.get("previous_response_id"), next(references, None))
    return next(filter(None, map(replica_of, ids)), "")


def _marks(given: Mapping[str, Any]) -> Marks:
    marks: list[tuple[int, int]] = []
    # As in the cache, another model or salt shares nothing, and another user only the system
    # message.
    labels = given.get("metadata")
    anthropics = labels.get("user_id") if isinstance(labels, dict) else None
    user = str(given.get("user") or given.get("safety_identifier") or anthropics or "")
    digest, length = hash((str(given.get("cache_salt")), str(given.get("model")))), 0
    for index, (text, role) in enumerate(_parts(given)):
        owner = "" if index == 0 and role in ("system", "developer") else user
        if role == "assistant" and marks:  # whoever was sent the rest wrote this, and has it
            marks[-1] = (digest, (length + len(text)) // _CHARACTERS_PER_TOKEN)
        for piece in _pieces(text):
            digest, length = hash((digest, owner, piece)), length + len(piece)
            marks.append((digest, length // _CHARACTERS_PER_TOKEN))
        if len(marks) >= _MOST_MARKS:
            break
    return marks


def _parts(given: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Each message, or else the one text, with its role."""
    if system := given.get("system") or given.get("instructions"):
        yield without_billing_line(_text(system)), "system"
    messages = given.get("messages") or given.get("input")
    if isinstance(messages, list):
        for message in _objects(messages):
            yield _text(message.get("content") or message.get("output")), message.get("role")
    else:  # token ids and structured states keep their common start when they are spelled out
        text = messages or given.get("prompt") or given.get("inputs") or given.get("state")
        yield str(text or ""), None


def _text(content: object) -> str:
    """Only what the model reads: clients move `cache_control` from block to block."""
    if not isinstance(content, list):
        return str(content)
    return "\n".join(str(part.get("text") or part.get("content")) for part in _objects(content))


def _objects(given: object) -> Iterator[dict[str, Any]]:
    return (each for each in (given if isinstance(given, list) else ()) if isinstance(each, dict))


def _pieces(text: str) -> Iterator[str]:
    """They grow with their place in the text, so that even megabytes make few."""
    start = 0
    while start < len(text):
        end = start + max(_PIECE_CHARACTERS, start // 8)
        yield text[start:end]
        start = end
