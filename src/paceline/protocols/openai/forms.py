"""The form that an answer must take: `response_format` and `tools`, as a grammar."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from paceline.engine.decoding.grammar import Grammar, json_grammar, json_rule
from paceline.engine.inputs.messages import CALL_CLOSE, CALL_OPEN
from paceline.errors import InvalidRequest
from paceline.protocols.wire import StrictModel

MAX_TOOLS = 128
MAX_NAME_CHARACTERS = 128

_ANY_OBJECT: dict[str, Any] = {"type": "object"}
_NO_ARGUMENTS: dict[str, Any] = {"type": "object", "additionalProperties": False}


class NamedSchema(StrictModel):
    name: str | None = None
    schema_: dict[str, Any] = Field(alias="schema", description="Enforced, `strict` or not.")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # Where llama.cpp's and TGI's clients put a schema.
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    value: dict[str, Any] | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        given = (self.json_schema.schema_ if self.json_schema else None, self.schema_, self.value)
        schema = next((schema for schema in given if schema is not None), None)
        if schema is None and self.type == "json_schema":
            rule = "response_format needs a schema in json_schema.schema"
            raise InvalidRequest(rule, "response_format")
        return None if self.type == "text" else _ANY_OBJECT if schema is None else schema

    def grammar(self) -> Grammar | None:
        schema = self.wanted_schema()
        return None if schema is None else json_grammar(schema, "response_format")


class Function(StrictModel):
    name: str = Field(pattern=f"^[A-Za-z0-9_.:/-]{{1,{MAX_NAME_CHARACTERS}}}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Enforce `parameters` under `auto`, too.")


class Tool(StrictModel):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"function": {"strict"}})


class FunctionName(StrictModel):
    name: str


class NamedTool(StrictModel):
    type: Literal["function"]
    function: FunctionName


def _kind_of_choice(value: object) -> str | None:
    if isinstance(value, dict | NamedTool):
        return "named"
    return "word" if value in ("none", "auto", "required") else None


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("word")]
    | Annotated[NamedTool, Tag("named")],
    Discriminator(
        _kind_of_choice,
        custom_error_type="tool_choice",
        custom_error_message="must be none, auto, required or an object that names a function",
    ),
]


def tools_grammar(
    tools: Sequence[Tool],
    choice: Literal["auto", "required"] | NamedTool,
    parallel: bool,
    response_format: ResponseFormat | None,
) -> Grammar:
    """Whatever the choice, a call that is begun is well formed and names one of the tools.

    Calls come one to a pair of tags, as Qwen writes them, or as a list in one, as SmolLM2 does.
    """
    functions = {tool.function.name: tool.function for tool in tools}
    if len(functions) < len(tools):
        raise InvalidRequest("tools has two functions of the same name", "tools")
    if isinstance(choice, NamedTool):
        name = choice.function.name
        if name not in functions:
            raise InvalidRequest(
                f"tool_choice names {name!r:.130}, which is not in tools", "tool_choice"
            )
        functions, parallel = {name: functions[name]}, False
    optional = choice == "auto"
    schema = response_format.wanted_schema() if response_format and optional else None
    free_text = optional and schema is None

    calls = " | ".join(f"call_{at}" for at in range(len(functions)))
    listed = 'call ("," SPACE? call)*' if parallel else "call"
    blocks = f'"{CALL_OPEN}" block' + (f' (SPACE? "{CALL_OPEN}" block)*' if parallel else "")
    if free_text:
        listed = f"({listed})?"  # an empty list is SmolLM2's way to call nothing
        start = "(opening block)* TEXT" if parallel else "TEXT | opening block"
    else:
        start = blocks if schema is None else f"{blocks} | {json_rule(schema, 'response_format')}"
    rules = [
        f"start: {start}",
        f'opening[lazy]: TEXT "{CALL_OPEN}"',
        f'block: SPACE? (call | "[" SPACE? {listed} SPACE? "]") SPACE? "{CALL_CLOSE}"',
        f"call: {calls}",
        *(_call_rule(at, function, optional) for at, function in enumerate(functions.values())),
        "SPACE: /[ \\n]/",
        "TEXT: /(?s:.*)/",
    ]
    return Grammar(
        "\n".join(rules), "tools" if schema is None else "tools or response_format", free_text
    )


def _call_rule(at: int, function: Function, optional: bool) -> str:
    if function.parameters and function.parameters.get("type", "object") != "object":
        raise InvalidRequest(f"tools: the parameters of {function.name} must be an object", "tools")
    # Agents offer many tools, and one keyword that cannot be enforced should not bar them all.
    schema = _ANY_OBJECT
    if not function.parameters:
        schema = _NO_ARGUMENTS
    elif function.strict or not optional:
        # A model that is free to add arguments makes some up, and the function then fails.
        closed = "properties" in function.parameters and not _combines(function.parameters)
        schema = (_NO_ARGUMENTS if closed else {}) | function.parameters | _ANY_OBJECT
    head = json.dumps(f'{{"name": "{function.name}", "arguments": ')
    return f'call_{at}: {head} {json_rule(schema, "tools")} "}}"'


def _combines(schema: dict[str, Any]) -> bool:
    """Whether it can have properties that it does not list itself."""
    unlisted = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    required, listed = schema.get("required", []), schema["properties"]
    if not (isinstance(required, list) and isinstance(listed, dict)):
        return True
    return bool(unlisted) or any(not isinstance(n, str) or n not in listed for n in required)
