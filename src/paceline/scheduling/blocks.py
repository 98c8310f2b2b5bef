"""The KV cache's blocks: who holds each, and which are worth keeping for a later prompt."""

import math
from array import array
from collections import OrderedDict
from hashlib import blake2b

from paceline.records import BLOCK_TOKENS
from paceline.scheduling.request import Sequence


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """A block is held by some sequences, idle (held by none, but cached) or blank.

    A sequence writes only to blocks that it alone holds. What it has written becomes readable by
    others when it is published under a key: a hash of every token up to that point.
    """

    def __init__(self, capacity: int | None) -> None:
        self.capacity = math.inf if capacity is None else capacity
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []
        self._numbered = 0  # blocks get numbers as they are first needed
        self._block_of: dict[bytes, int] = {}
        self._keys_of: dict[int, list[bytes]] = {}

    @property
    def held_blocks(self) -> int:
        return len(self._holders)

    @property
    def idle_blocks(self) -> int:
        return len(self._idle)

    @property
    def free_blocks(self) -> float:
        return self.capacity - len(self._holders)

    def cached_tokens(self, sequence: Sequence) -> int:
        return BLOCK_TOKENS * len(self._cached_blocks(sequence, 0))

    def fits(self, sequence: Sequence) -> bool:
        """Whether there is room for all of a waiting sequence's tokens."""
        needed = blocks_for(sequence.length)
        if needed <= self.free_blocks:
            return True
        shared = sum(block in self._holders for block in self._cached_blocks(sequence, 0))
        return needed - shared <= self.free_blocks

    def allocate(self, sequence: Sequence) -> None:
        """Give a sequence that `fits` its cached blocks, and blank ones for the rest."""
        cached = self._cached_blocks(sequence, 0)
        for block in cached:
            self._hold(block)
        blank = [self._take() for _ in range(blocks_for(sequence.length) - len(cached))]
        sequence.blocks = cached + blank
        sequence.computed = BLOCK_TOKENS * len(cached)

    def grow(self, sequence: Sequence) -> None:
        sequence.blocks.append(self._take())

    def release(self, sequence: Sequence) -> None:
        # Last block first, so that it is evicted first: a block is useless without those before it.
        for block in reversed(sequence.blocks):
            self._drop(block)
        sequence.blocks = []  # a new list, since a running step may have been lent the old one
        sequence.computed = 0

    def catch_up(self, sequence: Sequence) -> None:
        """Skip whatever whole blocks others have published since the sequence last ran."""
        first = sequence.computed // BLOCK_TOKENS
        for index, block in enumerate(self._cached_blocks(sequence, first), first):
            self._hold(block)
            self._drop(sequence.blocks[index])
            sequence.blocks[index] = block
            sequence.computed = (index + 1) * BLOCK_TOKENS

    def next_key(self, sequence: Sequence) -> bytes | None:
        """The key of the next tokens that the sequence needs, if another could supply them."""
        index = sequence.computed // BLOCK_TOKENS
        if _in_shared_tail(sequence):
            return _tail_key(sequence)
        return _block_key(sequence, index) if index < _reusable_blocks(sequence) else None

    def copy_shared_tail(self, sequence: Sequence) -> tuple[int, int] | None:
        """Skip to the end of what siblings share, if a (source, target) copy can supply it.

        Siblings part ways inside that block, so each needs one of its own.
        """
        source = self._block_of.get(_tail_key(sequence)) if _in_shared_tail(sequence) else None
        if source is None:
            return None
        sequence.computed = sequence.shared_tokens
        return source, sequence.blocks[sequence.computed // BLOCK_TOKENS]

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer others what a step has computed, from `start` up to `end`."""
        last = min(end, sequence.cacheable_tokens) // BLOCK_TOKENS
        for index in range(start // BLOCK_TOKENS, last):
            self._name(sequence.blocks[index], _block_key(sequence, index))
        shared = sequence.shared_tokens
        if start < shared <= end and shared % BLOCK_TOKENS:
            self._name(sequence.blocks[shared // BLOCK_TOKENS], _tail_key(sequence))

    def _cached_blocks(self, sequence: Sequence, first: int) -> list[int]:
        blocks = []
        for index in range(first, _reusable_blocks(sequence)):
            block = self._block_of.get(_block_key(sequence, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _name(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._keys_of.setdefault(block, []).append(key)

    def _take(self) -> int:
        """A blank block that was used before, so that no new memory is touched; else a new one;
        else the cached block that has been idle longest."""
        if self._blank:
            block = self._blank.pop()
        elif self._numbered < self.capacity:
            block = self._numbered
            self._numbered += 1
        else:
            block, _ = self._idle.popitem(last=False)
            for key in self._keys_of.pop(block):
                del self._block_of[key]
        self._holders[block] = 1
        return block

    def _hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def _drop(self, block: int) -> None:
        if others := self._holders.pop(block) - 1:
            self._holders[block] = others
        elif block in self._keys_of:
            self._idle[block] = None
        else:
            self._blank.append(block)


def _reusable_blocks(sequence: Sequence) -> int:
    """The cache holds no logits, so the last token is always computed, and a scored prompt too."""
    if sequence.scoring is not None:
        return 0
    return min(sequence.length - 1, sequence.cacheable_tokens) // BLOCK_TOKENS


def _in_shared_tail(sequence: Sequence) -> bool:
    shared = sequence.shared_tokens
    return shared - shared % BLOCK_TOKENS <= sequence.computed < shared and sequence.scoring is None


def _block_key(sequence: Sequence, index: int) -> bytes:
    keys = sequence.keys
    while len(keys) <= index:
        keys.append(_key(sequence, len(keys), BLOCK_TOKENS))
    return keys[index]


def _tail_key(sequence: Sequence) -> bytes:
    return _key(sequence, *divmod(sequence.shared_tokens, BLOCK_TOKENS))


def _key(sequence: Sequence, index: int, count: int) -> bytes:
    """Names everything up to the first `count` tokens of block `index`.

    The hash is cryptographic, because a collision would give one client another's context.
    """
    before = _block_key(sequence, index - 1) if index else sequence.salt.rjust(16, b"\0")
    start = index * BLOCK_TOKENS
    tokens = (sequence.tokens or sequence.prompt)[start : start + count]
    return blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()
