"""Which replica should get a request: the least busy, less a credit for what it has cached.

Nothing here asks a replica what its cache holds. It is enough to remember what each was sent.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Marks = Sequence[tuple[Hashable, int]]
"""Ever longer starts of a prompt: a key for each, and the tokens that having it cached saves."""

_TOKENS_PER_REQUEST = 32  # so many cached tokens are worth joining one more open request
_LEAST_LEAD = 4  # however idle the others are, a cache can draw this many more requests

_Name = TypeVar("_Name")


class Memory:
    """The starts of prompts that one replica was sent. Like its cache, it forgets the oldest."""

    def __init__(self, most_marks: int) -> None:
        self._most_marks = most_marks
        self._keys: OrderedDict[Hashable, None] = OrderedDict()

    def add(self, marks: Marks) -> None:
        for key, _ in reversed(marks):  # a prompt's end is forgotten before its start
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._most_marks:
            self._keys.popitem(last=False)

    def saved_tokens(self, marks: Marks) -> int:
        return next((tokens for key, tokens in reversed(marks) if key in self._keys), 0)


def ranked(
    loads: Mapping[_Name, int], saved_tokens: Mapping[_Name, int], limit: int | None
) -> list[_Name]:
    """The replicas, best first, from their open requests. At `limit` one would answer 429.

    Only what a replica has beyond the others counts, or a system prompt that all have would use up
    the credit. And the credit is bounded, so a popular text spreads to as many as it needs.
    """
    most_credit = _LEAST_LEAD + min(loads.values()) / 2
    most_saved = max(saved_tokens.values())

    def cost(name: _Name) -> tuple[bool, float, int]:
        handicap = min((most_saved - saved_tokens[name]) / _TOKENS_PER_REQUEST, most_credit)
        return limit is not None and loads[name] >= limit, loads[name] + handicap, loads[name]

    return sorted(loads, key=cost)
