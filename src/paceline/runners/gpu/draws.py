"""Writes down each row's `Draw` for the sampling kernels, as a record of 32-bit words.

A record is a header, (token, bias) pairs, (token, times in the answer) pairs for the tokens that
penalties apply to, and perhaps a mask. A step's records follow a table of where each begins.
"""

import struct
from array import array
from itertools import accumulate

import triton.language as tl

from paceline.records import Row
from paceline.runners.gpu.inputs import are_below, require
from paceline.runners.gpu.memo import Memo

# The header's words. The first three and the last change from step to step.
POSITION, SEEN_PAIRS, HAS_MASK = map(tl.constexpr, range(3))
BIAS_PAIRS, TOP_K, KEY_LOW, KEY_HIGH = map(tl.constexpr, range(3, 7))
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, HEADER = map(tl.constexpr, range(7, 14))
_CHANGING = struct.Struct("<3i")
_LASTING = struct.Struct("<2iQ5f")
_FREQUENCY = struct.Struct("<f")
_BIAS = struct.Struct("<if")

_OUTSIDE = "a readout names a token outside the vocabulary"


class DrawWriter:
    def __init__(self, vocab_size: int, seats: int) -> None:
        self._vocab_size = vocab_size
        self._records: Memo[_Record] = Memo(seats)

    def write(self, rows: list[Row]) -> bytes:
        records = []
        for row in rows:
            record = self._records.get(row.sequence_id)
            if record is None or not record.continues_in(row):
                record = self._records.put(row.sequence_id, _Record(row, self._vocab_size))
            records.append(record.written_for(row))
        starts = accumulate([len(record) // 4 for record in records[:-1]], initial=len(records))
        return b"".join([array("i", starts).tobytes(), *records])


class _Record:
    """One sequence's record, which a step changes by one token whatever the sequence's length."""

    def __init__(self, row: Row, vocab_size: int) -> None:
        draw = row.readout
        assert draw is not None
        require(are_below(vocab_size, [*draw.logit_bias, *draw.labels]), _OUTSIDE)
        self._draw, self._tokens, self._vocab_size = draw, row.tokens, vocab_size
        self._lasting = _LASTING.pack(
            len(draw.logit_bias), min(draw.top_k, vocab_size), mix(mix(draw.seed) ^ draw.choice),
            draw.temperature, draw.top_p, draw.min_p,
            draw.repetition_penalty, draw.presence_penalty,
        )  # fmt: skip
        self._biases = b"".join(_BIAS.pack(*pair) for pair in draw.logit_bias.items())

        repeats = draw.repetition_penalty != 1  # the only penalty for which the prompt counts
        self._penalised = bool(repeats or draw.presence_penalty or draw.frequency_penalty)
        prompt = list(set(row.tokens[: row.prompt_tokens])) if repeats else []
        require(are_below(vocab_size, prompt), _OUTSIDE)
        self._seen = array("i", bytes(8 * len(prompt)))
        self._seen[::2] = array("i", prompt)
        self._times_at = dict(zip(prompt, range(1, len(self._seen), 2), strict=True))
        self._counted = 0 if draw.frequency_as_share else row.prompt_tokens

    def continues_in(self, row: Row) -> bool:
        """Whether the counts so far hold for `row`. They do if it has the same, growing list."""
        same = row.readout is self._draw and row.tokens is self._tokens
        return same and row.start + row.count >= self._counted

    def written_for(self, row: Row) -> bytes:
        end = row.start + row.count
        if self._penalised:
            self._count_up_to(end)
        header = _CHANGING.pack(end, len(self._times_at), row.allowed is not None)
        penalty = self._draw.frequency_penalty / (end if self._draw.frequency_as_share else 1)
        record = header + self._lasting + _FREQUENCY.pack(penalty) + self._biases
        record += self._seen.tobytes()
        if row.allowed is None:
            return record
        require(8 * len(row.allowed) >= self._vocab_size, "a mask must have a bit for every token")
        return record + row.allowed + bytes(-len(row.allowed) % 4)

    def _count_up_to(self, end: int) -> None:
        for token in self._tokens[self._counted : end]:
            if token not in self._times_at:
                require(0 <= token < self._vocab_size, _OUTSIDE)
                self._times_at[token] = len(self._seen) + 1
                self._seen.extend((token, 0))
            self._seen[self._times_at[token]] += 1
            self._counted += 1


def mix(x: int) -> int:
    """The start of a draw's random numbers. `sampling._mix` is the same, and does the rest."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31
