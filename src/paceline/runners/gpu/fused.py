"""The small operations between a layer's matrix products, each group of them as one kernel.

A kernel reads its input once, computes in float32 and writes once. In all of this package's kernels
the model's sizes are compile-time constants and the step's are not, so no step needs a kernel that
the launch did not compile.
"""

import torch
import triton
import triton.language as tl

from paceline.models.description import SelfAttention
from paceline.records import BLOCK_TOKENS

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_TILE_VALUES = 1024  # for each program: enough to be worth starting, few enough to spread out


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    tokens, width = hidden.shape
    normed = torch.empty_like(hidden)
    columns = triton.next_power_of_2(width)
    rows = triton.cdiv(_TILE_VALUES, columns)
    _rms_norm[(triton.cdiv(tokens, rows),)](
        hidden, weight, normed, tokens, eps, width, rows, columns, num_warps=8
    )
    return normed


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    values = tl.load(hidden + token * WIDTH + column, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + EPS)[:, None]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(normed + token * WIDTH + column, values * scale * gain, inside)


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    """SiLU of each row's first half, times its second half."""
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty(tokens, width)
    columns = min(triton.next_power_of_2(width), _TILE_VALUES)
    rows = _TILE_VALUES // columns
    grid = (triton.cdiv(tokens, rows), triton.cdiv(width, columns))
    _silu_and_mul[grid](gate_up, gated, tokens, width, rows, columns)
    return gated


@triton.jit(do_not_specialize=["tokens"])
def _silu_and_mul(
    gate_up: tl.tensor,
    gated: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    source = gate_up + token * (2 * WIDTH) + column
    gate = tl.load(source, inside, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(gated + token * WIDTH + column, gate / (1 + tl.exp(-gate)) * up, inside)


def rope_and_store_kv(
    block: SelfAttention,
    query_key_value: torch.Tensor,
    query_key_norm: torch.Tensor | None,
    cosines: torch.Tensor,
    sines: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
) -> torch.Tensor:
    """Apply rope, put each token's key and value in its slot of `cache`, and return the queries.

    `cache` is one layer's: [block][the key heads, then the value heads][position][value].
    A negative slot marks a token that only pads the step.
    """
    tokens = len(query_key_value)
    queries = query_key_value.new_empty(tokens, block.heads * block.head_dim)
    eps = block.key_norm.eps if block.key_norm else 0.0
    columns = triton.next_power_of_2(block.head_dim // 2)
    rows = triton.cdiv(_TILE_VALUES, columns)
    _rope_and_store_kv[(triton.cdiv(tokens * (block.heads + 2 * block.kv_heads), rows),)](
        query_key_value, query_key_norm, cosines, sines, slots, queries, cache, tokens,
        eps, block.heads, block.kv_heads, block.head_dim // 2, rows, columns,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["tokens"])
def _rope_and_store_kv(
    query_key_value: tl.tensor,
    query_key_norm: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token, be it a query, a key or a value."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token = row // (HEADS + 2 * KV_HEADS)
    head = row % (HEADS + 2 * KV_HEADS)
    inside = (token < tokens) & (column < HALF)
    source = query_key_value + row.to(tl.int64) * (2 * HALF) + column
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)

    turns = inside & (head < HEADS + KV_HEADS)  # values pass through as they are
    if query_key_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPS)[:, None]
        gains = query_key_norm + tl.where(head < HEADS, 0, 2 * HALF) + column
        low = tl.where(turns, low * scale * tl.load(gains, turns, 0.0).to(tl.float32), low)
        high = tl.where(
            turns, high * scale * tl.load(gains + HALF, turns, 0.0).to(tl.float32), high
        )
    cosine = tl.load(cosines + token * HALF + column, turns, 1.0)
    sine = tl.load(sines + token * HALF + column, turns, 0.0)
    turned_low = low * cosine - high * sine
    turned_high = high * cosine + low * sine

    query = queries + (token.to(tl.int64) * HEADS + head) * (2 * HALF) + column
    tl.store(query, turned_low, inside & (head < HEADS))
    tl.store(query + HALF, turned_high, inside & (head < HEADS))

    slot = tl.load(slots + token, token < tokens, -1).to(tl.int64)
    cache_head = slot // _BLOCK_TOKENS * (2 * KV_HEADS) + head - HEADS
    cached = cache + (cache_head * _BLOCK_TOKENS + slot % _BLOCK_TOKENS) * (2 * HALF) + column
    keeps = inside & (head >= HEADS) & (slot >= 0)
    tl.store(cached, turned_low, keeps)
    tl.store(cached + HALF, turned_high, keeps)
