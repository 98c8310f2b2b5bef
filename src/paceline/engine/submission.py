"""What a protocol, a job or the Python API hands to the engine."""

from dataclasses import dataclass

from paceline.engine.params import SamplingParams


@dataclass(frozen=True, slots=True)
class Question:
    """Tokens to put after a shared prompt, and the tokens whose odds of coming next are wanted."""

    tokens: list[int]
    labels: tuple[int, ...]


@dataclass(slots=True)
class Submission:
    """A request, with no trace of the format that it came in."""

    id: str  # unique among the engine's open requests
    prompt: list[int]  # from `Prompts`, which has checked it
    params: SamplingParams
    received: float  # on the monotonic clock; its timing starts here
    stream: bool = False  # whether to report each token, or only the ending
    background: bool = False
    user: str | None = None
    prompt_field: str = "prompt"  # what an error should call the prompt
    # If there are any, each is a choice of one token, whose `logprobs[0].labels` is its answer.
    questions: tuple[Question, ...] = ()
