"""The documents that go back to a client."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.protocols.openai.shapes import RequestTiming


class NoulAnswer(TypedDict):
    type: Literal["noul"]
    noul: float  # the probability of yes


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    choice: str
    probabilities: dict[str, float]
    confidence: float


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    score: float  # the expected level, counted from 0
    legend: dict[str, Any]
    probabilities: dict[str, float]
    confidence: float


Answer = NoulAnswer | ChoiceAnswer | ScoreAnswer


class DecisionUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    cached_tokens: int


class DecisionReply(TypedDict):
    model: str
    answers: dict[str, Answer]
    usage: DecisionUsage
    timing: RequestTiming


class Problem(TypedDict):
    type: str
    loc: list[str | int]
    msg: str
    input: NotRequired[Any]
    ctx: NotRequired[dict[str, Any]]


class DecisionError(TypedDict):
    detail: str | list[Problem]
