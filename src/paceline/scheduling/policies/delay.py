"""How much the deadline policy has delayed the oldest prompt, against first come, first served.

It delays a prompt in two ways: by letting later ones pass, and by cutting steps short for the sake
of streams. Together they may take less than one *allowance*: `--ttft`, plus the longest wait that
the load itself has caused. So the worst first token stays within twice `continuous`'s, plus that.
"""

import heapq
from collections.abc import Callable
from operator import attrgetter

from paceline.scheduling.cost import StepCost
from paceline.scheduling.request import Sequence
from paceline.scheduling.step import PlannedStep
from paceline.scheduling.work import is_decode

# Steps grow to the whole step budget as short ones use up between these shares of the allowance.
_STEPS_GROW_FROM, _STEPS_FULL_AT = 0.55, 0.7
# Passing gets what short steps have left. It always gets a little, or an overloaded server could
# not be fair to a second user.
_LEAST_PASSING, _MOST_IN_ALL = 0.25, 0.9

_HALF_LIFE_SECONDS = 600.0  # of the longest wait, so that one bad hour is not an excuse for ever

Place = tuple[float, int]

place: Callable[[Sequence], Place] = attrgetter("queued_at", "id")
"""Where a sequence stands in first come, first served."""


def prefill_seconds(sequence: Sequence, cost: StepCost) -> float:
    start, scored = sequence.expected_start, sequence.prompt_logprobs is not None
    return cost.chunk_seconds(start, sequence.length - start, scored)


class Delay:
    def __init__(self) -> None:
        self.may_pass = True
        self.stretch = 0.0  # how far steps must grow towards the whole step budget, from 0 to 1
        self._oldest: Place | None = None
        self._passers: dict[Place, float] = {}  # the time that each has had
        self._passed_seconds = 0.0
        # Short steps delay prompts in two ways. There are more of them, each with its overhead, and
        # that time is lost until the queue empties. Streams also get their tokens early. That time
        # is only borrowed: it comes back when full steps would have reached the same tokens.
        self._overhead_seconds = self._early_seconds = 0.0
        self._early: list[tuple[float, float]] = []  # a heap of (until when, seconds)
        self._longest_wait = self._updated_at = 0.0

    def clear(self) -> None:
        """No prompt is waiting, so `continuous` would be no further on."""
        if self._oldest is None:
            return
        self._oldest, self._early = None, []
        self._overhead_seconds = self._early_seconds = 0.0
        self.may_pass, self.stretch = True, 0.0

    def update(self, oldest: Sequence | None, cost: StepCost, ttft: float, now: float) -> None:
        """Call this before each plan, with the oldest prompt that is yet to have a first token."""
        if oldest is None:
            self.clear()
            return
        if place(oldest) != self._oldest:
            self._oldest = place(oldest)
            self._passers = {at: it for at, it in self._passers.items() if at > self._oldest}
            self._passed_seconds = sum(self._passers.values())
        while self._early and self._early[0][0] <= now:
            self._early_seconds -= heapq.heappop(self._early)[1]
        lost_seconds = self._overhead_seconds + self._early_seconds
        wait = now - oldest.queued_at + prefill_seconds(oldest, cost)
        self._longest_wait *= 0.5 ** ((now - self._updated_at) / _HALF_LIFE_SECONDS)
        self._longest_wait = max(self._longest_wait, wait - self._passed_seconds - lost_seconds)
        self._updated_at = now
        allowance = ttft + self._longest_wait
        passed, lost = self._passed_seconds / allowance, lost_seconds / allowance
        self.may_pass = passed < max(_LEAST_PASSING, _MOST_IN_ALL - lost)
        stretch = (lost - _STEPS_GROW_FROM) / (_STEPS_FULL_AT - _STEPS_GROW_FROM)
        self.stretch = min(max(stretch, 0.0), 1.0)

    def add_step(self, step: PlannedStep, cost: StepCost, seconds: float) -> None:
        if self._oldest is None:
            return
        slowdown = seconds / (cost.seconds(step.work) or 1)
        full_step = seconds + slowdown * cost.chunk_seconds(0, step.tokens_left)
        saved = full_step - seconds
        decodes = prompts = 0.0  # the seconds of the step that went to each
        lead = 0.0  # how much later full steps would decode these tokens, weighted by their seconds
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            if is_decode(row):
                decodes += (own := slowdown * cost.decode_seconds(row.start))
                lead += own * (row.start + 1 - row.prompt_tokens) * saved
            else:
                scored = row.prompt_logprobs is not None
                prompts += (own := slowdown * cost.chunk_seconds(row.start, row.count, scored))
            if not sequence.background and (at := place(sequence)) > self._oldest:
                self._passers[at] = self._passers.get(at, 0) + own
                self._passed_seconds += own
        if step.is_full and saved > 0:
            avoidable = 1 - seconds / full_step  # with full steps, this share of steps would go
            self._overhead_seconds += avoidable * (seconds - decodes - prompts)
            if decodes:
                heapq.heappush(self._early, (step.planned_at + lead / decodes, avoidable * decodes))
                self._early_seconds += avoidable * decodes
