"""Puts a conversation into the form that chat templates expect."""

import contextlib
import json
import reprlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from pydantic_core import from_json

from paceline.errors import InvalidRequest

Message = Mapping[str, Any]
Tool = Mapping[str, Any]  # in OpenAI's form

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}

_TOOL_INSTRUCTIONS = f"""\
You can call functions to answer the user. These are the functions:
<tools>%s</tools>

To call one or more of them, reply in exactly this form, with no other text:
{CALL_OPEN}[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]{CALL_CLOSE}
If no function is of use, answer in plain words."""

# No tags here: shown a second kind, SmolLM2 writes its calls in those.
_RESULT = "The function returned: %s\n"
_AFTER_RESULTS = "Use that to answer me in plain words."


def plain(message: object, where: str) -> dict[str, Any]:
    """A role that templates know, one string of content, and any calls with parsed arguments."""
    if not isinstance(message, Mapping):
        raise InvalidRequest(f"{where} must be an object with a role and content", where)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        rule = f"{where}.role must be one of {', '.join(_ROLES)}"
        raise InvalidRequest(f"{rule}; got {reprlib.repr(role)}", f"{where}.role")
    for key in ("function_call", "audio"):
        if message.get(key):
            raise InvalidRequest(f"{where}.{key} is not supported", f"{where}.{key}")
    content = message.get("content")
    if content is None and role == "assistant":
        content = ""
    result: dict[str, Any] = {"role": _ROLES[role], "content": _text(content, f"{where}.content")}
    result |= {k: message[k] for k in ("name", "tool_call_id") if isinstance(message.get(k), str)}
    if calls := message.get("tool_calls"):
        where += ".tool_calls"
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise InvalidRequest(f"{where} must be a list, in a message of the assistant's", where)
        result["tool_calls"] = [_call(call, f"{where}[{at}]") for at, call in enumerate(calls)]
    return result


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Tools, calls and results as ordinary text, for a template that would pass over them.

    SmolLM2's is one such, though its largest model is trained to read and write this form.
    """
    spelled: list[dict[str, Any]] = []
    for role, run in groupby(messages, itemgetter("role")):
        if role == "tool":  # as one message, since some templates want turns to alternate
            results = "".join(_RESULT % message["content"] for message in run)
            spelled.append({"role": "user", "content": results + _AFTER_RESULTS})
        else:
            spelled += map(_with_calls_as_text, run)
    if not tools:
        return list(spelled)
    system = _TOOL_INSTRUCTIONS % _json(tools)
    if spelled[0]["role"] == "system":
        system = f"{spelled.pop(0)['content']}\n\n{system}"
    return [{"role": "system", "content": system}, *spelled]


def _with_calls_as_text(message: Message) -> dict[str, Any]:
    content = message["content"]
    if calls := message.get("tool_calls"):
        content += CALL_OPEN + _json([call["function"] for call in calls]) + CALL_CLOSE
    return {**message, "content": content, "tool_calls": None}


def _text(content: object, where: str) -> str:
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


def _call(call: object, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidRequest(f"{where} must have a function with a name", where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # What is no JSON stays text: the server's own reply can hold a call that was cut short.
        with contextlib.suppress(ValueError):
            arguments = from_json(arguments)
    try:
        _json(arguments)  # from Python they can be anything
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{where} has arguments that are not JSON: {error}", where) from None
    assert isinstance(call, Mapping)
    named = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    parsed = {"name": function["name"], "arguments": arguments}
    return {**named, "type": "function", "function": parsed}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
