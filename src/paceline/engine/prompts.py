"""Turns text, token ids or a conversation into a prompt. This runs on the caller's thread."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

from paceline.errors import InvalidRequest
from paceline.models import Model

Message = Mapping[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_SLICE_CHARACTERS = 32_768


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

    def from_chat(self, messages: Sequence[Message]) -> list[int]:
        """The tokens of a conversation in the model's chat template, ready for the reply."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequest("messages must be a list of at least one message", "messages")
        if len(messages) > self._max_model_len:
            raise self._far_too_long(len(messages), "messages")
        plain = [_plain(message, f"messages[{at}]") for at, message in enumerate(messages)]
        self._check_text("\n".join(text for one in plain for text in one.values()), "messages")
        return self._tokenizer.encode_chat(plain)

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
        return InvalidRequest(
            f"the prompt has {tokens} tokens or more, but prompt and answer together must fit "
            f"in {self._max_model_len}",
            field,
        )


def _plain(message: object, where: str) -> dict[str, str]:
    """A message as chat templates expect it: a role that they know, and one string."""
    if not isinstance(message, Mapping):
        raise InvalidRequest(f"{where} must be an object with a role and content", where)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        rule = f"{where}.role must be one of {', '.join(_ROLES)}"
        raise InvalidRequest(f"{rule}; got {reprlib.repr(role)}", f"{where}.role")
    for key in ("tool_calls", "function_call", "audio"):
        if message.get(key):
            raise InvalidRequest(f"{where}.{key} is not supported", f"{where}.{key}")
    content = message.get("content")
    if content is None and role == "assistant":
        content = ""
    plain = {"role": _ROLES[role], "content": _text_of(content, f"{where}.content")}
    if isinstance(name := message.get("name"), str):
        plain["name"] = name
    return plain


def _text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{where} must be a string or a list of text parts", where)
    texts = []
    for at, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            rule = 'only parts such as {"type": "text", "text": "..."} are supported'
            place = f"{where}[{at}]"
            raise InvalidRequest(f"{place} has type {reprlib.repr(kind)}, but {rule}", place)
        texts.append(part["text"])
    return "\n".join(texts)
