"""Rows for a model with any kinds of memory, made without a scheduler."""

from itertools import count, islice

import numpy as np

from paceline.records import BLOCK_TOKENS, Draw, Recurrence, Row, Step, Window
from paceline.runners.cpu.runner import CpuRunner, cache_layout


class Sequences:
    """Gives each list of tokens blocks of its own, of every kind."""

    def __init__(self, model, quantization, *prompts):
        self.model, self.quantization, self.prompts = model, quantization, prompts
        self.layout, self._unused = cache_layout(model.description, quantization), count()
        spans = [-(-len(prompt) // BLOCK_TOKENS) for prompt in prompts]
        self.full = [self.take(n * self.layout.full_attention) for n in spans]
        self.sliding = [self.take(n * self.layout.window_blocks) for n in spans]
        self.states = [self.take(self.layout.state_blocks) for _ in prompts]

    def take(self, blocks):
        return list(islice(self._unused, blocks))

    def runner(self, threads=2):
        """With a cache of every block that has been taken."""
        tokens = BLOCK_TOKENS * (next(self._unused) + 1)
        return CpuRunner(self.model, self.quantization, tokens, threads)

    def row(self, index, start, end, draw=None):
        """Its window starts as late as it can, and its state is updated in place."""
        tokens, layout = self.prompts[index], self.layout
        row = Row(index, tokens, len(tokens), start, end - start, self.full[index], draw)
        if layout.window_blocks:
            passed = max(0, start - layout.window_tokens + 1) // BLOCK_TOKENS
            blocks = self.sliding[index][passed * layout.window_blocks :]
            row.window = Window(passed * BLOCK_TOKENS, blocks)
        if state := self.states[index]:
            row.recurrence = Recurrence(state if start else [], [(end, state)])
        return row


def logprobs(model, tokens, quantization="none"):
    """[position][token]"""
    sequences = Sequences(model, quantization, tokens)
    runner, draw = sequences.runner(1), Draw(labels=tuple(range(model.description.vocab_size)))
    steps = (Step([sequences.row(0, at, at + 1, draw)]) for at in range(len(tokens)))
    return np.array([runner.run(step).logprobs[0][0].labels for step in steps], np.float32)
