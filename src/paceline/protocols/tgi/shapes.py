"""The JSON that TGI's routes send."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.protocols.openai.shapes import RequestTiming

TgiFinishReason = Literal["length", "eos_token", "stop_sequence"]


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None  # the first token follows nothing


class Token(TypedDict):
    id: int
    text: str
    logprob: float
    special: bool


class AnswerDetails(TypedDict):
    finish_reason: TgiFinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]


class OtherSequence(AnswerDetails):
    generated_text: str


class Details(AnswerDetails):
    best_of_sequences: NotRequired[list[OtherSequence]]


class Generation(TypedDict):
    generated_text: str
    details: NotRequired[Details]
    timing: RequestTiming


class StreamDetails(TypedDict):
    finish_reason: TgiFinishReason
    generated_tokens: int
    seed: int | None
    input_length: int


class GenerationEvent(TypedDict):
    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None
    timing: NotRequired[RequestTiming]


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str
    max_concurrent_requests: int | None
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: str | None
    docker_label: str | None


class TgiError(TypedDict):
    error: str
    error_type: str
