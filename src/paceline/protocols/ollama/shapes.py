"""The shapes of replies, as they are built and as the API reference shows them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.protocols.openai.shapes import ChosenLogprob, RequestTiming


class OllamaError(TypedDict):
    error: str


class Costs(TypedDict, total=False):
    """Durations are in nanoseconds. In a stream, only the last line has these."""

    total_duration: int
    load_duration: int
    prompt_eval_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int
    timing: RequestTiming


class CalledFunction(TypedDict):
    index: int
    name: str
    arguments: dict[str, Any]


class WholeCall(TypedDict):
    id: str
    function: CalledFunction


class OllamaMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[WholeCall]]


class _Line(Costs):
    model: str
    created_at: str
    done: bool
    done_reason: NotRequired[Literal["stop", "length", "load"]]
    logprobs: NotRequired[list[ChosenLogprob]]


class ChatLine(_Line):
    message: OllamaMessage


class GenerateLine(_Line):
    response: str
    thinking: NotRequired[str]
    context: NotRequired[list[int]]


class Vectors(Costs):
    model: str
    embeddings: list[list[float]]


class OneVector(Costs):
    embedding: list[float]


class ModelDetails(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class Tag(TypedDict):
    name: str
    model: str
    digest: str
    size: int
    details: ModelDetails


class ListedTag(Tag):
    modified_at: str
    capabilities: list[str]


class LoadedTag(Tag):
    expires_at: str
    size_vram: int
    context_length: int


class Tags(TypedDict):
    models: list[ListedTag]


class LoadedTags(TypedDict):
    models: list[LoadedTag]


class ShownModel(TypedDict):
    modified_at: str
    template: str
    parameters: str
    details: ModelDetails
    model_info: dict[str, str | int]
    capabilities: list[str]


class Version(TypedDict):
    version: str
    paceline: str
