"""Fits a conversation to a model's template, so that whatever a client sends back is rendered."""

import contextlib
import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count, groupby, pairwise
from operator import itemgetter
from typing import Any

from pydantic_core import from_json

from paceline.engine.decoding.forms.families import NAME, SPELLED_OUT, CallForm
from paceline.engine.inputs.conversation import Tool
from paceline.engine.inputs.messages import as_json
from paceline.engine.inputs.template_traits import THOUGHT_KEYS, TemplateTraits

Plain = dict[str, Any]  # a message from `messages.plain`, or a tool as templates take it

_TOOL_INSTRUCTIONS = """\
You can call functions to answer the user. These are the functions:
<tools>%s</tools>

To call one or more of them, reply in exactly this form, with no other text:
<tool_call>[{"name": "function_name", "arguments": {"argument_name": "value"}}]</tool_call>
If no function is of use, answer in plain words."""

# No tags here: shown a second kind, SmolLM2 writes its calls in those.
_RESULT = "The function returned: %s\n"
_AFTER_RESULTS = "Use that to answer me in plain words."
_BARE_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}


class History:
    def __init__(self, traits: TemplateTraits, activate: Callable[[str], str]) -> None:
        """`activate` makes the markers in a text real ones, though it is part of a message."""
        self._traits = traits
        self._activate = activate

    def fitted(
        self, messages: list[Plain], tools: Sequence[Tool], thinks: bool
    ) -> tuple[list[Plain], list[Plain]]:
        """The messages and the tools that the template is to get."""
        traits, listed = self._traits, [tool.for_template() for tool in tools]
        if tools or any(one["role"] == "tool" or "tool_calls" in one for one in messages):
            form = traits.calls
            messages = list(_with_ids(messages, form.short_ids))
            if form.separator is None:
                messages = list(_one_call_a_turn(messages))
            messages = [self._with_calls(message, form) for message in messages]
            if form is SPELLED_OUT:
                messages, listed = _spelled_out(messages, listed), []
        if any(len(tool["function"]) < 3 for tool in listed) and not traits.takes_bare_tools:
            listed = [tool | {"function": _BARE_TOOL | tool["function"]} for tool in listed]
        if any(map(_out_of_turn, pairwise(messages))) and not traits.takes_any_order:
            messages = _in_turns(messages)
        return [self._with_thought(message, thinks) for message in messages], listed

    def _with_calls(self, message: Plain, form: CallForm) -> Plain:
        if not (calls := message.get("tool_calls")):
            return message
        if form.arguments != "json":  # such templates go through the arguments one by one
            calls = [call | {"function": _with_mapping(call["function"])} for call in calls]
        if form is not SPELLED_OUT and self._traits.renders_calls:
            return message | {"tool_calls": calls}
        marked = self._activate
        written = marked(form.separator or "").join(
            _written(call["function"], form) + marked(form.tails[0]) for call in calls
        )
        text = marked(form.opening) + form.list_starts[0] + written + marked(form.closing)
        return _without(message, "tool_calls") | {"content": message["content"] + text}

    def _with_thought(self, message: Plain, thinks: bool) -> Plain:
        traits, thought, content = self._traits, message.get("reasoning"), message["content"]
        form = traits.thought
        if form and content and "tool_calls" in message and not traits.takes_words_with_calls:
            # Harmony's template refuses both, and Gemma's ends the turn after the results.
            thought, content = f"{thought}\n\n{content}" if thought else content, ""
        if not thought:
            return message
        if form and traits.wants_thoughts_inline:
            inline = self._activate(form.start) + thought + self._activate(form.end)
            return message | {"content": inline + content} if thinks else message
        return message | dict.fromkeys(THOUGHT_KEYS, thought) | {"content": content}


def _with_ids(messages: list[Plain], short: bool) -> Iterator[Plain]:
    """Every call and result gets an id, which is the same each time that the history is sent."""

    def fitting(given: str) -> str:
        if not short or re.fullmatch("[0-9A-Za-z]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()[:9]

    made_up = (f"call{number:05}" for number in count())
    unanswered: deque[str] = deque()
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [call | {"id": fitting(call.get("id") or next(made_up))} for call in calls]
            unanswered = deque(call["id"] for call in calls)
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            in_order = unanswered.popleft() if unanswered else next(made_up)
            message = message | {"tool_call_id": fitting(message.get("tool_call_id") or in_order)}
        yield message


def _one_call_a_turn(messages: list[Plain]) -> Iterator[Plain]:
    """Parallel calls, which another model may have made, as a turn each with its result."""
    unread = deque(messages)
    while unread:
        message = unread.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, deque[Plain]] = {}
        while unread and unread[0]["role"] == "tool":
            results.setdefault(unread[0]["tool_call_id"], deque()).append(unread.popleft())
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if own := results.get(call["id"]):
                yield own.popleft()
        for others in results.values():
            yield from others


def _with_mapping(function: Plain) -> Plain:
    """Of arguments that were cut short, what there is."""
    arguments = function["arguments"]
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = from_json(arguments, allow_partial="trailing-strings")
    return function | {"arguments": arguments if isinstance(arguments, dict) else {}}


def _written(function: Plain, form: CallForm) -> str:
    """A call's head and arguments, for the forms whose templates leave that to the client."""
    head, arguments = form.heads[0].replace(NAME, function["name"]), function["arguments"]
    if form.arguments == "json":
        return head + as_json(arguments)
    keywords = (
        f"{key}={value if value is None or isinstance(value, bool) else as_json(value)}"
        for key, value in arguments.items()
    )
    return f"{head}{', '.join(keywords)})"


def _spelled_out(messages: list[Plain], tools: list[Plain]) -> list[Plain]:
    """Tools and results as ordinary text, for a template that would pass over them.

    SmolLM2's is one such, though its largest model is trained to read and write this form.
    """
    spelled: list[Plain] = []
    for role, run in groupby(messages, itemgetter("role")):
        if role == "tool":  # as one message, since some templates want turns to alternate
            results = "".join(_RESULT % message["content"] for message in run)
            spelled.append({"role": "user", "content": results + _AFTER_RESULTS})
        else:
            spelled += run
    if not tools:
        return spelled
    system = _TOOL_INSTRUCTIONS % as_json(tools)
    if spelled[0]["role"] == "system":
        system = f"{spelled.pop(0)['content']}\n\n{system}"
    return [{"role": "system", "content": system}, *spelled]


def _out_of_turn(pair: tuple[Plain, Plain]) -> bool:
    before, role = pair[0]["role"], pair[1]["role"]
    return role == "system" or (role == before != "tool" and "tool_calls" not in pair[0])


def _in_turns(messages: list[Plain]) -> list[Plain]:
    """A late system message becomes the user's, and a role's messages in a row become one."""
    runs: list[list[Plain]] = []
    for message in messages:
        if message["role"] == "system" and runs and runs[-1][0]["role"] != "system":
            message = message | {"role": "user"}
        if runs and _out_of_turn((runs[-1][-1], message)):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[0] | run[-1] | {"content": "\n\n".join(filter(None, (m["content"] for m in run)))}
        for run in runs
    ]


def _without(message: Plain, key: str) -> Plain:
    return {name: value for name, value in message.items() if name != key}
