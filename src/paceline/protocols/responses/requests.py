"""The body of a request for a response, and its translation for the engine."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SkipValidation, field_validator

from paceline.constraints import Probability, Temperature, TopK, at_most
from paceline.engine.decoding.grammar import Grammar, json_grammar
from paceline.engine.inputs.conversation import MAX_TOOLS, Conversation, Effort
from paceline.engine.inputs.params import MaxTokens, SamplingParams, SamplingSeed, TopLogprobs
from paceline.engine.inputs.prompts import Prompts
from paceline.errors import InvalidRequest
from paceline.protocols.openai.batches import Metadata
from paceline.protocols.openai.requests import MAX_USER_CHARACTERS
from paceline.protocols.responses.items import Item, ItemReference, add_item, kind_of
from paceline.protocols.responses.store import OwnResponses
from paceline.protocols.responses.tools import ResponsesTool, Toolbox, function_name
from paceline.protocols.turns import Turns
from paceline.protocols.wire import Part, listed, refuse_unsupported

RESPONSES = "/v1/responses"

# To ignore one of these would hide a wrong answer. Beside each are the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "conversation": (),
    **dict.fromkeys(("messages", "max_tokens", "response_format", "structured_outputs"), ()),
    "n": (1,),
    "moderation": (),
    "prompt": (),
}
_WITHOUT_EFFECT = (
    *("client_metadata", "context_management", "max_tool_calls", "prompt_cache_key"),
    *("prompt_cache_options", "prompt_cache_retention", "storage_routing", "stream_options"),
)
_SAMPLING_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "ignore_eos"),
)


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The schema is enforced either way.")

    def grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        schema = {"type": "object"} if self.type == "json_object" else self.schema_
        return json_grammar(schema, "text.format")


class TextOptions(Part):
    format: TextFormat = Field({}, validate_default=True)


class ReasoningOptions(Part):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = Field(
        None, description="Puts the whole thought in `summary`, in place of `content`."
    )


class ChosenTool(Part):
    type: str
    name: str = ""
    namespace: str = ""


class ResponsesToolChoice(ChosenTool):
    mode: Literal["auto", "required", "none"] = "required"
    tools: Annotated[list[ChosenTool], at_most(MAX_TOOLS)] = Field([])


class ResponsesRequest(Part):
    """A conversation to answer, or the next part of a stored one."""

    model: str | None = Field(None, description="Any name, unless --served-model-name is set.")
    input: Annotated[SkipValidation[str | list[Item]], Field(examples=["Hello"])] = Field([])
    instructions: str | None = Field(None, description="A system message, for this response only.")
    previous_response_id: str | None = None
    store: bool = Field(True, description="Keep the response in memory for a while.")
    stream: bool = False
    include: list[str] = Field([], fail_fast=True)
    max_output_tokens: MaxTokens | None = Field(None, description="The thought's tokens count.")
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="`auto` drops the oldest turns of a prompt that is too long."
    )
    tools: Annotated[SkipValidation[list[ResponsesTool]], at_most(MAX_TOOLS)] = Field([])
    tool_choice: ResponsesToolChoice = Field(
        "auto", validate_default=True, description="Or one of `auto`, `required` and `none`."
    )
    parallel_tool_calls: bool = True
    text: TextOptions = Field({}, validate_default=True)
    reasoning: ReasoningOptions = Field({}, validate_default=True)
    temperature: SkipValidation[Temperature | None] = None
    top_p: SkipValidation[Probability | None] = None
    top_k: SkipValidation[TopK | None] = None
    seed: SkipValidation[SamplingSeed | None] = None
    stop: SkipValidation[str | list[str] | None] = None
    presence_penalty: SkipValidation[float | None] = None
    frequency_penalty: SkipValidation[float | None] = None
    repetition_penalty: SkipValidation[float | None] = None
    min_p: SkipValidation[Probability | None] = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    ignore_eos: SkipValidation[bool | None] = None
    top_logprobs: TopLogprobs = 0
    metadata: Metadata | None = None
    service_tier: str = Field("auto", description="`flex` is background work.")
    user: str | None = Field(None, max_length=MAX_USER_CHARACTERS)
    safety_identifier: str | None = Field(None, max_length=MAX_USER_CHARACTERS)
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_USER_CHARACTERS)
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _word_as_mode(cls, given: object) -> object:
        word = given.get("type") if isinstance(given, dict) else given
        is_word = isinstance(given, str) or word in ("auto", "required", "none")
        return {"type": "mode", "mode": word} if is_word else given

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        refuse_unsupported(given, _UNSUPPORTED)
        return cls.validated(given, also_known={*_UNSUPPORTED, *_WITHOUT_EFFECT})

    def sampling_params(self) -> SamplingParams:
        given = {key: value for key, value in self if key in _SAMPLING_KEYS and value is not None}
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if scored else None
        return SamplingParams(max_tokens=self.max_output_tokens, logprobs=logprobs, **given)

    def items(self, stored: OwnResponses, prompts: Prompts) -> list[tuple[str, dict[str, Any]]]:
        """The whole conversation but its instructions, each item with where it came from."""
        items = []
        if self.previous_response_id:
            earlier = stored.items_through(self.previous_response_id)
            items = [("previous_response_id", item) for item in earlier]
        is_text = isinstance(self.input, str)
        own = [{"role": "user", "content": self.input}] if is_text else self.input
        if isinstance(own, list) and self.truncation != "auto":
            prompts.check_count(len(own), "input")
        for place, item in listed(own, "input"):
            if kind_of(item) == "item_reference":
                item = stored.item(ItemReference.at(place, item).id, place)
            items.append((place, item))
        return items

    def conversation(
        self, items: list[tuple[str, dict[str, Any]]], toolbox: Toolbox
    ) -> Conversation:
        """This fills `toolbox`, since items can bring tools of their own."""
        turns = Turns()
        toolbox.add(self.tools, "tools")
        if self.instructions:
            turns.add_text("system", self.instructions)
        for place, item in items:
            add_item(item, place, turns, toolbox)
        if not (messages := turns.messages()):
            raise InvalidRequest("input must be a string, or a list with a message", "input")
        choice = self.tool_choice
        names_one = choice.type not in ("mode", "allowed_tools")
        return Conversation(
            messages,
            toolbox.functions(),
            choice.mode,
            allowed_tools=None if choice.type == "mode" else _allowed(choice),
            parallel_calls=self.parallel_tool_calls and not names_one,
            response_format=self.text.format.grammar(),
            reasoning_effort=self.reasoning.effort,
            template_variables=self.chat_template_kwargs,
        )


def _allowed(choice: ResponsesToolChoice) -> list[str]:
    chosen = choice.tools if choice.type == "allowed_tools" else [choice]
    names = [function_name(t.name, t.namespace) for t in chosen if t.type in ("function", "custom")]
    if chosen and not names and choice.mode == "required":
        rule = f"tool_choice asks for the hosted tool {chosen[0].type!r:.80}"
        raise InvalidRequest(f"{rule}, and this server runs no tools", "tool_choice")
    return names
