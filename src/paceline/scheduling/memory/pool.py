"""The cache's blocks. All have one size, and the pool does not know what is in them."""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class BlockPool:
    """A block is held by some sequences, idle (held by none, but cached) or blank.

    A sequence writes only to blocks that it alone holds. What it has written becomes readable by
    others when it is published under a key.
    """

    def __init__(self, capacity: int | None) -> None:
        self.capacity = math.inf if capacity is None else capacity
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []
        self._numbered = 0  # blocks get numbers as they are first needed
        self._block_of: dict[Hashable, int] = {}
        self._keys_of: dict[int, list[Hashable]] = {}
        self.find = self._block_of.get

    @property
    def held_blocks(self) -> int:
        return len(self._holders)

    @property
    def idle_blocks(self) -> int:
        return len(self._idle)

    @property
    def free_blocks(self) -> float:
        return self.capacity - len(self._holders)

    def published(self, keys: Iterable[Hashable]) -> list[int]:
        """The blocks of keys that are known to be in the cache."""
        return [self._block_of[key] for key in keys]

    def could_supply(self, blank: int, cached: Sequence[int], released: Iterable[int]) -> bool:
        """Whether one could hold `cached` and take `blank` more, after a drop of `released`."""
        drops = Counter(released)
        freed = {block for block, count in drops.items() if count == self._holders[block]}
        unheld = sum(block not in self._holders or block in freed for block in cached)
        return blank + unheld <= self.free_blocks + len(freed)

    def take(self, count: int) -> list[int]:
        return [self._take() for _ in range(count)]

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def drop(self, blocks: Iterable[int]) -> None:
        """Those that come first are evicted first."""
        for block in blocks:
            if others := self._holders.pop(block) - 1:
                self._holders[block] = others
            elif block in self._keys_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, key: Hashable) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._keys_of.setdefault(block, []).append(key)

    def forget(self, key: Hashable) -> None:
        """Take a block out of the cache before its turn, if it is still there."""
        if (block := self.find(key)) is not None:
            self._unpublish(block)
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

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
            self._unpublish(block)
        self._holders[block] = 1
        return block

    def _unpublish(self, block: int) -> None:
        for key in self._keys_of.pop(block):
            del self._block_of[key]
