"""Builds a conversation's messages from the items or blocks that a protocol lists one by one."""

import base64
from typing import Any

_SEAL = "paceline:"


class Turns:
    """Neighbours of one role make one turn, since many templates want the roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[dict[str, Any]] = []

    def messages(self) -> list[dict[str, Any]]:
        return [
            turn | {"reasoning": "\n\n".join(turn["reasoning"])} if "reasoning" in turn else turn
            for turn in self._turns
        ]

    def add_text(self, role: str, text: str) -> None:
        self._turn(role)["content"].append({"type": "text", "text": text})

    def add_thought(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _turn(self, role: str) -> dict[str, Any]:
        # System messages stay apart, because users share the cached work of the first one alone.
        if role == "system" or not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def sealed(thought: str) -> str:
    """A thought in the opaque field that clients send back with it. It is not encrypted."""
    return _SEAL + base64.b64encode(thought.encode()).decode()


def unsealed(opaque: str | None) -> str:
    """Nothing, if another server sealed it."""
    if not opaque or not opaque.startswith(_SEAL):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(_SEAL)).decode()
    except ValueError:
        return ""
