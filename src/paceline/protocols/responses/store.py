"""Recent responses, for `previous_response_id` to go on from. They are only ever in memory."""

import hashlib
import json
import re
import secrets
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline.errors import InvalidRequest
from paceline.protocols.openai.errors import NotFound, PreviousResponseNotFound
from paceline.protocols.wire import to_json

MAX_STORED_BYTES = 64 * 2**20
MAX_RECALLED_BYTES = 8 * 2**20

_ENTRY_BYTES = 1024  # what Python spends on an entry, beside its text
# A response is resp_SECRET[REPLICA], and its items KIND_SECRET[REPLICA]_INDEX.
_ID = re.compile(r"[a-z]+_([0-9a-f]{32}([0-9A-Za-z]*))(?:_(\d{1,9}))?")


def item_id(kind: str, response_id: str, index: int) -> str:
    return f"{kind}_{response_id.removeprefix('resp_')}_{index}"


def replica_of(stored_id: object) -> str:
    """Which replica has a response or an item, if its id says."""
    found = _ID.fullmatch(stored_id) if isinstance(stored_id, str) else None
    return found[2] if found else ""


@dataclass(frozen=True, slots=True)
class _Entry:
    """All as JSON, whose size is known."""

    response: str
    history: str  # every item up to its own, so that no response needs an earlier one kept
    output: list[str]

    @property
    def size_bytes(self) -> int:
        texts = (self.response, self.history, *self.output)
        return _ENTRY_BYTES + sum(64 + len(text) for text in texts)


class ResponseStore:
    """Forgets what was used longest ago. Any thread may use it."""

    def __init__(self, replica: str = "") -> None:
        self.replica = replica
        self._entries: OrderedDict[tuple[bytes, str], _Entry] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def put(self, key: tuple[bytes, str], entry: _Entry) -> None:
        with self._lock:
            self._entries[key] = entry
            self._size_bytes += entry.size_bytes
            while self._size_bytes > MAX_STORED_BYTES:
                self._size_bytes -= self._entries.popitem(last=False)[1].size_bytes

    def get(self, key: tuple[bytes, str]) -> _Entry | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def remove(self, key: tuple[bytes, str]) -> bool:
        with self._lock:
            entry = self._entries.pop(key, None)
            self._size_bytes -= entry.size_bytes if entry else 0
            return entry is not None


class OwnResponses:
    """One request's view of the store: only what was made with its API key."""

    def __init__(self, store: ResponseStore, api_key: str) -> None:
        self._store = store
        self._owner = hashlib.sha256(api_key.encode(errors="surrogateescape")).digest()
        self._recalled_bytes = 0

    def new_id(self) -> str:
        return f"resp_{secrets.token_hex(16)}{self._store.replica}"

    def add(self, response: Mapping[str, Any], history: str) -> None:
        entry = _Entry(to_json(response), history, list(map(to_json, response["output"])))
        self._store.put((self._owner, response["id"]), entry)

    def response(self, response_id: str) -> str:
        if entry := self._store.get((self._owner, response_id)):
            return entry.response
        raise NotFound(_forgotten("response", response_id))

    def delete(self, response_id: str) -> None:
        if not self._store.remove((self._owner, response_id)):
            raise NotFound(_forgotten("response", response_id))

    def items_through(self, response_id: str) -> list[Any]:
        """The conversation, as far as the end of that response."""
        field = "previous_response_id"
        entry = self._store.get((self._owner, response_id))
        if entry is None:
            message = f"{_forgotten('previous response', response_id)}; send the whole conversation"
            raise PreviousResponseNotFound(message, field)
        return [
            *self._recalled(entry.history, field),
            *(self._recalled(o, field) for o in entry.output),
        ]

    def item(self, wanted_id: str, field: str) -> Any:
        found = _ID.fullmatch(wanted_id)
        entry = self._store.get((self._owner, f"resp_{found[1]}")) if found else None
        if not (found and found[3] and entry and int(found[3]) < len(entry.output)):
            raise NotFound(f"{_forgotten('item', wanted_id)}; send the item itself", field)
        return self._recalled(entry.output[int(found[3])], field)

    def _recalled(self, text: str, field: str) -> Any:
        self._recalled_bytes += len(text)
        if self._recalled_bytes > MAX_RECALLED_BYTES:
            limit = f"{MAX_RECALLED_BYTES // 2**20} MiB"
            raise InvalidRequest(f"{field} brings in more than {limit} of stored items", field)
        return json.loads(text)


def _forgotten(what: str, wanted_id: str) -> str:
    return (
        f"{what} {wanted_id!r:.80} not found: only recent responses are kept, for the API key that "
        "made them, and only until the server stops"
    )
