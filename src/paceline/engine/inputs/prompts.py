"""Turns text, token ids or a conversation into a prompt. This runs on the caller's thread."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from functools import cached_property
from numbers import Integral
from typing import Any

from paceline.engine.inputs.messages import CALL_OPEN, Message, Tool, plain, spell_out_tools
from paceline.errors import ContextExceeded, InvalidRequest
from paceline.models import Model

__all__ = ["Message", "Prompts"]

_SLICE_CHARACTERS = 32_768
_NOBODYS_TEXT = "\U0010fffd"  # a private-use character, with which no real message starts


class Prompts:
    """Checks and tokenises prompts for one model. It is safe from any thread."""

    def __init__(self, model: Model, max_model_len: int) -> None:
        self._tokenizer = model.tokenizer
        self._vocab_size = model.description.vocab_size
        self._max_model_len = max_model_len

    def from_text(self, prompt: str | Sequence[int]) -> list[int]:
        """The tokens of a prompt that is to be continued as it stands."""
        if isinstance(prompt, str):
            self._check_text(prompt, "prompt")
            tokens = self._tokenizer.encode(prompt)
        elif isinstance(prompt, Collection) and not isinstance(prompt, bytes | Mapping | Set):
            if len(prompt) > 2 * self._max_model_len:
                raise self._far_too_long(len(prompt), "prompt")
            tokens = self.token_ids(prompt, "prompt")
        else:
            raise InvalidRequest("prompt must be a string or a list of token ids", "prompt")
        if not tokens:
            raise InvalidRequest("prompt is empty; the model needs at least one token", "prompt")
        return tokens

    def from_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens of a conversation in the model's chat template, ready for the reply."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequest("messages must be a list of at least one message", "messages")
        if len(messages) > self._max_model_len:
            raise self._far_too_long(len(messages), "messages")
        given: list[Message] = [plain(one, f"messages[{at}]") for at, one in enumerate(messages)]
        parts = [*(part for one in given for part in one.values()), tools, chat_template_kwargs]
        self._check_text("\n".join(str(part) for part in parts if part), "messages")
        has_tools = tools or any(one["role"] == "tool" or "tool_calls" in one for one in given)
        if has_tools and not self._tokenizer.takes_tools:
            given, tools = spell_out_tools(given, tools or ()), None
        return self._tokenizer.encode_chat(given, tools, chat_template_kwargs)

    def system_tokens(
        self, prompt: list[int], messages: Sequence[Message], tools: Sequence[Tool] | None
    ) -> int:
        """How much of a conversation's `prompt` is its leading system message and its tools.

        Templates put those in different places, so this finds how far the prompt agrees with that
        of a conversation that has them and nothing else of this one.
        """
        system = [one for one in messages[:1] if plain(one, "messages[0]")["role"] == "system"]
        try:
            other = self.from_chat([*system, {"role": "user", "content": _NOBODYS_TEXT}], tools)
        except InvalidRequest:
            return 0
        differences = (at for at, token in enumerate(prompt) if other[at : at + 1] != [token])
        return next(differences, 0)

    @cached_property
    def asks_for_call_tags(self) -> bool:
        """Whether a prompt with tools tells the model to write its calls in `<tool_call>` tags."""
        function = {"name": "f", "description": "A tool.", "parameters": {"properties": {}}}
        tools = [{"type": "function", "function": function}]
        tokens = self.from_chat([{"role": "user", "content": "Hi"}], tools)
        return CALL_OPEN.encode() in b"".join(map(self._tokenizer.token_bytes, tokens))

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

    def _check_text(self, text: str, field: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest(f"{field} holds a lone surrogate, not text", field) from None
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
