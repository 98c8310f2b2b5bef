"""The shapes of replies, as they are built and as the API reference shows them."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.protocols.openai.shapes import RequestTiming


class InputUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    id: str
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: InputUsage
    timing: RequestTiming


class DocumentText(TypedDict):
    text: str


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[DocumentText]


class Ranking(TypedDict):
    id: str
    model: str
    results: list[RankedDocument]
    usage: InputUsage
    timing: RequestTiming
