"""A workload: the requests that clients will send, and when. It knows nothing of any server."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from paceline.constraints import Factor, checked
from paceline.errors import PacelineError
from paceline.telemetry.run import Prefix, RequestRecord, ServiceTier

QUESTION_TOKENS = 24
"""A yes/no question of a dozen words, with what the server wraps round it."""

MOST_QUESTIONS = 1024
RETRY_AFTER_SECONDS = 1.0  # what the server tells a client that found the queue full


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One request as its client sees it. `output_tokens` is where the answer would really end.

    A decision has `questions`, given as their lengths. Each follows the prompt on its own.
    """

    id: str
    arrival: float
    prompt_tokens: int
    output_tokens: int
    max_tokens: int
    prefix: Prefix = ()
    service_tier: ServiceTier = "default"
    user: str | None = None
    system_tokens: int = 0  # the start of its prompt that is a system message and tools
    questions: tuple[int, ...] = ()
    text: str | None = None  # a real prompt, which only a live server is sent

    @property
    def prefix_tokens(self) -> int:
        return sum(tokens for _, tokens in self.prefix)

    @property
    def total_prompt_tokens(self) -> int:
        return self.prompt_tokens + sum(self.questions)

    def record(self, arrival: float, **outcome: Any) -> RequestRecord:
        outcome.setdefault("prompt_tokens", self.total_prompt_tokens)
        return RequestRecord(
            id=self.id,
            arrival=arrival,
            service_tier=self.service_tier,
            user=self.user,
            max_tokens=self.max_tokens,
            wanted_tokens=None if self.questions else self.output_tokens,
            prefix=self.prefix,
            system_tokens=self.system_tokens,
            questions=self.questions,
            **outcome,
        )


@dataclass(frozen=True, slots=True)
class Workload:
    """Calls in arrival order.

    In an open loop each is sent at its `arrival`, whatever the server does. In a closed loop
    `clients` take the calls in turn, and `arrival` is how long the client thinks before sending.
    """

    calls: list[Call]
    name: str
    clients: int | None = None
    notes: tuple[str, ...] = ()  # what was assumed or left out in reading it

    def scaled(self, time_scale: float | str, length_scale: float | str) -> "Workload":
        """Multiply every time by `time_scale`, and every length by `length_scale`."""
        times = checked("--time-scale", Factor, time_scale)
        lengths = checked("--length-scale", Factor, length_scale)
        if times == lengths == 1:
            return self
        scales = (("times", times), ("lengths", lengths))
        name = self.name + "".join(f", {what} x {by:g}" for what, by in scales if by != 1)
        return replace(self, name=name, calls=[_scaled(c, times, lengths) for c in self.calls])

    def at_rate(self, rate: float, count: int | None = None) -> "Workload":
        """The first `count` calls of an open loop, their pauses stretched to just this rate."""
        first = self.calls[0].arrival
        if self.calls[-1].arrival == first:
            raise PacelineError(
                f"the requests of {self.name} all arrive together, so it has no rate to vary"
            )
        calls = self.calls[:count]
        span = calls[-1].arrival - first
        stretch = (len(calls) - 1) / rate / span if span else 0
        calls = [replace(call, arrival=(call.arrival - first) * stretch) for call in calls]
        return replace(self, calls=calls, name=self._without_rate())

    def one_at_a_time(self, count: int) -> "Workload":
        calls = [replace(call, arrival=0.0) for call in self.calls[:count]]
        return replace(self, calls=calls, clients=1, name=self._without_rate())

    def _without_rate(self) -> str:
        return ", ".join(part for part in self.name.split(", ") if not part.endswith(" a second"))


def _scaled(call: Call, time_scale: float, length_scale: float) -> Call:
    def length(tokens: int) -> int:
        return max(1, round(tokens * length_scale))

    # Scaling the boundaries, not the parts, keeps rounding from adding up along a prompt.
    ends = [0, *map(length, accumulate(tokens for _, tokens in call.prefix))]
    parts = zip(call.prefix, pairwise(ends), strict=True)
    return replace(
        call,
        arrival=call.arrival * time_scale,
        prompt_tokens=length(call.prompt_tokens),
        output_tokens=1 if call.questions else length(call.output_tokens),
        max_tokens=1 if call.questions else length(call.max_tokens),
        system_tokens=call.system_tokens and length(call.system_tokens),
        text=call.text if length_scale == 1 else None,
        prefix=tuple((part, end - start) for (part, _), (start, end) in parts if end > start),
    )
