"""Reads a request's messages, block by block, into a conversation."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import SkipValidation

from paceline.errors import InvalidRequest
from paceline.protocols.turns import Turns, unsealed
from paceline.protocols.wire import Part, listed

# Claude Code starts its system prompt with this line, and changes it from request to request. It
# is meant for Anthropic's gateway, and in a prompt it would keep all that follows from the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# What only Anthropic's servers can read: sealed thoughts, and the work of the tools that they run.
_PASSED_OVER = re.compile(
    r"redacted_thinking|server_tool_use|mcp_tool_\w+|\w+_tool_result|fallback"
)


class TextBlock(Part):
    type: Literal["text"]
    text: str


class ThinkingBlock(Part):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: SkipValidation[str | list[TextBlock]] = ""
    is_error: bool = False


class InputMessage(Part):
    role: Literal["user", "assistant", "system"]
    content: SkipValidation[str | list[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]]
    clear_at: Literal["never", "next_user_message"] = "never"


class _Source(Part):
    type: str
    data: str = ""
    content: Any = ""


class _Document(Part):
    source: _Source
    title: str = ""
    context: str = ""


class _SearchResult(Part):
    source: str = ""
    title: str = ""
    content: Any = ""


class _ToolReference(Part):
    tool_name: str


class _ChangedTool(Part):
    name: str = ""
    definition: dict[str, Any] | None = None


class _ToolChange(Part):
    tool: _ChangedTool


class History:
    """The conversation, and what it says of the tools."""

    def __init__(self, system: object, messages: list[Any]) -> None:
        self.turns = Turns()
        self.defined_tools: list[dict[str, Any]] = []
        self.shown: dict[str, bool] = {}  # by name: tools that were loaded, or were withdrawn
        texts = (without_billing_line(text) for text in self._texts(system, "system"))
        if text := "\n\n".join(filter(None, texts)):
            self.turns.add_text("system", text)
        read = [InputMessage.at(f"messages.{at}", one) for at, one in enumerate(messages)]
        last_user = max((at for at, one in enumerate(read) if one.role == "user"), default=0)
        for at, message in enumerate(read):
            where = f"messages.{at}.content"
            if message.role != "system":
                self._add_turn(message, where)
                continue
            text = "\n\n".join(self._texts(message.content, where))
            if text and (message.clear_at == "never" or at > last_user):
                self.turns.add_text("system", text)

    def _add_turn(self, message: InputMessage, where: str) -> None:
        # Templates want results straight after their calls, wherever the user's words stood.
        blocks = sorted(_blocks(message.content, where), key=lambda b: b[0] != "tool_result")
        for kind, place, block in blocks:
            match kind:
                case "tool_result":
                    result = ToolResultBlock.at(place, block)
                    text = "\n".join(self._texts(result.content, f"{place}.content"))
                    self.turns.add_result(result.tool_use_id, "Error: " * result.is_error + text)
                case "tool_use":
                    call = ToolUseBlock.at(place, block)
                    self.turns.add_call(call.id, call.name, call.input)
                case "thinking":
                    thought = ThinkingBlock.at(place, block)
                    self.turns.add_thought(thought.thinking or unsealed(thought.signature))
                case _:
                    for text in self._text_of(kind, place, block):
                        self.turns.add_text(message.role, text)

    def _texts(self, content: object, where: str) -> Iterator[str]:
        for kind, place, block in _blocks(content, where):
            yield from self._text_of(kind, place, block)

    def _text_of(self, kind: str, place: str, block: dict[str, Any]) -> Iterator[str]:
        match kind:
            case "text":
                yield TextBlock.at(place, block).text
            case "document":
                document = _Document.at(place, block)
                source = document.source
                if source.type not in ("text", "content"):
                    raise _not_text(place, f"a document of type {reprlib.repr(source.type)}")
                yield from filter(None, (document.title, document.context))
                yield from self._texts(source.data or source.content, f"{place}.source.content")
            case "search_result":
                found = _SearchResult.at(place, block)
                yield from filter(None, (found.title, found.source))
                yield from self._texts(found.content, f"{place}.content")
            case "tool_reference":
                name = _ToolReference.at(place, block).tool_name
                self.shown[name] = True
                yield f"The tool {name} can now be called."
            case "tool_addition" | "tool_removal":
                tool = _ToolChange.at(place, block).tool
                if tool.definition:
                    self.defined_tools.append(tool.definition)
                name = str((tool.definition or {}).get("name", tool.name))
                self.shown[name] = kind == "tool_addition"
            case _ if not _PASSED_OVER.fullmatch(kind):
                raise _not_text(place, f"a block of type {reprlib.repr(kind)}")


def without_billing_line(text: str) -> str:
    return _BILLING_LINE.sub("", text)


def _blocks(content: object, where: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for place, block in listed(blocks, where):
        yield str(block.get("type")), place, block


def _not_text(place: str, what: str) -> InvalidRequest:
    return InvalidRequest(f"{place} is {what}, but only text is supported", place)
