"""Keeps a control token that a user types, such as `<|im_end|>`, from acting as one.

Encoding the user's text apart from the template's would change the ids where the two meet. So the
prompt is encoded in one piece, by a tokenizer that takes a control token's spelling as plain text
and knows the token only by a secret alias:

1. `hide` disguises the spellings in the messages.
2. The template renders them, and adds its own control tokens.
3. `activate` turns every spelling that is still visible into its alias.
4. `reveal` undoes the disguise, and what the user typed is encoded as text.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

# A model writes these within its own turn, and people put them in prompts to show it how.
_WITHIN_A_TURN = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})
_BRACKETED = re.compile(r"<.+>|\[.+]")


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        """Teach `backend` the aliases, and make it blind to the spellings.

        Some vocabularies do not call their turn markers special. The `template` gives those away.
        """
        added = backend.get_added_tokens_decoder()
        unmarked = {
            i: t
            for i, t in added.items()
            if not t.special and _BRACKETED.fullmatch(t.content) and t.content in template
            if t.content not in _WITHIN_A_TURN
        }
        controls = {i: t for i, t in added.items() if t.special} | unmarked
        self._unmarked = _any_of(token.content for token in unmarked.values())
        backend.add_special_tokens([token.content for token in unmarked.values()])
        self._secret = secret = _secret()
        self._aliases = {token.content: f"\0{secret}:{i}\0" for i, token in controls.items()}
        aliases = {
            i: tokenizers.AddedToken(
                self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
            )
            for i, t in controls.items()
        }
        backend.add_tokens(list(aliases.values()))
        backend.encode_special_tokens = True
        self._real_ids = {backend.token_to_id(alias.content): i for i, alias in aliases.items()}

        self._spelling = _any_of(self._aliases)
        self._beginnings = {text[:n] for text in self._aliases for n in range(1, len(text))}
        self._longest = max(map(len, self._aliases), default=0)
        self._disguise = _secret()
        self._disguised = re.compile(self._disguise + r"([0-9]{7})")

    def hide(self, value: Any) -> Any:
        """A copy of some JSON data in which no string holds a control token's spelling."""
        if isinstance(value, str):
            return self._hide_in_text(value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def activate(self, text: str) -> str:
        return self._spelling.sub(lambda match: self._aliases[match[0]], text)

    def activate_unmarked(self, text: str) -> str:
        """Only the markers that are not special. In a reply those are tokens that have text."""
        return self._unmarked.sub(lambda match: self._aliases[match[0]], text)

    def for_error(self, text: str) -> str:
        """A template's message may quote the user, and must not give an alias away."""
        return self.reveal(text).replace(self._secret, "")

    def reveal(self, text: str) -> str:
        return self._disguised.sub(lambda match: chr(int(match[1])), text)

    def real_ids(self, ids: list[int]) -> list[int]:
        """Replace each alias's id with that of the control token."""
        return [self._real_ids.get(i, i) for i in ids]

    def _hide_in_text(self, text: str) -> str:
        text = self._spelling.sub(lambda match: self._in_disguise(match[0]), text)
        # A spelling that begins at the end of this text could be completed by the next one.
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start:end] in self._beginnings:
                return text[:start] + self._in_disguise(text[start:end]) + text[end:]
        return text

    def _in_disguise(self, text: str) -> str:
        # Digits pass unchanged through a template's filters, such as `trim`, `upper` and `tojson`.
        return "".join(f"{self._disguise}{ord(character):07}" for character in text)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _secret() -> str:
    return f"{secrets.randbelow(10**20):020}"
