"""Paged attention: one kernel for prefill and decode, reading the cache through block tables.

The host cuts a step into *tasks*. A task is a few adjacent tokens of one row, against one span of
their context. Its queries, with all the heads that share a key head, are the rows of one matrix, so
each key is read once for all of them.

A context that is long beside the step's other work is cut into several spans, so that every
processor gets a share even of a single request. Those tasks leave partial sums, which a second
kernel merges.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from paceline.models.description import SelfAttention
from paceline.records import BLOCK_TOKENS
from paceline.runners.gpu.device import Device
from paceline.runners.gpu.support import PREFILL_ROWS

Ints = NDArray[np.int64]

TASK_FIELDS = 8
_TASK_FIELDS = tl.constexpr(TASK_FIELDS)
_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_PARTS_AT_ONCE = tl.constexpr(16)

_MIN_DOT_SIZE = 16  # tensor cores multiply nothing smaller, so narrower sizes are padded with zeros
_SPAN_UNIT = 128  # a shorter span is not worth a merge
_PROGRAMS_PER_PROCESSOR = 4  # so that one computes while the others wait for memory


class Attention:
    def __init__(self, shape: SelfAttention, device: Device) -> None:
        """It serves every layer whose heads have the sizes of `shape`."""
        self._shape = shape
        self._group = shape.heads // shape.kv_heads
        self._columns = max(_MIN_DOT_SIZE, triton.next_power_of_2(shape.head_dim))
        # How many tasks fill the device. Splitting adds at most this many to a step.
        self.tasks_to_fill = math.ceil(_PROGRAMS_PER_PROCESSOR * device.processors / shape.kv_heads)
        # Only a context of more than one span is split, so rounding up at most doubles its parts.
        parts = 2 * self.tasks_to_fill * (PREFILL_ROWS // self._group)
        self._sums = torch.empty(
            parts, shape.heads, shape.head_dim, dtype=torch.float32, device=device.place
        )
        self._scales = self._sums.new_empty(parts, shape.heads, 2)  # highest score, total weight

    def plan(self, starts: Ints, counts: Ints, table_starts: Ints) -> tuple[Ints, Ints]:
        """The rows' tasks, and for each token its first partial sum and how many it has."""
        tile_tokens = PREFILL_ROWS // self._group
        row, index = numbered(-(-counts // tile_tokens))
        tokens = np.minimum(counts[row] - index * tile_tokens, tile_tokens)
        position = starts[row] + index * tile_tokens
        context = position + tokens
        span = math.ceil(context.sum() / self.tasks_to_fill / _SPAN_UNIT) * _SPAN_UNIT
        parts = -(-context // span)
        first_sum = offsets(np.where(parts > 1, parts * tokens, 0))

        tile, part = numbered(parts)
        begin, end = part * span, np.minimum((part + 1) * span, context[tile])
        of_tile = (offsets(tokens), tokens, position, table_starts[row], parts)
        tasks = np.stack([*(of[tile] for of in of_tile), first_sum[tile] + part, begin, end], 1)
        tile, token = numbered(tokens)
        merges = np.stack([first_sum[tile] + token * parts[tile], parts[tile]], 1)
        # Longest first, or the device would stand mostly idle while a late, long task finishes.
        return tasks[np.argsort(begin - end)], merges

    def attend(
        self,
        queries: torch.Tensor,
        scale: float,
        cache: torch.Tensor,
        tables: torch.Tensor,
        tasks: torch.Tensor,
        merges: torch.Tensor,
        has_prefill: bool,
        attended: torch.Tensor,
    ) -> None:
        """Fill the rows of `attended` that a task covers. A task of no tokens is padding."""
        shape, columns = self._shape, self._columns
        decode_rows = max(_MIN_DOT_SIZE, triton.next_power_of_2(self._group))
        rows = PREFILL_ROWS if has_prefill else decode_rows
        _paged_attention[(len(tasks) // TASK_FIELDS * shape.kv_heads,)](
            queries, cache, tables, tasks, attended, self._sums, self._scales,
            scale * math.log2(math.e), shape.kv_heads, self._group, shape.head_dim,
            rows, columns, KEYS=64 if columns <= 128 else 32, num_warps=4, num_stages=3,
        )  # fmt: skip
        _merge_partials[(len(queries), shape.heads)](
            self._sums, self._scales, merges, attended, shape.heads, shape.head_dim,
            triton.next_power_of_2(self.tasks_to_fill), columns,
        )  # fmt: skip


def offsets(sizes: Ints) -> Ints:
    """Where each of several runs begins, when they are laid end to end."""
    return np.asarray(sizes.cumsum() - sizes)


def numbered(sizes: Ints) -> tuple[Ints, Ints]:
    """For each item of those runs, the run that it is in and its index there."""
    run = np.repeat(np.arange(len(sizes)), sizes)
    return run, np.arange(len(run)) - offsets(sizes)[run]


@triton.jit
def _paged_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    tasks: tl.tensor,
    attended: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    SCALE: tl.constexpr,  # includes log2(e), since the hardware's exponential is of base 2
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    task = tasks + tl.program_id(0) // KV_HEADS * _TASK_FIELDS
    kv_head = tl.program_id(0) % KV_HEADS
    tokens = tl.load(task + 1)
    if tokens == 0:
        return
    first_token = tl.load(task).to(tl.int64)
    first_position = tl.load(task + 2)
    table = tables + tl.load(task + 3)
    parts = tl.load(task + 4)
    first_sum = tl.load(task + 5)
    begin = tl.load(task + 6)
    end = tl.load(task + 7)

    token = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens)[:, None] & (column < HEAD_DIM)
    place = ((first_token + token) * (KV_HEADS * GROUP) + head)[:, None] * HEAD_DIM + column
    query = tl.load(queries + place, inside, 0.0)

    # Softmax in one pass: when a higher score turns up, what has been summed is scaled down.
    # The start is finite, since a token may lie before its task's span and see no key at all.
    max_score = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_key in range(begin, end, KEYS):
        position = first_key + tl.arange(0, KEYS)
        block = tl.load(table + position // _BLOCK_TOKENS, position < end, 0).to(tl.int64)
        slot = (block * (2 * KV_HEADS) + kv_head) * _BLOCK_TOKENS + position % _BLOCK_TOKENS
        cached = cache + slot[:, None] * HEAD_DIM + column
        # Past the end lie another sequence's values, and a weight of 0 would not cancel a NaN.
        written = (position < end)[:, None] & (column < HEAD_DIM)
        keys = tl.load(cached, written, 0.0)
        values = tl.load(cached + KV_HEADS * _BLOCK_TOKENS * HEAD_DIM, written, 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * SCALE
        visible = position[None, :] <= (first_position + token)[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp2(max_score - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        max_score = new_max
        total = total * rescale + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(values.dtype), values, weighted * rescale[:, None], input_precision="ieee"
        )

    if parts == 1:
        tl.store(attended + place, weighted / total[:, None], inside)
    else:
        own = (first_sum + token * parts) * (KV_HEADS * GROUP) + head
        tl.store(sums + own[:, None] * HEAD_DIM + column, weighted, inside)
        tl.store(scales + 2 * own, max_score, token < tokens)
        tl.store(scales + 2 * own + 1, total, token < tokens)


@triton.jit
def _merge_partials(
    sums: tl.tensor,
    scales: tl.tensor,
    merges: tl.tensor,
    attended: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PART_SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Bring the parts of one token's head to a common scale, and add them up."""
    token = tl.program_id(0)
    parts = tl.load(merges + 2 * token + 1)
    if parts < 2:
        return
    head = tl.program_id(1)
    first = tl.load(merges + 2 * token) * HEADS + head
    every = tl.arange(0, PART_SLOTS)
    max_score = tl.max(tl.load(scales + 2 * (first + every * HEADS), every < parts, -1e30))

    column = tl.arange(0, COLUMNS)
    totals = tl.zeros([_PARTS_AT_ONCE], tl.float32)
    weighted = tl.zeros([_PARTS_AT_ONCE, COLUMNS], tl.float32)
    for first_part in range(0, parts, _PARTS_AT_ONCE):
        part = first_part + tl.arange(0, _PARTS_AT_ONCE)
        own = first + part * HEADS
        weights = tl.exp2(tl.load(scales + 2 * own, part < parts, -1e30) - max_score)
        totals += weights * tl.load(scales + 2 * own + 1, part < parts, 0.0)
        inside = (part < parts)[:, None] & (column < HEAD_DIM)[None, :]
        part_sums = tl.load(sums + own[:, None] * HEAD_DIM + column[None, :], inside, 0.0)
        weighted += weights[:, None] * part_sums
    place = (token.to(tl.int64) * HEADS + head) * HEAD_DIM + column
    tl.store(attended + place, tl.sum(weighted, 0) / tl.sum(totals), column < HEAD_DIM)
