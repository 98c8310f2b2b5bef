"""What a model answers to a question when the text is blank.

That depends on the question alone, so an engine remembers it, and a table pays for it only once.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from paceline.engine.engine import Engine
from paceline.protocols.decisions.readers.reader import Logprobs, Readout

_MAX_REMEMBERED_VALUES = 2**18

_lock = threading.Lock()
_memories: "WeakKeyDictionary[Engine, _Memory]" = WeakKeyDictionary()


class _Memory:
    """Forgets the question that was asked longest ago."""

    def __init__(self) -> None:
        self._priors: OrderedDict[bytes, Logprobs] = OrderedDict()
        self._values = 0

    def get(self, key: bytes) -> Logprobs | None:
        if key in self._priors:
            self._priors.move_to_end(key)
        return self._priors.get(key)

    def put(self, key: bytes, prior: Logprobs) -> None:
        if key not in self._priors:
            self._priors[key] = prior
            self._values += sum(map(len, prior))
        while self._values > _MAX_REMEMBERED_VALUES:
            self._values -= sum(map(len, self._priors.popitem(last=False)[1]))


def key_of(readouts: Sequence[Readout]) -> bytes:
    digest = hashlib.sha256()
    for readout in readouts:
        digest.update(array("i", [*readout.tokens, -1, *readout.labels, -1]))
    return digest.digest()


def recall(engine: Engine, key: bytes) -> Logprobs | None:
    with _lock:
        return _memories.setdefault(engine, _Memory()).get(key)


def remember(engine: Engine, key: bytes, prior: Logprobs) -> None:
    if engine.config.prefix_cache:  # without it, no request may learn what another has asked
        with _lock:
            _memories.setdefault(engine, _Memory()).put(key, prior)
