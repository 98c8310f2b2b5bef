"""Made-up steps, to be timed. They write all over the cache, so they come before any request."""

import random
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from paceline.records import BLOCK_TOKENS, CacheLayout, Draw, Pooled, Recurrence, Row, Step, Window
from paceline.runners import Runner
from paceline.scheduling.memory import blocks_for


class RowSize(NamedTuple):
    start: int
    tokens: int
    sample: bool
    drafts: int = 0


class DummySteps:
    """Keys and values lie in the first blocks, and states in the rest. Either, if it were read as
    the other, could be NaN."""

    def __init__(self, vocab_size: int, layout: CacheLayout, blocks: int) -> None:
        self._vocab_size, self._layout = vocab_size, layout
        self.states = max(1, blocks // 2 // layout.state_blocks) if layout.state_blocks else 0
        self.kv_blocks = blocks - self.states * layout.state_blocks
        self._random = random.Random(0)

    def step(self, sizes: Iterable[RowSize]) -> Step:
        """With a recurrent model, its rows and drafts together may not outnumber `states`."""
        states = iter(self._random.sample(range(self.states), self.states))
        return Step([self._row(index, size, states) for index, size in enumerate(sizes)])

    def _row(self, index: int, size: RowSize, states: Iterator[int]) -> Row:
        layout, start, end = self._layout, size.start, size.start + size.tokens
        # Equal tokens would all go to the same few experts.
        tokens = self._random.choices(range(self._vocab_size), k=size.tokens + size.drafts)
        prompt_tokens = start if size.tokens == 1 else end
        known, draw = [0] * start + tokens[: size.tokens], Draw() if size.sample else None
        if layout.is_empty:  # an encoder's row is a whole text
            return Row(index, tokens, len(tokens), 0, len(tokens), [], Draw(pooled=Pooled()))
        row = Row(index, known, prompt_tokens, start, size.tokens, [], draw)
        row.drafts = tokens[size.tokens :]
        blocks = blocks_for(end + size.drafts)
        if layout.full_attention:
            row.blocks = self._table(blocks)
        if layout.window_blocks:
            first = max(0, start + 1 - layout.window_tokens) // BLOCK_TOKENS
            row.window = Window(
                first * BLOCK_TOKENS, self._table((blocks - first) * layout.window_blocks)
            )
        if layout.state_blocks:
            targets = [(end + at, self._state(next(states))) for at in range(1 + size.drafts)]
            row.recurrence = Recurrence(targets[-1][1] if start else [], list(targets))
        return row

    def _table(self, blocks: int) -> list[int]:
        first = self._random.randrange(self.kv_blocks)
        return [(first + at) % self.kv_blocks for at in range(blocks)]

    def _state(self, number: int) -> list[int]:
        first = self.kv_blocks + number * self._layout.state_blocks
        return list(range(first, first + self._layout.state_blocks))


def time_step(runner: Runner, step: Step) -> float:
    began = time.perf_counter()
    runner.run(step)
    return time.perf_counter() - began
