"""Parts an answer into its words and its tool calls, as the text arrives.

The answer was held to `forms.tools_grammar`, so a call can be cut short but never malformed. The
parts are the same however the text is split, so a stream adds up to the whole reply.
"""

import re
import secrets
from dataclasses import dataclass

from paceline.engine.inputs.messages import CALL_CLOSE, CALL_OPEN

_SLICE_CHARACTERS = 256  # each call copies what is unread, so a whole answer is read in slices
_NEXT_IN_TAGS = re.compile(rf'\{{"name": "([^"]*)", "arguments": |{CALL_CLOSE}')


@dataclass(slots=True)
class ParsedToolCall:
    """A call, or the next piece of one. Only its first piece has a name and an id."""

    index: int
    arguments: str = ""
    name: str | None = None
    id: str | None = None


class CallReader:
    def __init__(self, after_words: bool) -> None:
        """Unless calls may come `after_words`, an answer that starts otherwise has none."""
        self.calls = 0
        self.in_tags = False
        self._after_words = after_words
        self._has_words = False  # since the last call
        self._unread = ""
        self._in_arguments = self._in_string = self._escaped = False
        self._depth = 0

    def push(self, text: str, last: bool) -> tuple[str, list[ParsedToolCall]]:
        """The words and the pieces of calls that `text` adds."""
        words: list[str] = []
        pieces: list[ParsedToolCall] = []
        for start in range(0, len(text) or 1, _SLICE_CHARACTERS):
            end = start + _SLICE_CHARACTERS
            self._unread += text[start:end]
            self._read(words, pieces, last and end >= len(text))
        return "".join(words), pieces

    def _read(self, words: list[str], pieces: list[ParsedToolCall], last: bool) -> None:
        unread_before = None
        while unread_before != len(self._unread):
            unread_before = len(self._unread)
            if self._in_arguments:
                self._read_arguments(pieces)
            elif self.in_tags:
                self._read_between_calls(pieces)
            else:
                words.append(self._read_words(last))

    def _read_words(self, last: bool) -> str:
        text = self._unread
        if not self._after_words and (self._has_words or text.lstrip()[:1] not in "<"):
            self._has_words, self._unread = True, ""
            return text
        before, tag, after = text.partition(CALL_OPEN)
        if tag:
            self.in_tags, self._has_words, self._unread = True, False, after
            return before.rstrip()
        # Space before a tag is layout, so it is held back along with what could start a tag.
        words = text[: _start_of_tag(text)].rstrip()
        if last and (self._has_words or text.strip() or not self.calls):
            words = text
        self._has_words |= bool(words)
        self._unread = text[len(words) :]
        return words

    def _read_between_calls(self, pieces: list[ParsedToolCall]) -> None:
        if found := _NEXT_IN_TAGS.search(self._unread):
            self._unread = self._unread[found.end() :]
            self.in_tags = self._in_arguments = found[0] != CALL_CLOSE
            if self._in_arguments:
                pieces.append(ParsedToolCall(self.calls, "", found[1], _new_id()))
                self.calls += 1

    def _read_arguments(self, pieces: list[ParsedToolCall]) -> None:
        end = 0
        while self._in_arguments and end < len(self._unread):
            self._follow(self._unread[end])
            end += 1
        if end:
            if not pieces or pieces[-1].index != self.calls - 1:
                pieces.append(ParsedToolCall(self.calls - 1))
            pieces[-1].arguments += self._unread[:end]
            self._unread = self._unread[end:]

    def _follow(self, character: str) -> None:
        """The arguments end where their braces balance, not counting those in strings."""
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character in "{}":
            self._depth += 1 if character == "{" else -1
            self._in_arguments = self._depth > 0


def _start_of_tag(text: str) -> int:
    at = text.rfind("<")
    return at if at >= 0 and CALL_OPEN.startswith(text[at:]) else len(text)


def _new_id() -> str:
    """Nine letters and digits, which is all that Mistral's template takes back."""
    return secrets.token_hex(5)[:9]
