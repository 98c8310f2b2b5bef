"""The shapes of replies, as `replies` builds them and the API reference shows them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.protocols.openai.shapes import ChosenLogprob, RequestTiming

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: NotRequired[list[Any]]
    logprobs: NotRequired[list[ChosenLogprob]]


class OutputItem(TypedDict, total=False):
    """Beside `type`, `id` and `status`, it has the keys that OpenAI gives its type."""

    type: Literal["reasoning", "message", "function_call", "custom_tool_call", "tool_search_call"]
    id: str
    status: ItemStatus
    role: Literal["assistant"]
    content: list[OutputPart]
    summary: list[OutputPart]
    encrypted_content: str
    call_id: str
    name: str
    namespace: str
    arguments: str | dict[str, Any]
    input: str
    execution: Literal["client"]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseObject(TypedDict):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: ItemStatus | Literal["failed"]
    error: dict[str, str] | None
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    completed_at: NotRequired[int]
    timing: NotRequired[RequestTiming]


class ResponseEvent(TypedDict):
    """Its other keys are those that OpenAI gives its type."""

    type: str
    sequence_number: int


class ResponseDeleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class ResponseInputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int
