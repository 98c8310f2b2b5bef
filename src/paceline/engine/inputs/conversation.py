"""A conversation and what is asked of its reply, with no trace of the protocol that brought it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from paceline.engine.decoding.forms.expected import Function
from paceline.engine.decoding.forms.markers import NAME_PATTERN
from paceline.engine.decoding.grammar import Grammar, tidy_schema
from paceline.errors import InvalidRequest

MAX_TOOLS = 512
MAX_NAME_CHARACTERS = 128

Message = Mapping[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_THOUGHT_TOKENS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
_NO_ARGUMENTS: dict[str, Any] = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Tool:
    """Its arguments are held to `parameters`. Unless it is `strict`, only as far as they can be."""

    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if len(self.name) > MAX_NAME_CHARACTERS or not re.fullmatch(NAME_PATTERN, self.name):
            rule = f"1 to {MAX_NAME_CHARACTERS} letters, digits and the signs _ . : / -"
            raise InvalidRequest(f"tools: a name must be {rule}; got {self.name!r:.130}", "tools")
        if self.parameters and self.parameters.get("type", "object") != "object":
            raise InvalidRequest(f"tools: the parameters of {self.name} must be an object", "tools")

    def for_template(self) -> dict[str, Any]:
        given = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {key: value for key, value in given.items() if value is not None}
        return {"type": "function", "function": function}

    def function(self) -> Function:
        if not self.parameters:
            return Function(_NO_ARGUMENTS, self.strict)
        schema = tidy_schema(self.parameters, "tools") | {"type": "object"}
        # A model that is free to add arguments makes some up, and the function then fails.
        closed = "properties" in schema and not _combines(schema)
        return Function(_NO_ARGUMENTS | schema if closed else schema, self.strict)


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages have the keys of OpenAI's chat, and an assistant's may have `reasoning`."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    allowed_tools: Collection[str] | None = None  # the model is still shown them all
    parallel_calls: bool = True
    response_format: Grammar | None = None  # of the answer's text
    reasoning_effort: Effort | None = None
    thinking_budget: int | None = None  # in tokens. It overrides the effort's, and 0 is no thought
    continue_last: bool = False  # whether the reply carries on the last message
    template_variables: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequest(f"tools may have at most {MAX_TOOLS} entries", "tools")
        if len(names) < len(self.tools):
            raise InvalidRequest("tools has two functions of the same name", "tools")
        for name in self.allowed_tools or ():
            if name not in names:
                rule = f"tool_choice names {name!r:.130}, which is not in tools"
                raise InvalidRequest(rule, "tool_choice")
        if self.tool_choice == "required" and not self.callable_tools:
            raise InvalidRequest("tool_choice asks for a call, but tools is empty", "tool_choice")

    @property
    def shown_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice == "none" else self.tools

    @property
    def callable_tools(self) -> list[Tool]:
        allowed = self.allowed_tools
        return [tool for tool in self.shown_tools if allowed is None or tool.name in allowed]

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the model's template."""
        if self.reasoning_effort is None and self.thinking_budget is None:
            return None
        return self.max_thought_tokens(None) != 0

    def max_thought_tokens(self, max_tokens: int | None) -> int | None:
        """An effort that has a bound also leaves half of `max_tokens` for the answer."""
        if self.thinking_budget is not None:
            return self.thinking_budget
        bound = _THOUGHT_TOKENS.get(self.reasoning_effort or "")
        return bound if bound is None or max_tokens is None else min(bound, max_tokens // 2)


def _combines(schema: dict[str, Any]) -> bool:
    """Whether it can have properties that it does not list itself."""
    unlisted = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    required, listed = schema.get("required", []), schema["properties"]
    if not (isinstance(required, list) and isinstance(listed, dict)):
        return True
    return bool(unlisted) or any(not isinstance(n, str) or n not in listed for n in required)
