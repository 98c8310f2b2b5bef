"""Reads a request's items, one by one, into a conversation."""

import reprlib
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import SkipValidation

from paceline.errors import InvalidRequest
from paceline.protocols.responses.tools import SEARCH, Toolbox, function_name
from paceline.protocols.turns import Turns, unsealed
from paceline.protocols.wire import Part, listed, to_json

_TEXT_KEYS = {
    **dict.fromkeys(
        ("input_text", "output_text", "text", "summary_text", "reasoning_text"), "text"
    ),
    "refusal": "refusal",
}
# Beside a `*_call` with no `call_id`, what OpenAI's own tools leave in a conversation.
_HOSTED = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")
_LABELS = ("type", "id", "call_id", "status")


class TextItemPart(Part):
    type: Literal["input_text", "output_text"]
    text: str


class MessageItem(Part):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: SkipValidation[str | list[TextItemPart]] = ""


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: Any = ""
    summary: Any = ""
    encrypted_content: str = ""


class CallItem(Part):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: Any = ""
    input: str = ""


class CallOutputItem(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: SkipValidation[str | list[TextItemPart]] = ""


class ItemReference(Part):
    type: Literal["item_reference"] = "item_reference"
    id: str


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem | ItemReference


def kind_of(item: dict[str, Any]) -> str:
    """Clients may leave out the type of a message, and of a reference."""
    return str(
        item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    )


def add_item(item: dict[str, Any], place: str, turns: Turns, toolbox: Toolbox) -> None:
    match kind := kind_of(item):
        case "message":
            message = MessageItem.at(place, item)
            role = "system" if message.role == "developer" else message.role
            turns.add_text(role, "\n".join(_texts(message.content, f"{place}.content")))
        case "reasoning":
            thought = ReasoningItem.at(place, item)
            turns.add_thought(
                "".join(_texts(thought.content, f"{place}.content"))
                or unsealed(thought.encrypted_content)
                or "\n\n".join(_texts(thought.summary, f"{place}.summary"))
            )
        case "function_call" | "custom_tool_call":
            call = CallItem.at(place, item)
            arguments = call.arguments if kind == "function_call" else {"input": call.input}
            turns.add_call(call.call_id, function_name(call.name, call.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = CallOutputItem.at(place, item)
            turns.add_result(result.call_id, "\n".join(_texts(result.output, f"{place}.output")))
        case "additional_tools":
            toolbox.add(item.get("tools"), f"{place}.tools", loaded=True)
        case "tool_search_output":
            names = toolbox.add(item.get("tools"), f"{place}.tools", loaded=True)
            if call_id := item.get("call_id"):
                turns.add_result(str(call_id), f"These tools can now be called: {to_json(names)}")
        case _ if kind.endswith(("_call", "_call_output")):
            _add_built_in(kind, item, turns)
        case _ if kind not in _HOSTED:
            raise InvalidRequest(
                f"{place} has the type {reprlib.repr(kind)}, which is not supported", place
            )


def _add_built_in(kind: str, item: dict[str, Any], turns: Turns) -> None:
    """A call that the client ran, such as a `shell_call`, or its output. A hosted one has no id."""
    if not (call_id := item.get("call_id")):
        return
    said = {key: value for key, value in item.items() if key not in _LABELS}
    name = kind.removesuffix("_call")
    if kind.endswith("_output"):
        turns.add_result(str(call_id), to_json(said))
    else:
        turns.add_call(str(call_id), name, item.get("arguments") if name == SEARCH else said)


def _texts(content: object, where: str) -> Iterator[str]:
    if isinstance(content, str):
        yield content
        return
    for place, part in listed(content, where):
        kind = str(part.get("type"))
        if kind not in _TEXT_KEYS:
            what = f"a part of type {reprlib.repr(kind)}"
            raise InvalidRequest(f"{place} is {what}, but only text is supported", place)
        if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            raise InvalidRequest(f"{place}.{_TEXT_KEYS[kind]} must be a string", place)
        yield text
