"""Turns text or token ids into a prompt. This runs on the caller's thread."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

from paceline.errors import ContextExceeded, InvalidRequest
from paceline.models import Model

_SLICE_CHARACTERS = 32_768


class Prompts:
    """Checks and tokenises prompts for one model. It is safe from any thread."""

    def __init__(self, model: Model, max_model_len: int) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self._vocab_size = model.description.vocab_size
        self._max_model_len = max_model_len

    def from_text(self, prompt: str | Sequence[int], add_start: bool = True) -> list[int]:
        """The tokens of a prompt that is to be continued as it stands."""
        self.check_task()
        if isinstance(prompt, str):
            self.check_size(prompt, "prompt")
            tokens = self._tokenizer.encode(prompt, add_start)
        elif isinstance(prompt, Collection) and not isinstance(prompt, bytes | Mapping | Set):
            if len(prompt) > 2 * self._max_model_len:
                raise self._far_too_long(len(prompt), "prompt")
            tokens = self.token_ids(prompt, "prompt")
        else:
            raise InvalidRequest("prompt must be a string or a list of token ids", "prompt")
        if not tokens:
            raise InvalidRequest("prompt is empty; the model needs at least one token", "prompt")
        return tokens

    def token_ids(self, tokens: Iterable[Any], field: str) -> list[int]:
        """`tokens` as a list, if every one is in the vocabulary. The kernels rely on that."""
        ids = []
        for token in tokens:
            whole = type(token) is int or (type(token) is not bool and isinstance(token, Integral))
            if not whole or not 0 <= token < self._vocab_size:
                rule = f"{field} takes token ids from 0 to {self._vocab_size - 1}"
                raise InvalidRequest(f"{rule}; got {reprlib.repr(token)}", field)
            ids.append(int(token))
        return ids

    def check_task(self) -> None:
        self._model.require("generate")

    def check_count(self, entries: int, field: str) -> None:
        """Refuse more messages than there are tokens in the context, before any is read."""
        if entries > self._max_model_len:
            raise self._far_too_long(entries, field)

    def check_size(self, text: str, field: str) -> None:
        """Refuse a text that is far too long for the context, before it is tokenised."""
        if len(text) <= _SLICE_CHARACTERS:
            return
        # Tokenising takes a hundred times the text's size in memory, so a huge text is counted in
        # slices first. A cut changes the count by a token or two, which the factor of two covers.
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            tokens += len(self._tokenizer.encode(text[start : start + _SLICE_CHARACTERS]))
            if tokens > 2 * self._max_model_len:
                raise self._far_too_long(tokens, field)

    def _far_too_long(self, tokens: int, field: str) -> InvalidRequest:
        return ContextExceeded(
            f"the prompt has {tokens} tokens or more, but prompt and answer together must fit "
            f"in {self._max_model_len}",
            field,
            tokens,
            self._max_model_len,
        )
