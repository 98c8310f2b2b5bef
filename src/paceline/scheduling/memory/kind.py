"""What the cache manager asks of each kind of memory."""

from abc import ABC, abstractmethod
from collections import abc

from paceline.records import BLOCK_TOKENS, Row
from paceline.scheduling.memory.pool import BlockPool
from paceline.scheduling.request import Sequence


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Kind(ABC):
    """A `hit` is a prefix that the cache holds, counted in blocks of tokens."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    @abstractmethod
    def most_blocks(self, tokens: int) -> int:
        """What a sequence needs at any one time, until it has this many tokens."""

    @abstractmethod
    def longest_hit(self, sequence: Sequence, known: int, most: int) -> int:
        """The longest, up to `most`, from which the sequence could go on; or else `known`."""

    def next_hit(self, sequence: Sequence) -> int:
        """The next that a running sequence will leave in the cache."""
        return sequence.computed // BLOCK_TOKENS + 1

    @abstractmethod
    def needs(self, sequence: Sequence, hit: int) -> tuple[list[int], int]:
        """To go on from `hit`: the cached blocks that it would share, and how many blank ones."""

    @abstractmethod
    def assign(self, sequence: Sequence, cached: list[int], blank: list[int]) -> None:
        """Hand a sequence what it `needs`, once its `computed` is at the hit."""

    @abstractmethod
    def held(self, sequence: Sequence) -> abc.Sequence[int]:
        """Its blocks, the most useful to others first."""

    @abstractmethod
    def missing(self, sequence: Sequence, tokens: int) -> int:
        """How many more blocks it needs before its next row, if it is to have this many tokens."""

    @abstractmethod
    def extend(self, sequence: Sequence, blank: list[int]) -> None:
        """Hand it what was `missing`."""

    @abstractmethod
    def attach(self, sequence: Sequence, row: Row) -> None:
        """Tell a row where its memory is."""

    @abstractmethod
    def commit(self, sequence: Sequence, start: int) -> None:
        """Publish what lies from `start` to `computed`, and roll back anything after it."""
