"""A step's rows as one array of integers, which goes to the device in one copy.

There, an index out of range would break every later step. So all of them are checked here.
"""

from array import array
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.records import BLOCK_TOKENS, Row
from paceline.runners.gpu.attention import TASK_FIELDS, Attention, Ints, numbered, offsets
from paceline.runners.gpu.memo import Memo

_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is no multiple of 16 bytes


class Inputs(NamedTuple):
    """What the model reads of a step, as views of that array."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # where each token's key and value go
    merges: torch.Tensor
    tasks: torch.Tensor
    tables: torch.Tensor  # the rows' blocks, end to end
    has_prefill: bool


class Shape(NamedTuple):
    """All that decides a step's launches. Steps that are padded to one shape can share a graph."""

    tokens: int
    tasks: int
    has_prefill: bool  # whether any row has more than one token

    def sections(self) -> list[slice]:
        """Where the fields of `Inputs` lie. The tables come last, and take whatever is left."""
        sizes = [self.tokens, self.tokens, self.tokens, 2 * self.tokens, TASK_FIELDS * self.tasks]
        *starts, tables = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        fixed = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        return [*fixed, slice(tables, None)]

    def size(self, table_entries: int) -> int:
        return int(self.sections()[-1].start) + table_entries

    def inputs(self, packed: torch.Tensor) -> Inputs:
        return Inputs._make([*(packed[section] for section in self.sections()), self.has_prefill])


@dataclass(frozen=True, slots=True)
class Layout:
    """The fields of `Inputs`, still on the host and not yet padded."""

    shape: Shape
    tokens: Ints
    positions: Ints
    slots: Ints
    merges: Ints
    tasks: Ints
    tables: NDArray[np.int32]

    def packed(self, shape: Shape) -> NDArray[np.int32]:
        """Padding is token 0 at position 0, with no slot and in no task."""
        packed = np.zeros(shape.size(len(self.tables)), np.int32)
        sections = shape.sections()
        packed[sections[2]] = -1
        fields = (self.tokens, self.positions, self.slots, self.merges, self.tasks)
        for section, values in zip(sections, fields, strict=False):
            packed[section][: values.size] = values.reshape(-1)
        packed[sections[-1]] = self.tables
        return packed


class InputBuilder:
    """Python touches each row once here, and NumPy does the rest."""

    def __init__(self, attention: Attention, vocab_size: int, seats: int) -> None:
        self._attention = attention
        self._vocab_size = vocab_size
        self._tables: Memo[tuple[list[int], bytes]] = Memo(seats)

    def build(self, rows: list[Row], cache_blocks: int) -> Layout:
        token_list: list[int] = []
        for row in rows:
            token_list += row.tokens[row.start : row.start + row.count]
        tokens = np.array(token_list, np.int64)
        starts = np.array([row.start for row in rows])
        counts = np.array([row.count for row in rows])
        table_sizes = np.array([len(row.blocks) for row in rows])
        tables = np.frombuffer(b"".join(map(self._table, rows)), np.int32)
        require(counts.min() > 0, "a row must have at least one token")
        require(starts.min() >= 0 and len(tokens) == counts.sum(), "a row reaches past its tokens")
        require(are_below(self._vocab_size, tokens), "a token is outside the vocabulary")
        require((starts + counts <= table_sizes * BLOCK_TOKENS).all(), "a row has too few blocks")
        require(are_below(cache_blocks, tables), "a row names a block outside the cache")

        table_starts = offsets(table_sizes)
        of_row, index = numbered(counts)
        positions = starts[of_row] + index
        blocks = tables[table_starts[of_row] + positions // BLOCK_TOKENS]
        slots = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
        tasks, merges = self._attention.plan(starts, counts, table_starts)
        shape = Shape(len(tokens), len(tasks), has_prefill=len(tokens) > len(rows))
        return Layout(shape, tokens, positions, slots, merges, tasks, tables)

    def _table(self, row: Row) -> bytes:
        """A table seldom changes, and is far quicker to compare than to convert again."""
        known = self._tables.get(row.sequence_id)
        if known is None or known[0] != row.blocks:
            converted = array("i", row.blocks).tobytes()
            known = self._tables.put(row.sequence_id, (row.blocks.copy(), converted))
        return known[1]


def are_below(limit: int, indices: NDArray[np.integer] | list[int]) -> bool:
    return not len(indices) or bool(np.min(indices) >= 0 and np.max(indices) < limit)


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
