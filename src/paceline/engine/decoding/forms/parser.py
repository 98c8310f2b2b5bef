"""Reads a reply, as its text arrives, into a thought, text and tool calls.

Wherever calls are expected the reply is held to `reply_grammar`, so a call can be cut short but is
never malformed. The parts are the same however the text is split.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from paceline.engine.decoding.forms.arguments import ArgumentReader, argument_reader
from paceline.engine.decoding.forms.expected import Expected, Place
from paceline.engine.decoding.forms.markers import start_of, without_stand_ins
from paceline.engine.outputs import ToolCallDelta

_LAYOUT = " \n"
_LONGEST_HEADER = 64  # a model that has strayed from its headers must not be held back for ever


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ReplyParser:
    """A state is a method. It takes what it can of `_unread`, and may name the next state."""

    def __init__(self, expected: Expected) -> None:
        self.calls = 0
        self._expected = expected
        self._as_read = expected.markers.as_read
        thought = expected.thought
        self._opening = self._as_read(thought.opening) if thought else ""
        self._closing = self._as_read(thought.closing) if thought else ""
        form = expected.calls
        self._call_openings = list(map(self._as_read, form.openings)) if form else []
        self._state: Callable[[], None] = {
            Place.START: self._start,
            Place.THOUGHT: self._thought,
            Place.ANSWER: self._answer,
            Place.TEXT: self._text,
        }[expected.begins_at]
        self._unread = ""
        self._parts = Parts()
        self._last = False
        self._has_thought = False
        self._arguments: ArgumentReader | None = None

    @property
    def place(self) -> Place:
        """Calls count as the answer."""
        if self._state == self._start:
            return Place.START
        return Place.THOUGHT if self._state == self._thought else Place.ANSWER

    @property
    def in_calls(self) -> bool:
        return self._state in (self._between_calls, self._in_arguments)

    @property
    def calls_are_whole(self) -> bool:
        return self.calls > 0 and self._state == self._between_calls

    def push(self, text: str, last: bool = False) -> Parts:
        """What `text` adds. Whatever may yet prove to be a marker is held back until the `last`."""
        self._unread += text
        self._last = last
        self._parts = Parts()
        before = None
        while before != (now := (self._state, len(self._unread))):
            before = now
            self._state()
        return self._parts

    def _start(self) -> None:
        if (found := self._starts_with([self._opening])) is None:
            return
        if found:
            self._unread = self._unread.partition(self._opening)[2]
        self._state = self._thought if found else self._answer

    def _thought(self) -> None:
        if not self._has_thought:
            self._unread = self._unread.lstrip(_LAYOUT)
        said, closed = self._take_until(self._closing)
        self._parts.reasoning += without_stand_ins(said if not self._last else said.rstrip(_LAYOUT))
        self._has_thought |= bool(said)
        if closed:
            self._state = self._gap

    def _gap(self) -> None:
        """A format may itself start with space, so there the grammar fixes the gap."""
        assert self._expected.thought
        gap = self._expected.thought.gap
        if self._expected.text_header:
            self._state = self._start  # each of Harmony's messages may be on any channel
        elif self._expected.free_text:
            self._unread = self._unread.lstrip(_LAYOUT)
            self._state = self._answer if self._unread else self._gap
        elif len(self._unread) >= len(gap):
            self._unread, self._state = self._unread.removeprefix(gap), self._answer

    def _answer(self) -> None:
        if (found := self._starts_with(self._expected.call_starts)) is None:
            return
        if found:
            if self._call_openings:
                self._take_until(*self._call_openings)
            self._state = self._between_calls
        elif self._expected.must_call:  # cut before it had named a function
            self._unread, self._state = "", self._between_calls
        else:
            self._state = self._header if self._expected.text_header else self._text

    def _header(self) -> None:
        """Harmony's text follows the name of its channel, of which there are several."""
        start, _, end = self._as_read(self._expected.text_header).partition("final")
        _, found, text = self._unread.partition(end)
        if found and self._starts_with([start]):
            self._unread, self._state = text, self._text
        elif self._starts_with([start]) is False or len(self._unread) > _LONGEST_HEADER:
            self._state = self._text

    def _text(self) -> None:
        if self._expected.text_header:
            said, found = self._take_until(self._closing)
            self._state = self._start if found else self._text
        elif self._call_openings and self._expected.text_format is None:
            said, found = self._take_until(*self._call_openings)
            self._state = self._between_calls if found else self._text
        else:
            said, self._unread = self._unread, ""
        self._parts.text += without_stand_ins(said)

    def _between_calls(self) -> None:
        form = self._expected.calls
        assert form
        if found := self._expected.any_head.search(self._unread):
            name = found[found.lastindex or 0]  # each form of head has one group
            self._unread = self._unread[found.end() :]
            self._arguments = argument_reader(self._expected, name)
            self._parts.calls.append(ToolCallDelta(self.calls, "", _new_id(), name))
            self.calls += 1
            self._state = self._in_arguments
        elif form.may_be_empty and not self.calls:
            _, closed, rest = self._unread.partition(self._as_read(form.closing))
            if closed:
                self._unread, self._state = rest, self._text

    def _in_arguments(self) -> None:
        assert self._arguments
        written, self._unread = self._arguments.read(self._unread)
        if written:
            if not self._parts.calls:
                self._parts.calls.append(ToolCallDelta(self.calls - 1, ""))
            self._parts.calls[-1].arguments += written
        if self._arguments.done:
            self._state = self._between_calls

    def _starts_with(self, markers: Sequence[str]) -> bool | None:
        """Whether the unread text does, layout aside. None if it is too soon to tell."""
        text = self._unread.lstrip(_LAYOUT)
        if text.startswith(tuple(markers)):
            return True
        undecided = not self._last and any(marker.startswith(text) for marker in markers)
        return None if undecided else False

    def _take_until(self, *markers: str) -> tuple[str, bool]:
        """The text before any of `markers`, and whether one has come. Space before it is layout."""
        before = self._unread
        if found := [(at, marker) for marker in markers if (at := before.find(marker)) >= 0]:
            at, marker = min(found)
            self._unread = before[at + len(marker) :]
            return before[:at].rstrip(_LAYOUT), True
        if not self._last:
            before = before[: min(start_of(marker, before) for marker in markers)].rstrip(_LAYOUT)
        self._unread = self._unread[len(before) :]
        return before, False


def _new_id() -> str:
    """Nine letters and digits, as Mistral's models write them."""
    return secrets.token_hex(5)[:9]
