"""A request's tools, each as a plain function for the model."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, SkipValidation

from paceline.engine.inputs.conversation import MAX_TOOLS, Tool
from paceline.errors import InvalidRequest
from paceline.protocols.wire import Part, listed

SEARCH = "tool_search"


class InputFormat(Part):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ResponsesTool(Part):
    """One of a hosted type, such as `web_search`, is accepted and not shown to the model."""

    type: str = Field(examples=["function", "custom", "namespace"])
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat | None = Field(None, description="Of a `custom` tool's input.")
    tools: SkipValidation[list[dict[str, Any]]] = Field([], description="Of a `namespace`.")
    defer_loading: bool = False
    execution: str = Field("server", description="`client` has a `tool_search` shown.")


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self.callees: dict[str, Callee] = {}  # by the name that the model writes
        self._functions: dict[str, Tool] = {}
        self._deferred: set[str] = set()

    def functions(self) -> list[Tool]:
        """Deferred ones wait for a search, if the client offers one. Nothing else would run it."""
        searches = SEARCH in self.callees and self.callees[SEARCH].type == SEARCH
        waiting = self._deferred if searches else ()
        return [tool for name, tool in self._functions.items() if name not in waiting]

    def add(self, tools: object, where: str, loaded: bool = False) -> list[str]:
        """Returns their names. Those that the conversation `loaded` replace any of that name."""
        names: list[str] = []
        for place, given in listed(tools, where):
            outer = ResponsesTool.at(place, given)
            is_group = outer.type == "namespace"
            members = [outer]
            if is_group:
                members = [ResponsesTool.at(*one) for one in listed(outer.tools, f"{place}.tools")]
                for first in members[:1]:  # the model sees no groups, so it reads of this one here
                    said = filter(None, (outer.description, first.description))
                    first.description = "\n".join(said) or None
            added = (
                self._add(member, outer.name if is_group else "", loaded) for member in members
            )
            names += filter(None, added)
        return names

    def _add(self, tool: ResponsesTool, namespace: str, loaded: bool) -> str | None:
        name = function_name(tool.name, namespace)
        if tool.type == "function":
            function = Tool(name, tool.description, tool.parameters, tool.strict)
        elif tool.type == "custom":
            function = _taking_text(name, tool.description, tool.format)
        elif tool.type == SEARCH and tool.execution == "client":
            function = Tool(name := SEARCH, tool.description, tool.parameters)
        else:
            return None
        callee = Callee(tool.type, tool.name, namespace)
        if name in self.callees and not (loaded and self.callees[name] == callee):
            raise InvalidRequest(f"tools has two tools called {name}", "tools")
        self.callees[name], self._functions[name] = callee, function
        if len(self.callees) > MAX_TOOLS:
            raise InvalidRequest(f"tools may have at most {MAX_TOOLS} entries", "tools")
        if tool.defer_loading and not loaded:
            self._deferred.add(name)
        else:
            self._deferred.discard(name)
        return name


def _taking_text(name: str, description: str | None, form: InputFormat | None) -> Tool:
    """Models are trained on functions, so a custom tool becomes one with a single string."""
    text: dict[str, Any] = {"type": "string"}
    if form and form.type == "grammar" and form.syntax == "regex":
        text["pattern"] = f"^(?:{form.definition})$"
    elif form and form.type == "grammar":
        text["description"] = f"Text in this Lark grammar:\n{form.definition}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return Tool(name, description, parameters, strict=True)
