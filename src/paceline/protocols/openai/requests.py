"""The bodies of chat and completion requests, and their translation for the engine."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.constraints import (
    WHOLE,
    Probability,
    RepetitionPenalty,
    Temperature,
    TopK,
    checked_field,
)
from paceline.engine.decoding.grammar import Grammar
from paceline.engine.engine import Engine
from paceline.engine.inputs.params import (
    Choices,
    MaxTokens,
    MinTokens,
    Penalty,
    SamplingParams,
    SamplingSeed,
    TopLogprobs,
)
from paceline.engine.inputs.submission import Submission
from paceline.errors import InvalidRequest
from paceline.protocols.openai import shapes
from paceline.protocols.openai.forms import ChatOptions, ResponseFormat
from paceline.protocols.wire import StrictModel, refuse_unsupported
from paceline.records import CacheScope

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MAX_CHOICES_OF_A_LIST = 1024
MAX_TOKENS_OF_A_LIST = 2**20  # other long requests wait while they are tokenised
MAX_USER_CHARACTERS = 1024

# Keys of other servers that would change the answer, so that to ignore one would hide a wrong
# result. Beside each are the values that ask for nothing, which clients send by habit.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "ebnf": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "json_schema": (),
    "length_penalty": (1,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_logprobs": (),
    "regex": (),
    "return_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
}

# Keys that only one of the routes has, and the values that ask nothing of the other.
_OF_ONE_ROUTE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("prompt", "messages", "max_completion_tokens", "top_logprobs"), ()),
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "parallel_tool_calls": (True, False),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}

# llama.cpp's names for our keys.
_OTHER_NAMES: dict[str, tuple[str, Any]] = {
    "repeat_penalty": ("repetition_penalty", RepetitionPenalty),
    "n_predict": ("max_tokens", Annotated[int, Field(ge=-1), WHOLE]),
}

# Labels and hints, which a server is free to pass over. A bare prompt has no thought to bound.
_WITHOUT_EFFECT = frozenset(
    {
        *("metadata", "prediction", "priority", "store", "verbosity"),
        *("cache_prompt", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("reasoning_effort", "thinking_token_budget"),
    }
)

_SAMPLING_KEYS = frozenset(member.name for member in fields(SamplingParams))


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ChatMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None
    name: NotRequired[str]
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[shapes.ToolCall]]
    tool_call_id: NotRequired[str]


class StreamOptions(StrictModel):
    include_usage: bool | None = Field(False, description="End with a chunk that holds `usage`.")
    continuous_usage_stats: bool | None = Field(
        False, description="With `include_usage`, put the usage so far in every chunk."
    )


class GenerationRequest(StrictModel, ABC):
    """What the two routes share.

    A `SkipValidation` field is declared for the API reference. `SamplingParams` or `Chat` checks
    it, so that HTTP and Python accept the same values and give the same errors.
    """

    ID_PREFIX: ClassVar[str]
    OTHER_ROUTE: ClassVar[str]

    model: str | None = Field(None, description="Any name, unless --served-model-name is set.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] = Field(
        "auto", description="`flex` is background work. The others are all served as `default`."
    )
    user: str | None = Field(
        None,
        max_length=MAX_USER_CHARACTERS,
        description="Users take fair turns, and share only the cached system message and tools.",
    )
    safety_identifier: str | None = Field(
        None, max_length=MAX_USER_CHARACTERS, description="A newer name for `user`."
    )
    cache_salt: str | None = Field(
        None,
        min_length=1,
        max_length=MAX_USER_CHARACTERS,
        description="Only requests with the same salt share cached work.",
    )
    temperature: SkipValidation[Temperature | None] = Field(None, description="0 is greedy.")
    top_p: SkipValidation[Probability | None] = None
    top_k: SkipValidation[TopK | None] = Field(None, description="0 or -1 keeps every token.")
    min_p: SkipValidation[Probability | None] = None
    seed: SkipValidation[SamplingSeed | None] = None
    n: SkipValidation[Choices] = 1
    min_tokens: SkipValidation[MinTokens] = Field(0, description="The answer does not stop sooner.")
    response_format: ResponseFormat | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    include_stop_str_in_output: SkipValidation[bool] = False
    presence_penalty: SkipValidation[Penalty] = 0.0
    frequency_penalty: SkipValidation[Penalty] = 0.0
    repetition_penalty: SkipValidation[RepetitionPenalty | None] = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    ignore_eos: SkipValidation[bool] = Field(False, description="Carry on past an end token.")

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> Self:
        """Check what `read_object` or `checked_object` gave, or raise `InvalidRequest`."""
        given = dict(body)
        refuse_unsupported(given, _UNSUPPORTED)
        for key in given.keys() & _OTHER_NAMES.keys():
            name, kind = _OTHER_NAMES[key]
            given.setdefault(name, checked_field(key, kind, given.pop(key)))
        for key in given.keys() & _OF_ONE_ROUTE.keys() - cls.model_fields.keys():
            if given.pop(key) not in _OF_ONE_ROUTE[key]:
                raise InvalidRequest(f"{key} is supported only by {cls.OTHER_ROUTE}", key)
        return cls.validated(given, also_known={*_UNSUPPORTED, *_WITHOUT_EFFECT})

    @property
    def background(self) -> bool:
        return self.service_tier == "flex"

    @property
    def end_user(self) -> str | None:
        return self.user or self.safety_identifier or None

    @abstractmethod
    def submission(self, engine: Engine, received: float) -> Submission:
        """The request as the engine takes it. This tokenises, so it can take a while."""

    def _new_id(self) -> str:
        return f"{self.ID_PREFIX}-{secrets.token_hex(12)}"

    def _format(self) -> Grammar | None:
        return self.response_format.grammar() if self.response_format else None

    def _sampling_values(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in _SAMPLING_KEYS and value is not None}


class ChatRequest(ChatOptions, GenerationRequest):
    """A conversation to answer."""

    ID_PREFIX = "chatcmpl"
    OTHER_ROUTE = COMPLETIONS

    messages: Annotated[
        SkipValidation[list[ChatMessage]], Field(examples=[[{"role": "user", "content": "Hello"}]])
    ]
    max_completion_tokens: SkipValidation[MaxTokens | None] = Field(
        None, description="Cut to what is left of the context, which is also the default."
    )
    max_tokens: SkipValidation[MaxTokens | None] = Field(None, description="Its older name.")
    logprobs: bool = False
    top_logprobs: SkipValidation[TopLogprobs | None] = Field(None, description="Needs `logprobs`.")

    def submission(self, engine: Engine, received: float) -> Submission:
        return engine.chat.submission(
            self.conversation(self.messages, self._format()),
            self._sampling_params(),
            self._new_id(),
            received,
            self.stream,
            self.background,
            self.end_user,
            self.cache_salt,
        )

    def _sampling_params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        values = self._sampling_values()
        values["logprobs"] = (self.top_logprobs or 0) if self.logprobs else None
        spelled = {"logprobs": "top_logprobs"}
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
            spelled["max_tokens"] = "max_completion_tokens"
        try:
            return SamplingParams(**values)
        except InvalidRequest as error:
            if error.field not in spelled:
                raise
            key = spelled[error.field]  # the error must name the key that the client sent
            raise InvalidRequest(str(error).replace(error.field, key, 1), key) from None


class CompletionRequest(GenerationRequest):
    """A text to continue, with no chat template."""

    ID_PREFIX = "cmpl"
    OTHER_ROUTE = CHAT

    prompt: Annotated[
        SkipValidation[str | list[int] | list[str] | list[list[int]]],
        Field(description="Text or token ids, or a list of those.", examples=["Once upon a time"]),
    ]
    max_tokens: SkipValidation[int] = Field(16, description="Cut to what is left of the context.")
    logprobs: SkipValidation[TopLogprobs | None] = Field(
        None, description="Alternatives for each token."
    )
    echo: bool = Field(False, description="Put the prompt, and its logprobs, before the answer.")
    add_special_tokens: bool = Field(True, description="Begin a text with the start token.")

    @property
    def listed_prompts(self) -> list[Any]:
        prompt = self.prompt
        is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return list(prompt) if is_list else [prompt]

    @property
    def echoes_only(self) -> bool:
        """The engine still draws a token, since its step is the one that ends the prompt."""
        return self.echo and type(self.max_tokens) is int and self.max_tokens == 0

    def submission(self, engine: Engine, received: float) -> Submission:
        params, listed = self._sampling_params(), self.listed_prompts
        encode = partial(engine.prompts.from_text, add_start=self.add_special_tokens)
        submission = partial(
            Submission,
            id=self._new_id(),
            params=params,
            received=received,
            stream=self.stream,
            background=self.background,
            scope=CacheScope(self.end_user, self.cache_salt),
            grammar=self._format(),
        )
        if len(listed) == 1:
            return submission(prompt=encode(listed[0]))
        if len(listed) * params.n > MAX_CHOICES_OF_A_LIST:
            rule = f"the number of prompts times n must be at most {MAX_CHOICES_OF_A_LIST}"
            raise InvalidRequest(f"{rule}; got {len(listed)} times {params.n}", "prompt")
        branches, total_tokens = [], 0
        for at, one in enumerate(listed):
            try:
                branches.append(encode(one))
            except InvalidRequest as error:
                error.args = (f"item {at} of the list: {error}",)
                raise
            total_tokens += len(branches[-1])
            if total_tokens > MAX_TOKENS_OF_A_LIST:
                rule = f"the prompts of a list may have {MAX_TOKENS_OF_A_LIST} tokens in all"
                raise InvalidRequest(f"{rule}; send fewer at once", "prompt")
        return submission(prompt=[], branches=branches)

    def _sampling_params(self) -> SamplingParams:
        values = self._sampling_values()
        if values.get("logprobs") is False:  # the chat route's way to ask for none
            del values["logprobs"]
        if self.echo:
            values["prompt_logprobs"] = values.get("logprobs")
        if self.echoes_only:
            values["max_tokens"] = 1
        return SamplingParams(**values)
