"""The KV cache's blocks, and the prefix cache: those that are kept for a later prompt."""

import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from paceline.records import BLOCK_TOKENS
from paceline.scheduling.request import Sequence


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """A block is held by some sequences, idle (held by none, but cached) or blank.

    A sequence writes only to blocks that it alone holds. What it has written becomes readable by
    others when it is published under a hash of every token up to that point.
    """

    def __init__(self, capacity: int | None) -> None:
        self.capacity = math.inf if capacity is None else capacity
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []
        self._numbered = 0  # blocks get numbers as they are first needed
        self._block_of: dict[bytes, int] = {}
        self._hashes_of: dict[int, list[bytes]] = {}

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

    def fits(self, sequence: Sequence, without: Iterable[Sequence] = ()) -> bool:
        """Whether there are blocks for all of a waiting sequence's tokens, once those `without`
        have released theirs."""
        needed = blocks_for(sequence.length)
        if needed <= self.free_blocks:
            return True
        releases = Counter(block for other in without for block in other.blocks)
        freed = {block for block, count in releases.items() if count == self._holders[block]}
        cached = self._cached_blocks(sequence, 0)
        shared = sum(block in self._holders and block not in freed for block in cached)
        return needed - shared <= self.free_blocks + len(freed)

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
        sequence.blocks = []  # not cleared, since the latest step's row still has the list

    def skip_cached(
        self, sequence: Sequence, copies: list[tuple[int, int]], being_computed: set[bytes]
    ) -> bool:
        """Move a prompt past whatever others have published since it last ran.

        False if it should sit this step out, because another row is computing the very tokens that
        come next. `being_computed` has their hashes, and `copies` is the step's list.
        """
        first = sequence.computed // BLOCK_TOKENS
        for index, block in enumerate(self._cached_blocks(sequence, first), first):
            self._hold(block)
            self._drop(sequence.blocks[index])
            sequence.blocks[index] = block
            sequence.computed = (index + 1) * BLOCK_TOKENS
        index, shared = sequence.computed // BLOCK_TOKENS, sequence.request.shared_tokens
        in_tail = index == shared // BLOCK_TOKENS and sequence.computed < shared
        if in_tail and sequence.prompt_logprobs is None:
            # Siblings part ways inside this block, so each needs a copy of its own.
            next_hash = _tail_hash(sequence)
            if next_hash in self._block_of:
                copies.append((self._block_of[next_hash], sequence.blocks[index]))
                sequence.computed = shared
                return True
        elif index < _reusable_blocks(sequence):
            next_hash = _block_hash(sequence, index)
        else:
            return True
        is_first = next_hash not in being_computed
        being_computed.add(next_hash)
        return is_first

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer others what a step has computed, from `start` up to `end`."""
        for index in range(start // BLOCK_TOKENS, _cacheable(sequence, end) // BLOCK_TOKENS):
            self._name(sequence.blocks[index], _block_hash(sequence, index))
        shared = sequence.request.shared_tokens
        if start < shared <= end and shared % BLOCK_TOKENS:
            self._name(sequence.blocks[shared // BLOCK_TOKENS], _tail_hash(sequence))

    def _cached_blocks(self, sequence: Sequence, first: int) -> list[int]:
        blocks = []
        for index in range(first, _reusable_blocks(sequence)):
            block = self._block_of.get(_block_hash(sequence, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _name(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hashes_of.setdefault(block, []).append(block_hash)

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
            for block_hash in self._hashes_of.pop(block):
                del self._block_of[block_hash]
        self._holders[block] = 1
        return block

    def _hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def _drop(self, block: int) -> None:
        if others := self._holders.pop(block) - 1:
            self._holders[block] = others
        elif block in self._hashes_of:
            self._idle[block] = None
        else:
            self._blank.append(block)


def _cacheable(sequence: Sequence, tokens: int) -> int:
    """How many of its first `tokens` may be shared."""
    request = sequence.request
    if request.cacheable_tokens is None:
        return tokens
    return min(tokens, max(request.cacheable_tokens, request.shared_tokens))


def _reusable_blocks(sequence: Sequence) -> int:
    """The cache holds no logits, so the last token is always computed, and a scored prompt too."""
    if sequence.prompt_logprobs is not None:
        return 0
    return _cacheable(sequence, sequence.length - 1) // BLOCK_TOKENS


def _block_hash(sequence: Sequence, index: int) -> bytes:
    hashes = sequence.block_hashes
    while len(hashes) <= index:
        hashes.append(_hash(sequence, len(hashes), BLOCK_TOKENS))
    return hashes[index]


def _tail_hash(sequence: Sequence) -> bytes:
    """Of the partly filled block in which the start that it shares with its siblings ends."""
    return _hash(sequence, *divmod(sequence.request.shared_tokens, BLOCK_TOKENS))


def _hash(sequence: Sequence, index: int, count: int) -> bytes:
    """Names everything up to the first `count` tokens of block `index`, and who may share it.

    The hash is cryptographic, because a collision would give one client another's context.
    """
    start = index * BLOCK_TOKENS
    before = _block_hash(sequence, index - 1) if index else bytes(16)
    tokens = array("q", (sequence.tokens or sequence.prompt)[start : start + count])
    owner = repr(sequence.request.scope.owner(start + count)).encode()
    return blake2b(before + owner + tokens.tobytes(), digest_size=16).digest()
