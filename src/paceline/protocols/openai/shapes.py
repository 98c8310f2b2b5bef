"""The shapes of replies, as `replies` builds them and the API reference shows them."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.engine.outputs import FinishReason
from paceline.records import Limit


class RequestTiming(TypedDict):
    """Where the request's time went. The first five fields add up to `total_ms`."""

    queue_ms: float
    prefill_ms: float
    decode_ms: float
    paused_ms: float
    other_ms: float
    total_ms: float
    ttft_ms: float | None
    preemptions: int
    waited_for: Limit | None
    drafted_tokens: int
    accepted_tokens: int
    other_models_ms: float
    load_ms: float


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]  # not in a stream's running usage
    completion_tokens_details: NotRequired[CompletionTokensDetails]  # nor this


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]  # None for an echoed prompt's first token
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class FunctionCall(TypedDict):
    name: NotRequired[str]
    arguments: str  # JSON


class ToolCall(TypedDict):
    """In a stream it has an `index`, and its later pieces only add to `arguments`."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]  # the same
    tool_calls: NotRequired[list[ToolCall]]


class MessageDelta(TypedDict):
    role: NotRequired[Literal["assistant"]]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]  # the same
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatChunkChoice(TypedDict):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None


class _Head(TypedDict):
    id: str
    created: int
    model: str
    service_tier: Literal["default", "flex"]


class ChatCompletion(_Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage
    timing: RequestTiming


class ChatCompletionChunk(_Head):
    """One event of a stream. The last has `timing`, and `usage` if that was asked for."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage | None]
    timing: NotRequired[RequestTiming]


class TextCompletion(_Head):
    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: Usage
    timing: RequestTiming


class TextCompletionChunk(_Head):
    """One event of a stream. The last has `timing`, and `usage` if that was asked for."""

    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: NotRequired[Usage | None]
    timing: NotRequired[RequestTiming]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int
    task: str
    loaded: bool


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: ErrorDetail
