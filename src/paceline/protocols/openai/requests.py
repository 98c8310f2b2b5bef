"""The bodies of chat and completion requests, and their translation for the engine."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.engine.params import SamplingParams
from paceline.engine.prompts import Prompts
from paceline.engine.submission import Submission
from paceline.errors import InvalidRequest
from paceline.protocols.wire import log_unknown, read_object, refuse_unsupported, validated

# Keys of OpenAI, vLLM and llama.cpp that would change the answer, so that to ignore one would hide
# a wrong result. Beside each are the values that ask for nothing, which clients send by habit.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "cache_salt": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "json_schema": (),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "priority": (0,),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "skip_special_tokens": (True,),
    "store": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}

_ROUTE_OF_KEY = {
    "prompt": "/v1/completions",
    **dict.fromkeys(("messages", "max_completion_tokens", "top_logprobs"), "/v1/chat/completions"),
}

# Labels and hints: no value of these asks for a different answer.
_WITHOUT_EFFECT = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
    }
)

_SAMPLING_KEYS = frozenset(member.name for member in fields(SamplingParams))


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ChatMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: NotRequired[str]


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = Field(False, description="End with a chunk that holds `usage`.")
    continuous_usage_stats: bool | None = Field(
        False, description="With `include_usage`, put the usage so far in every chunk."
    )


class GenerationRequest(BaseModel, ABC):
    """What the two routes share.

    A `SkipValidation` field is declared for the API reference. `SamplingParams` or `Prompts` checks
    it, so that HTTP and Python accept the same values and give the same errors.
    """

    model_config = ConfigDict(strict=True)

    ID_PREFIX: ClassVar[str]
    PROMPT_FIELD: ClassVar[str]

    model: str | None = Field(None, description="Any name, unless --served-model-name is set.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] = Field(
        "auto", description="`flex` is background work. The others are all served as `default`."
    )
    user: str | None = Field(None, max_length=1024, description="Users take fair turns.")
    temperature: SkipValidation[float | None] = Field(None, description="0 is greedy.")
    top_p: SkipValidation[float | None] = None
    top_k: SkipValidation[int | None] = Field(None, description="0 or -1 keeps every token.")
    min_p: SkipValidation[float | None] = None
    seed: SkipValidation[int | None] = None
    n: SkipValidation[int] = 1
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    include_stop_str_in_output: SkipValidation[bool] = False
    presence_penalty: SkipValidation[float] = 0.0
    frequency_penalty: SkipValidation[float] = 0.0
    repetition_penalty: SkipValidation[float | None] = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    ignore_eos: SkipValidation[bool] = Field(False, description="Carry on past an end token.")

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Read a request's JSON, or raise `InvalidRequest`."""
        given = read_object(body)
        refuse_unsupported(given, _UNSUPPORTED)
        for key in given.keys() & _ROUTE_OF_KEY.keys() - cls.model_fields.keys():
            raise InvalidRequest(f"{key} is supported only by {_ROUTE_OF_KEY[key]}", key)
        request = validated(cls, given)
        log_unknown(given.keys() - cls.model_fields.keys() - _UNSUPPORTED.keys() - _WITHOUT_EFFECT)
        return request

    @property
    def background(self) -> bool:
        return self.service_tier == "flex"

    def submission(self, prompts: Prompts, received: float) -> Submission:
        """The request as the engine takes it. This tokenises, so it can take a while."""
        return Submission(
            id=f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            params=self.sampling_params(),
            prompt=self.prompt_tokens(prompts),
            received=received,
            stream=self.stream,
            background=self.background,
            user=self.user or None,
            prompt_field=self.PROMPT_FIELD,
        )

    @abstractmethod
    def prompt_tokens(self, prompts: Prompts) -> list[int]: ...

    @abstractmethod
    def sampling_params(self) -> SamplingParams: ...

    def _sampling_values(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in _SAMPLING_KEYS and value is not None}


class ChatRequest(GenerationRequest):
    """A conversation to answer."""

    ID_PREFIX = "chatcmpl"
    PROMPT_FIELD = "messages"

    messages: Annotated[
        SkipValidation[list[ChatMessage]], Field(examples=[[{"role": "user", "content": "Hello"}]])
    ]
    max_completion_tokens: SkipValidation[int | None] = Field(
        None, description="Cut to the room left in the context, which is also the default."
    )
    max_tokens: SkipValidation[int | None] = Field(None, description="Its older name.")
    logprobs: bool = False
    top_logprobs: SkipValidation[int | None] = Field(None, description="Needs `logprobs`.")

    def prompt_tokens(self, prompts: Prompts) -> list[int]:
        return prompts.from_chat(self.messages)

    def sampling_params(self) -> SamplingParams:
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
    PROMPT_FIELD = "prompt"

    prompt: Annotated[
        SkipValidation[str | list[int]],
        Field(description="Text or token ids.", examples=["Once upon a time"]),
    ]
    max_tokens: SkipValidation[int] = Field(16, description="Cut to the room left in the context.")
    logprobs: SkipValidation[int | None] = Field(None, description="Alternatives for each token.")

    def prompt_tokens(self, prompts: Prompts) -> list[int]:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise InvalidRequest("prompt holds several prompts; send one a request", "prompt")
            prompt = prompt[0]  # some clients always send a list
        return prompts.from_text(prompt)

    def sampling_params(self) -> SamplingParams:
        values = self._sampling_values()
        if values.get("logprobs") is False:  # the chat route's way to ask for none
            del values["logprobs"]
        return SamplingParams(**values)
