"""Checks a message as a client sends it, and reduces it to the few keys that the engine uses."""

import contextlib
import json
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from paceline.errors import InvalidRequest

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
# The types of parts, each with the key that holds its words.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")


def plain(message: object, where: str) -> dict[str, Any]:
    """A role that templates know, one string of content, any `reasoning`, and any calls."""
    if not isinstance(message, Mapping):
        raise InvalidRequest(f"{where} must be an object with a role and content", where)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        rule = f"{where}.role must be one of {', '.join(_ROLES)}"
        raise InvalidRequest(f"{rule}; got {reprlib.repr(role)}", f"{where}.role")
    for key in ("function_call", "audio"):
        if message.get(key):
            raise InvalidRequest(f"{where}.{key} is not supported", f"{where}.{key}")
    text, thought = _content(message, role, f"{where}.content")
    result: dict[str, Any] = {"role": _ROLES[role], "content": text}
    result |= {k: message[k] for k in ("name", "tool_call_id") if isinstance(message.get(k), str)}
    if role == "assistant" and (thought := _first_string(message, _REASONING_KEYS) or thought):
        result["reasoning"] = thought
    if calls := message.get("tool_calls"):
        where += ".tool_calls"
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise InvalidRequest(f"{where} must be a list, in a message of the assistant's", where)
        result["tool_calls"] = [_call(call, f"{where}[{at}]") for at, call in enumerate(calls)]
    return result


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _content(message: Mapping[str, Any], role: str, where: str) -> tuple[str, str]:
    """Its text, and the thought among its parts."""
    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        return _first_string(message, ("refusal",)), ""
    if role == "tool" and isinstance(content, Mapping | int | float):  # what a function returned
        return _checked_json(content, f"{where} is"), ""
    return _parts(content, where)


def _parts(content: object, where: str) -> tuple[str, str]:
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{where} must be a string or a list of text parts", where)
    texts, thoughts = [], []
    for at, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        place = f"{where}[{at}]"
        if kind in _THOUGHT_PARTS:  # Mistral's holds parts of its own, and a redacted one nothing
            thoughts.append(_parts(part.get(kind) or part.get("text") or "", place)[0])
        elif isinstance(kind, str) and isinstance(part.get(_TEXT_PARTS.get(kind)), str):
            texts.append(part[_TEXT_PARTS[kind]])
        else:
            rule = 'only parts such as {"type": "text", "text": "..."} are supported'
            raise InvalidRequest(f"{place} has type {reprlib.repr(kind)}, but {rule}", place)
    return "\n".join(texts), "\n".join(filter(None, thoughts))


def _first_string(message: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    return next((text for key in keys if isinstance(text := message.get(key), str) and text), "")


def _call(call: object, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidRequest(f"{where} must have a function with a name", where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # What is no JSON stays text: the server's own reply can hold a call that was cut short.
        with contextlib.suppress(ValueError):
            arguments = from_json(arguments)
    _checked_json(arguments, f"{where} has arguments that are")
    assert isinstance(call, Mapping)
    named = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    parsed = {"name": function["name"], "arguments": arguments}
    return {**named, "type": "function", "function": parsed}


def _checked_json(value: object, subject: str) -> str:
    """From Python a value can be anything. `subject` starts with the field's name."""
    try:
        return as_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{subject} not JSON: {error}", subject.split()[0]) from None
