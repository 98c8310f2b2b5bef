"""What a protocol, a job or the Python API hands to the engine."""

from dataclasses import dataclass

from paceline.engine.params import SamplingParams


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
