"""A workload: the requests that clients will send, and when. It knows nothing of any server."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from paceline.capacity.run import Prefix, ServiceTier
from paceline.settings import checked, positive_number


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One request as its client sees it. `output_tokens` is where the answer would really end."""

    id: str
    arrival: float
    prompt_tokens: int
    output_tokens: int
    max_tokens: int
    prefix: Prefix = ()
    service_tier: ServiceTier = "default"
    user: str | None = None

    @property
    def prefix_tokens(self) -> int:
        return sum(tokens for _, tokens in self.prefix)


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
        times = checked("--time-scale", positive_number, time_scale)
        lengths = checked("--length-scale", positive_number, length_scale)
        if times == lengths == 1:
            return self
        scales = (("times", times), ("lengths", lengths))
        name = self.name + "".join(f", {what} x {by:g}" for what, by in scales if by != 1)
        return replace(self, name=name, calls=[_scaled(c, times, lengths) for c in self.calls])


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
        output_tokens=length(call.output_tokens),
        max_tokens=length(call.max_tokens),
        prefix=tuple((part, end - start) for (part, _), (start, end) in parts if end > start),
    )
