"""What one request's reply may hold. Its grammar and its parser are both made from this."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from paceline.engine.decoding.forms.families import NAME, CallForm, ThoughtForm
from paceline.engine.decoding.forms.markers import Markers
from paceline.engine.decoding.grammar import Grammar


class Place(Enum):
    """Where in a reply the next token comes."""

    START = auto()  # a thought may still open
    THOUGHT = auto()
    ANSWER = auto()  # at its very start
    TEXT = auto()


@dataclass(frozen=True, slots=True)
class Function:
    """A tool that may be called."""

    schema: dict[str, Any]  # of its arguments
    strict: bool


@dataclass(frozen=True)
class Expected:
    markers: Markers
    begins_at: Place  # where the prompt has left off
    thought: ThoughtForm | None = None
    calls: CallForm | None = None  # None if there are no functions
    functions: Mapping[str, Function] = field(default_factory=dict)
    must_call: bool = False
    parallel_calls: bool = True
    text_format: Grammar | None = None

    @property
    def free_text(self) -> bool:
        return not self.must_call and self.text_format is None

    @property
    def text_header(self) -> str:
        return self.thought.text_header if self.thought else ""

    @cached_property
    def call_starts(self) -> list[str]:
        """What an answer that is a call starts with, as the parser is given it."""
        form = self.calls
        if form is None:
            return []
        heads = (head.replace(NAME, name) for head in form.heads for name in self.functions)
        starts = form.openings or heads
        return [self.markers.as_read(start).lstrip() for start in starts]

    @cached_property
    def any_head(self) -> re.Pattern[str]:
        assert self.calls
        return self.markers.head_pattern(self.calls)
