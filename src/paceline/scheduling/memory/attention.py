"""Keys and values: of every position, or of a sliding window of them."""

from paceline.records import BLOCK_TOKENS, CacheLayout, Row, Window
from paceline.scheduling.memory.hashes import block_hash, cacheable
from paceline.scheduling.memory.kind import Kind, blocks_for
from paceline.scheduling.memory.pool import BlockPool
from paceline.scheduling.request import Sequence


class FullAttention(Kind):
    """A rejected draft needs no rollback: the next token overwrites it, and nobody reads ahead."""

    def most_blocks(self, tokens: int) -> int:
        return blocks_for(tokens)

    def longest_hit(self, sequence: Sequence, known: int, most: int) -> int:
        while known < most and self.pool.find(block_hash(sequence, known)) is not None:
            known += 1
        return known

    def needs(self, sequence: Sequence, hit: int) -> tuple[list[int], int]:
        cached = self.pool.published(sequence.block_hashes[:hit])
        return cached, blocks_for(sequence.length) - hit

    def assign(self, sequence: Sequence, cached: list[int], blank: list[int]) -> None:
        sequence.blocks = cached + blank

    def held(self, sequence: Sequence) -> list[int]:
        return sequence.blocks  # a block is useless without those before it

    def missing(self, sequence: Sequence, tokens: int) -> int:
        return max(0, blocks_for(tokens) - len(sequence.blocks))

    def extend(self, sequence: Sequence, blank: list[int]) -> None:
        sequence.blocks += blank

    def attach(self, sequence: Sequence, row: Row) -> None:
        """A row has these blocks from the start."""

    def commit(self, sequence: Sequence, start: int) -> None:
        for index in _completed(sequence, start):
            self.pool.publish(sequence.blocks[index], block_hash(sequence, index))


class SlidingWindow(Kind):
    """Holds the window and one step's tokens. What slides out stays in the prefix cache, since a
    later prompt may part from this one anywhere, and then needs the window before that point."""

    def __init__(self, pool: BlockPool, layout: CacheLayout, step_tokens: int) -> None:
        super().__init__(pool)
        self._window_tokens, self._parts = layout.window_tokens, layout.window_blocks
        self._span = blocks_for(layout.window_tokens - 1 + step_tokens) + 1  # in blocks of tokens

    def most_blocks(self, tokens: int) -> int:
        return self._parts * min(blocks_for(tokens), self._span)

    def longest_hit(self, sequence: Sequence, known: int, most: int) -> int:
        hit = index = most
        while hit > known and index > self._first_visible(hit * BLOCK_TOKENS):
            index -= 1
            if any(self.pool.find(key) is None for key in self._keys(sequence, index)):
                hit = index
        return max(hit, known)

    def needs(self, sequence: Sequence, hit: int) -> tuple[list[int], int]:
        first = self._first_visible(hit * BLOCK_TOKENS)
        keys = (key for index in range(first, hit) for key in self._keys(sequence, index))
        cached = self.pool.published(keys)
        return cached, self.most_blocks(sequence.length - first * BLOCK_TOKENS) - len(cached)

    def assign(self, sequence: Sequence, cached: list[int], blank: list[int]) -> None:
        start = self._first_visible(sequence.computed) * BLOCK_TOKENS
        sequence.window = Window(start, cached + blank)

    def held(self, sequence: Sequence) -> list[int]:
        return _window(sequence).blocks[::-1]  # the next turn goes on from near the end

    def missing(self, sequence: Sequence, tokens: int) -> int:
        window = _window(sequence)
        return max(0, self.most_blocks(tokens - window.start) - len(window.blocks))

    def extend(self, sequence: Sequence, blank: list[int]) -> None:
        _window(sequence).blocks += blank

    def attach(self, sequence: Sequence, row: Row) -> None:
        row.window = sequence.window

    def commit(self, sequence: Sequence, start: int) -> None:
        window = _window(sequence)
        first = window.start // BLOCK_TOKENS
        for index in _completed(sequence, start):
            for part, key in enumerate(self._keys(sequence, index), (index - first) * self._parts):
                self.pool.publish(window.blocks[part], key)
        if passed := self._first_visible(sequence.computed) - first:
            self.pool.drop(window.blocks[: passed * self._parts])
            start = window.start + passed * BLOCK_TOKENS
            sequence.window = Window(start, window.blocks[passed * self._parts :])

    def _first_visible(self, position: int) -> int:
        """The first block of tokens that the token at `position` attends to."""
        return max(0, position + 1 - self._window_tokens) // BLOCK_TOKENS

    def _keys(self, sequence: Sequence, index: int) -> list[tuple[bytes, str, int]]:
        tokens = block_hash(sequence, index)
        return [(tokens, "window", part) for part in range(self._parts)]


def _window(sequence: Sequence) -> Window:
    assert sequence.window
    return sequence.window


def _completed(sequence: Sequence, start: int) -> range:
    """The blocks of tokens that have become full, and may be shared, since `start`."""
    return range(start // BLOCK_TOKENS, cacheable(sequence, sequence.computed) // BLOCK_TOKENS)
