"""What the engine reports. A request gets any number of deltas, then exactly one ending."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from paceline.errors import PacelineError
from paceline.records import Logprobs, Timing

FinishReason = Literal["stop", "length", "tool_calls"]  # "tool_calls" promises that all are whole


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model asks for."""

    id: str
    name: str
    arguments: str  # a JSON object, which is cut short only if the answer ended with "length"


@dataclass(slots=True)
class ToolCallDelta:
    """The next piece of a call. Only its first piece has an id and a name."""

    index: int  # which of the answer's calls it extends
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Delta:
    """One token of a streamed answer, which is a thought, then text, then tool calls."""

    index: int  # which of the request's `n` choices it extends
    token: int
    text: str  # empty while a character, a marker or a possible stop string is incomplete
    logprobs: Logprobs | None
    finish_reason: FinishReason | None = None  # on each choice's last delta
    timing: Timing | None = None  # on the request's last delta
    prompt_logprobs: list[Logprobs] | None = None  # on each choice's first delta
    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()


@dataclass(frozen=True, slots=True)
class Choice:
    """One whole answer. `tokens` includes all that `text` leaves out, such as the end token."""

    text: str
    tokens: list[int]
    logprobs: list[Logprobs] | None  # one for each token, if they were asked for
    finish_reason: FinishReason
    prompt_logprobs: list[Logprobs] | None = None  # for the prompt's tokens from the second on
    reasoning: str | None = None  # what the model thought before it answered
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0  # how many of `tokens` are the thought, with its markers
    stop_string: str | None = None  # the one that ended it

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the conversation's next message."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        more = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}


@dataclass(frozen=True, slots=True)
class Completion:
    """A finished request: its `n` answers, what they cost and where the time went."""

    choices: list[Choice]
    prompt_tokens: int
    cached_tokens: int  # how many of the prompt's tokens came from the prefix cache
    timing: Timing
    # From a model that embeds or reranks, in place of choices: a row for each text.
    vectors: NDArray[np.float32] = field(
        default_factory=lambda: np.empty((0, 0), np.float32), compare=False, repr=False
    )

    @property
    def scores(self) -> list[float]:
        """A reranker's, one for each document."""
        return [float(score) for (score,) in self.vectors]

    @property
    def text(self) -> str:
        """The first answer's text."""
        return self.choices[0].text

    @property
    def output_tokens(self) -> int:
        """Tokens generated, over all the choices."""
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        """How many of those were thoughts."""
        return sum(choice.reasoning_tokens for choice in self.choices)


Ending = Completion | PacelineError
Event = Delta | Ending
Report = list[tuple[str, Event]]
"""All that one step produced, by request id, in order."""

Listener = Callable[[Report], object]
"""Called on the engine's thread, at most once a step, with the events of all its requests.

It must pass them on at once, and never raise.
"""
