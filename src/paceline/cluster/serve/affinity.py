"""Turns a request into the marks that routing goes by, from its text alone, with no tokenizer."""

from collections.abc import Iterator, Mapping
from typing import Any

from paceline.errors import InvalidRequest
from paceline.protocols.wire import read_object
from paceline.scheduling.routing import Marks

_CHARACTERS_PER_TOKEN = 4
_PIECE_CHARACTERS = 128  # about two blocks of the cache
_MOST_MARKS = 1024


def marks_of(body: bytes) -> Marks:
    """For a request of any protocol. One that cannot be read has none, and is refused elsewhere."""
    try:
        given = read_object(body)
    except InvalidRequest:
        return []
    marks: list[tuple[int, int]] = []
    # As in the cache, another salt shares nothing, and another user only the system message.
    user = str(given.get("user") or given.get("safety_identifier") or "")
    digest, length = hash(str(given.get("cache_salt"))), 0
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
    if isinstance(messages := given.get("messages"), list):
        for message in messages:
            if isinstance(message, dict):
                yield str(message.get("content")), message.get("role")
    else:  # token ids and structured states keep their common start when they are spelled out
        yield str(given.get("prompt") or given.get("inputs") or given.get("state") or ""), None


def _pieces(text: str) -> Iterator[str]:
    """They grow with their place in the text, so that even megabytes make few."""
    start = 0
    while start < len(text):
        end = start + max(_PIECE_CHARACTERS, start // 8)
        yield text[start:end]
        start = end
