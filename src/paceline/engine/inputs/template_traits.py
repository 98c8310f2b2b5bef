"""What a model's chat template does with thoughts and tools, found by trying it.

A model's name says nothing of this: a fine-tune or a GGUF file can have any name and any template.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from paceline.engine.decoding.forms import families
from paceline.engine.decoding.forms.families import NAME, CallForm, ThoughtForm
from paceline.engine.decoding.forms.markers import pattern
from paceline.engine.inputs.conversation import Message
from paceline.errors import InvalidRequest
from paceline.models import Tokenizer

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # where templates look for one

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "X."}}}
_TOOL = {"name": "a_tool", "description": "A tool.", "parameters": _PARAMETERS}
_FUNCTION = {"name": "a_call", "arguments": {"x": 1}}
_CALL = {"id": "abcde1234", "type": "function", "function": _FUNCTION}
_USER = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": "Hello"}
_CALLING: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "a_result", "tool_call_id": _CALL["id"]}


class TemplateTraits:
    """Each trait is found when it is first needed. Any thread may ask."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._source = tokenizer.template.text

    @cached_property
    def thought(self) -> ThoughtForm | None:
        """A fine-tune may think though its template is silent on it, so the vocabulary counts."""
        forms = families.THOUGHT_FORMS
        written = (f for f in forms if f.opening in self._source or f.closing in self._source)
        known = (form for form in forms if self._tokenizer.has_marker(form.closing))
        return next(written, None) or next(known, None)

    @cached_property
    def expects_a_thought(self) -> bool:
        """Whether the model is made to think, so that an empty thought is no surprise to it."""
        form = self.thought
        if form is None or not (form.opening in self._source or form.closing in self._source):
            return False
        return bool(form.text_header) or self._tokenizer.has_marker(form.closing)

    @property
    def has_thinking_switch(self) -> bool:
        return "enable_thinking" in self._source

    @cached_property
    def wants_thoughts_inline(self) -> bool:
        """Whether an earlier thought reaches the model only as a part of its message's text."""
        if not (self.expects_a_thought and self.thought):
            return False
        apart = dict.fromkeys(THOUGHT_KEYS, "a_thought")
        tries = ([_USER, _CALLING | apart, _RESULT], [_USER, _ANSWER | apart])
        if any("a_thought" in self._render(messages) for messages in tries):
            return False
        inline = {"content": f"{self.thought.start}a_thought{self.thought.end}Hello"}
        return "a_thought" in self._render([_USER, _ANSWER | inline, _USER])

    @cached_property
    def calls(self) -> CallForm:
        prompt = self._round_trip
        if "a_tool" not in prompt or "a_result" not in prompt:
            return families.SPELLED_OUT
        if self.renders_calls:
            found = (form for form in families.CALL_FORMS if _first_call(form).search(prompt))
        else:
            found = (form for form in families.CALL_FORMS if form.clue and form.clue in prompt)
        return next(found, families.SPELLED_OUT)

    @property
    def renders_calls(self) -> bool:
        return "a_call" in self._round_trip

    @cached_property
    def takes_words_with_calls(self) -> bool:
        """Whether a message may have a thought, text and calls, and the text stays in its turn."""
        said = dict.fromkeys(THOUGHT_KEYS, "a_thought") | {"content": "a_word"}
        prompt = self._render([_USER, {**_CALLING, **said}, _RESULT], _TOOL)
        return "a_word" in prompt.partition("a_result")[0]

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may lack a description and parameters."""
        return "a_tool" in self._render([_USER], {"name": "a_tool"})

    @cached_property
    def takes_any_order(self) -> bool:
        """Whether a role may speak twice in a row, and the system later than first."""
        first, second, late = ({"role": "system", "content": f"a_rule_{n}"} for n in range(3))
        prompt = self._render([first, second, _USER, _USER, _ANSWER, _ANSWER, late, _USER])
        return all(f"a_rule_{n}" in prompt for n in range(3))

    @cached_property
    def _round_trip(self) -> str:
        return self._render([_USER, _CALLING, _RESULT], _TOOL)

    def _render(self, messages: Sequence[Message], function: dict[str, Any] | None = None) -> str:
        tools = [{"type": "function", "function": function}] if function else None
        try:
            return self._tokenizer.template.render(messages, tools, {})
        except InvalidRequest:
            return ""


def _first_call(form: CallForm) -> re.Pattern[str]:
    starts = (form.opening + start + head for start in form.list_starts for head in form.heads)
    return re.compile("|".join(pattern(start.replace(NAME, "a_call")) for start in starts))
