"""What a chat request asks of its answer: a format, tool calls, a thought."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from paceline.engine.decoding.grammar import Grammar, json_grammar
from paceline.engine.inputs import conversation
from paceline.engine.inputs.conversation import MAX_TOOLS, Conversation, Effort, Message
from paceline.errors import InvalidRequest
from paceline.protocols.tgi.requests import GrammarChoice
from paceline.protocols.wire import StrictModel

_ANY_OBJECT: dict[str, Any] = {"type": "object"}


class NamedSchema(StrictModel):
    name: str | None = None
    schema_: dict[str, Any] = Field(alias="schema", description="Enforced, `strict` or not.")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    # Where llama.cpp's and TGI's clients put a schema.
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    value: Any = Field(None, description="A schema, or for `regex` a pattern.")

    def grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        if self.type != "json_object" and (self.type != "json_schema" or self.value is not None):
            return GrammarChoice(type=self.type, value=self.value).grammar("response_format")
        given = (self.json_schema.schema_ if self.json_schema else None, self.schema_, self.value)
        schema = next((schema for schema in given if schema is not None), None)
        if schema is None and self.type == "json_schema":
            rule = "response_format needs a schema in json_schema.schema"
            raise InvalidRequest(rule, "response_format")
        return json_grammar(_ANY_OBJECT if schema is None else schema, "response_format")


class Function(StrictModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Refuse `parameters` that cannot be enforced.")


class Tool(StrictModel):
    type: Literal["function"]
    function: Function

    def neutral(self) -> conversation.Tool:
        given = self.function
        return conversation.Tool(
            given.name, given.description, given.parameters, bool(given.strict)
        )


class FunctionName(StrictModel):
    name: str


class NamedTool(StrictModel):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedList(StrictModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList


def _kind_of_choice(value: object) -> str | None:
    if isinstance(value, dict):
        return "allowed" if value.get("type") == "allowed_tools" else "named"
    return "word" if value in ("none", "auto", "required") else None


def _named_in_full(value: object) -> object:
    """TGI takes any other word for a function's name."""
    is_name = isinstance(value, str) and _kind_of_choice(value) is None
    return {"function": {"name": value}} if is_name else value


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("word")]
    | Annotated[NamedTool, Tag("named")]
    | Annotated[AllowedTools, Tag("allowed")],
    Discriminator(
        _kind_of_choice,
        custom_error_type="tool_choice",
        custom_error_message="must be none, auto, required or an object that names a function",
    ),
    BeforeValidator(_named_in_full),
]


class ChatOptions(StrictModel):
    """The keys that go with `messages`, wherever those are taken."""

    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = Field(None, description="Turns thinking off, or bounds it.")
    thinking_token_budget: int | None = Field(None, ge=-1, description="A bound in tokens, or -1.")
    continue_final_message: bool = Field(False, description="Carry on the assistant's message.")
    add_generation_prompt: bool = Field(True, description="False needs `continue_final_message`.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")

    def conversation(
        self, messages: Sequence[Message], response_format: Grammar | None = None
    ) -> Conversation:
        if not (self.add_generation_prompt or self.continue_final_message):
            rule = "add_generation_prompt can be false only with continue_final_message"
            raise InvalidRequest(rule, "add_generation_prompt")
        choice, allowed, parallel = self.tool_choice, None, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            allowed, parallel = [choice.function.name], False
            choice = "required"
        elif isinstance(choice, AllowedTools):
            allowed = [tool.function.name for tool in choice.allowed_tools.tools]
            choice = choice.allowed_tools.mode
        return Conversation(
            messages,
            [tool.neutral() for tool in self.tools],
            choice,
            allowed,
            parallel,
            response_format,
            self.reasoning_effort,
            None if self.thinking_token_budget == -1 else self.thinking_token_budget,
            self.continue_final_message,
            self.chat_template_kwargs,
        )
