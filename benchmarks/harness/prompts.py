"""Prompts of an exact length that no prefix cache can shorten."""

import random
import re

from paceline.models import Model

_WORD = re.compile(rb" [a-z]{3,}")


class Prompts:
    """Random words of one token each. No two prompts begin with the same one."""

    def __init__(self, model: Model, seed: int = 0) -> None:
        tokens = range(model.description.vocab_size)
        self._words = [t for t in tokens if _WORD.fullmatch(model.tokenizer.token_bytes(t))]
        self._random = random.Random(seed)
        self._unused_openings = self._random.sample(self._words, len(self._words))

    def fresh(self, tokens: int) -> list[int]:
        return [self._unused_openings.pop(), *self._random.choices(self._words, k=tokens - 1)]
