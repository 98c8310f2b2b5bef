"""From logits to tokens on the device, one program a row, without sorting the vocabulary.

This is the method of kernels/sampler.cpp with the same random numbers, so the same logits give the
same token, but for rounding. Weights are compared by their bits, which for positive floats rise
with the value. That makes "the next float up" an addition.
"""

import torch
import triton
import triton.language as tl

from paceline.runners.gpu.draws import (
    BIAS_PAIRS,
    FREQUENCY,
    HAS_MASK,
    HEADER,
    KEY_HIGH,
    KEY_LOW,
    MIN_P,
    POSITION,
    PRESENCE,
    REPETITION,
    SEEN_PAIRS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
)

_CHUNK_TOKENS = 8192
_PAIRS_AT_ONCE = tl.constexpr(1024)
_MIN_TEMPERATURE = tl.constexpr(1e-5)  # anything colder is greedy
_BITS_OF_ONE = tl.constexpr(0x3F800000)


def sample(logits: torch.Tensor, records: torch.Tensor) -> torch.Tensor:
    """A token for each row, or -1 where its logits are not numbers or its mask allows none."""
    rows, vocab_size = logits.shape
    scores = logits.to(torch.float32, copy=True)  # the model's own are kept for the logprobs
    tokens = records.new_empty(rows)
    chunk = min(_CHUNK_TOKENS, triton.next_power_of_2(vocab_size))
    chunks = triton.next_power_of_2(triton.cdiv(vocab_size, chunk))
    _process_logits[(rows,)](scores, records, vocab_size, chunk, num_warps=16)
    _pick[(rows,)](scores, records, tokens, vocab_size, chunk, chunks, num_warps=16)
    return tokens


@triton.jit
def _process_logits(
    all_scores: tl.tensor, records: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """Penalties, bias and mask, in that order. A barrier lets all threads see each one's result."""
    scores = all_scores + tl.program_id(0).to(tl.int64) * VOCAB
    record = records + tl.load(records + tl.program_id(0))
    bias_pairs = tl.load(record + BIAS_PAIRS)
    seen_pairs = tl.load(record + SEEN_PAIRS)
    biases = record + HEADER
    seen = biases + 2 * bias_pairs
    mask = seen + 2 * seen_pairs

    for first in range(0, seen_pairs, _PAIRS_AT_ONCE):
        pair = first + tl.arange(0, _PAIRS_AT_ONCE)
        own = scores + tl.load(seen + 2 * pair, pair < seen_pairs, 0)
        times = tl.load(seen + 2 * pair + 1, pair < seen_pairs, 0)
        score = tl.load(own, pair < seen_pairs, 0.0)
        repetition = _as_float(tl.load(record + REPETITION))
        score = tl.where(score > 0, score / repetition, score * repetition)
        score -= tl.where(times > 0, _as_float(tl.load(record + PRESENCE)), 0.0)
        tl.store(own, score - times * _as_float(tl.load(record + FREQUENCY)), pair < seen_pairs)
    tl.debug_barrier()
    for first in range(0, bias_pairs, _PAIRS_AT_ONCE):
        pair = first + tl.arange(0, _PAIRS_AT_ONCE)
        own = scores + tl.load(biases + 2 * pair, pair < bias_pairs, 0)
        bias = _as_float(tl.load(biases + 2 * pair + 1, pair < bias_pairs, 0))
        tl.store(own, tl.load(own, pair < bias_pairs, 0.0) + bias, pair < bias_pairs)
    tl.debug_barrier()
    if tl.load(record + HAS_MASK) != 0:
        for first in range(0, VOCAB, CHUNK):
            token = first + tl.arange(0, CHUNK)
            word = tl.load(mask + token // 32, token < VOCAB, -1)
            tl.store(scores + token, float("-inf"), (word >> token % 32) & 1 == 0)


@triton.jit
def _pick(
    all_scores: tl.tensor,
    records: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    scores = all_scores + tl.program_id(0).to(tl.int64) * VOCAB
    record = records + tl.load(records + tl.program_id(0))
    temperature = _as_float(tl.load(record + TEMPERATURE))
    highest, picked = _argmax(scores, VOCAB, CHUNK)
    if tl.abs(highest) == float("inf"):
        picked = -1
    elif temperature >= _MIN_TEMPERATURE:
        for first in range(0, VOCAB, CHUNK):  # scores become weights, of which the highest is 1
            token = first + tl.arange(0, CHUNK)
            score = tl.load(scores + token, token < VOCAB, 0.0)
            tl.store(scores + token, tl.exp((score - highest) / temperature), token < VOCAB)
        tl.debug_barrier()
        picked = _draw(scores, record, VOCAB, CHUNK, CHUNKS)
    tl.store(tokens + tl.program_id(0), picked)


@triton.jit
def _argmax(
    scores: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest score and its token, the lowest of any that tie. NaN counts as infinite."""
    best = tl.full([CHUNK], float("-inf"), tl.float32)
    best_token = tl.zeros([CHUNK], tl.int32)
    for first in range(0, VOCAB, CHUNK):
        token = first + tl.arange(0, CHUNK)
        score = tl.load(scores + token, token < VOCAB, float("-inf"))
        score = tl.where(score == score, score, float("inf"))
        best_token = tl.where(score > best, token, best_token)
        best = tl.maximum(best, score)
    highest = tl.max(best)
    return highest, tl.min(tl.where(best == highest, best_token, VOCAB))


@triton.jit
def _draw(
    weights: tl.tensor,
    record: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """top_k, top_p and min_p apply in that order, and each only sets a floor under the weights."""
    top_k = tl.load(record + TOP_K)
    top_p = _as_float(tl.load(record + TOP_P))
    floor = tl.full([], 0, tl.int32)
    if top_k > 0:
        floor = _floor_of_top(weights, top_k, VOCAB, CHUNK)
    chunk_sums = _chunk_sums(weights, floor, VOCAB, CHUNK, CHUNKS)
    nucleus = top_p * tl.sum(chunk_sums)
    if tl.load(record + MIN_P) > floor:
        floor = tl.load(record + MIN_P)
        chunk_sums = _chunk_sums(weights, floor, VOCAB, CHUNK, CHUNKS)

    # A token is in the nucleus if the heavier ones do not fill it. If the pick is not, then no
    # lighter token is either, so try again above it. The floor rises each time, so this ends.
    picked = tl.full([], -1, tl.int32)
    attempt = tl.full([], 0, tl.int32)
    total = tl.sum(chunk_sums)
    while (total > 0) & ((attempt == 0) | (total >= nucleus)):
        chunk, ahead = _walk(chunk_sums, _random_fraction(record, attempt) * total, CHUNKS)
        index, _ = _walk(_chunk(weights, chunk * CHUNK, floor, VOCAB, CHUNK), ahead, CHUNK)
        picked = chunk * CHUNK + index
        attempt += 1
        if top_p < 1:
            floor = _as_bits(tl.load(weights + picked)) + 1
            chunk_sums = _chunk_sums(weights, floor, VOCAB, CHUNK, CHUNKS)
            total = tl.sum(chunk_sums)
        else:
            total = 0.0
    return picked


@triton.jit
def _floor_of_top(
    weights: tl.tensor, top_k: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """The k-th highest weight. Each pass halves its range, and shrinks that to weights in it."""
    low = tl.full([], 0, tl.int32)
    high = tl.full([], _BITS_OF_ONE, tl.int32)
    while low < high:
        middle = high - (high - low) // 2
        reaching = tl.zeros([CHUNK], tl.int32)
        next_above = tl.full([CHUNK], _BITS_OF_ONE, tl.int32)
        next_below = tl.zeros([CHUNK], tl.int32)
        for first in range(0, VOCAB, CHUNK):
            token = first + tl.arange(0, CHUNK)
            bits = _as_bits(tl.load(weights + token, token < VOCAB, 0.0))
            reaches = bits >= middle
            reaching += reaches.to(tl.int32)
            next_above = tl.where(reaches, tl.minimum(next_above, bits), next_above)
            next_below = tl.where(reaches, next_below, tl.maximum(next_below, bits))
        if tl.sum(reaching) >= top_k:
            low = tl.min(next_above)
        else:
            high = tl.max(next_below)
    return low


@triton.jit
def _chunk_sums(
    weights: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """For each chunk, the sum of its weights that reach `floor`."""
    sums = tl.zeros([CHUNKS], tl.float32)
    for first in range(0, VOCAB, CHUNK):
        chunk_sum = tl.sum(_chunk(weights, first, floor, VOCAB, CHUNK))
        sums = tl.where(tl.arange(0, CHUNKS) * CHUNK == first, chunk_sum, sums)
    return sums


@triton.jit
def _chunk(
    weights: tl.tensor, first: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    token = first + tl.arange(0, CHUNK)
    values = tl.load(weights + token, token < VOCAB, 0.0)
    return tl.where(_as_bits(values) >= floor, values, 0.0)


@triton.jit
def _walk(weights: tl.tensor, ahead: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The weight that lies `ahead` along them all, and how far into it that is.

    Rounding may put `ahead` a little past the last weight, or below zero where the compiler fuses
    a multiply-add. Either way the nearest weight above zero is found, and never a masked token's.
    """
    index = tl.arange(0, SIZE)
    before = tl.cumsum(weights, 0) - weights
    first = tl.min(tl.where(weights > 0, index, SIZE - 1))
    found = tl.max(tl.where((weights > 0) & (before <= ahead), index, first))
    return found, ahead - tl.sum(tl.where(index == found, before, 0.0))


@triton.jit
def _random_fraction(record: tl.tensor, attempt: tl.tensor) -> tl.tensor:
    """A number in [0, 1), from the seed, the choice, the position and the attempt alone."""
    low = tl.load(record + KEY_LOW).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(record + KEY_HIGH).to(tl.uint32, bitcast=True).to(tl.uint64)
    position = tl.load(record + POSITION).to(tl.uint64)
    bits = _mix(_mix((high << 32 | low) ^ position) ^ attempt.to(tl.uint64))
    return (bits >> 40).to(tl.float32) / 16777216


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    x += 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)
