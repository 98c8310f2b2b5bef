"""The body of a request for a message, and its translation for the engine."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SkipValidation

from paceline.constraints import Probability, Temperature, TopK, at_most
from paceline.engine.decoding.grammar import json_grammar
from paceline.engine.inputs.conversation import MAX_TOOLS, Conversation, Effort, Tool
from paceline.engine.inputs.params import (
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
    SamplingParams,
    SamplingSeed,
)
from paceline.engine.inputs.prompts import Prompts
from paceline.errors import InvalidRequest
from paceline.protocols.anthropic.content import History, InputMessage, TextBlock
from paceline.protocols.openai.requests import MAX_USER_CHARACTERS
from paceline.protocols.wire import Part, listed, refuse_unsupported

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"

# State that only Anthropic's servers hold, and OpenAI's keys, which would be silently lost.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = dict.fromkeys(
    ("compaction", "resumption", "thread", "response_format", "stop"), ()
)
# Hints, and the settings of hosted tools, which are never offered to the model.
_WITHOUT_EFFECT = (
    *("anthropic_beta", "anthropic_version", "billing_policy", "cache_control", "container"),
    *("context_management", "diagnostics", "fallbacks", "inference_geo", "mcp_servers", "speed"),
)


class ToolDefinition(Part):
    """One of another type is run by Anthropic, or has a schema that only its models know."""

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = Field(False, description="Show it only once a result refers to it.")


class ToolUseChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0)
    display: str = Field("summarized", description="`omitted` puts the thought in its signature.")

    @property
    def on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class OutputFormat(Part):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    effort: Effort = Field("high", description="Bounds an `adaptive` thought.")
    format: OutputFormat | None = None


class Metadata(Part):
    user_id: str | None = Field(None, max_length=MAX_USER_CHARACTERS, description="As `user`.")


class MessagesRequest(Part):
    """A conversation to answer. If it ends with the assistant's message, that is continued."""

    model: str | None = Field(None, description="Any name, unless --served-model-name is set.")
    messages: Annotated[
        SkipValidation[list[InputMessage]], Field(examples=[[{"role": "user", "content": "Hello"}]])
    ]
    system: SkipValidation[str | list[TextBlock]] = ""
    max_tokens: int | None = Field(None, ge=0, description="0 only fills the prefix cache.")
    stream: bool = False
    stop_sequences: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]], at_most(MAX_STOPS)
    ] = Field([])
    temperature: SkipValidation[Temperature | None] = None
    top_p: SkipValidation[Probability | None] = None
    top_k: SkipValidation[TopK | None] = None
    seed: SkipValidation[SamplingSeed | None] = None
    tools: Annotated[list[ToolDefinition], at_most(MAX_TOOLS)] = Field([])
    tool_choice: ToolUseChoice = Field({}, validate_default=True)
    thinking: Thinking = Field({}, validate_default=True)
    output_config: OutputConfig = Field({}, validate_default=True)
    output_format: OutputFormat | None = Field(None, description="Its older place.")
    metadata: Metadata = Field({}, validate_default=True)
    service_tier: str = Field("auto", description="`flex` is background work.")
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_USER_CHARACTERS)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        refuse_unsupported(given, _UNSUPPORTED)
        return cls.validated(given, also_known=_WITHOUT_EFFECT)

    def sampling_params(self) -> SamplingParams:
        return SamplingParams(
            # The engine draws a token even for 0, since its step is the one that ends the prompt.
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stop=self.stop_sequences,
        )

    def conversation(self, prompts: Prompts) -> Conversation:
        given = [message for _, message in listed(self.messages, "messages")]
        if not given:
            raise InvalidRequest("messages must have at least one message", "messages")
        prompts.check_count(len(given), "messages")
        history, choice, thinking = History(self.system, given), self.tool_choice, self.thinking
        messages = history.turns.messages()
        last = messages[-1] if messages else {}
        form = self.output_config.format or self.output_format
        budget = thinking.budget_tokens if thinking.on else 0
        return Conversation(
            messages,
            self._tools(history),
            "required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            parallel_calls=choice.type != "tool" and not choice.disable_parallel_tool_use,
            response_format=json_grammar(form.schema_, "output_config.format") if form else None,
            reasoning_effort=self.output_config.effort if thinking.on else "none",
            thinking_budget=budget,
            continue_last=last.get("role") == "assistant" and "tool_calls" not in last,
        )

    def _tools(self, history: History) -> list[Tool]:
        added = [ToolDefinition.at("messages", tool) for tool in history.defined_tools]
        redefined = {tool.name for tool in added}
        kept = [tool for tool in self.tools if tool.name not in redefined]
        # Anthropic's own search would load the deferred ones, and here nothing runs it.
        load_all = any(tool.type.startswith("tool_search") for tool in self.tools)
        shown = history.shown | {self.tool_choice.name: True}
        return [
            Tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in [*kept, *{tool.name: tool for tool in added}.values()]
            if tool.type == "custom" and shown.get(tool.name, load_all or not tool.defer_loading)
        ]
