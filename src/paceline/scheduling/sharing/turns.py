"""Which model runs the next step, and how long that step may take.

It is earliest deadline first, with two changes that overload calls for. Prompts never get two turns
in a row while another model's streams wait. And a model's deadlines are put off by its *lead*, the
time that its prompts have had beyond the others', or an endless job would always be first.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from paceline.config import DEFAULT_TTFT_SECONDS
from paceline.scheduling.request import Status
from paceline.scheduling.scheduler import Scheduler
from paceline.scheduling.targets import shortest_useful_step, step_limits
from paceline.scheduling.work import Work

BACKGROUND_TURN_SECONDS = 2.0
"""How long other models' prompts may keep background work from a step."""

_MOST_LEAD_SECONDS = 5.0  # and so the longest that a heavy user pays for the past
_NEWCOMER_SHARE = 0.25  # of its first-token target, that a request may wait for another's step
_LEAST_PROMPT_SHARE = 0.25  # of the time that streams take, even if they have none to spare

Key = TypeVar("Key", bound=Hashable)


class Claim(NamedTuple):
    """What a model has to do. One that is idle has only a target."""

    ttft: float
    shortest_step: float = 0.0  # with any prompt work
    useful_step: float = 0.0  # the shortest that is not mostly overhead
    stream_seconds: float = 0.0  # for a step of its streams alone, or 0 if it has none
    gap_seconds: float = math.inf  # from the end of one such step to the end of the next
    prompt_deadline: float | None = None  # of its oldest prompt
    background: bool = False

    @property
    def has_prompts(self) -> bool:
        return self.prompt_deadline is not None or self.background


def claim_of(scheduler: Scheduler) -> Claim:
    config, cost, targets = scheduler.config, scheduler.cost, scheduler.targets
    waiting, background = scheduler.admissible()
    running = [s for s in scheduler.running if not (s.background or s.awaiting_mask)]
    gap_seconds = step_limits(config, cost, targets).beside_streams
    # With no gap to keep, as under `--preset offline`, answers are bulk work as prompts are.
    streams = [s for s in running if s.status is Status.DECODING and gap_seconds < math.inf]
    prompts = [s for s in running if s.status is not Status.DECODING or not streams]
    prompts += [next(iter(waiting))] if waiting else []
    work = Work().with_decodes(len(streams), sum(s.computed for s in streams))
    return Claim(
        targets.ttft,
        cost.seconds(work.with_chunk(0, 1)),
        shortest_useful_step(config, cost),
        cost.seconds(work) if streams else 0.0,
        gap_seconds,
        min((s.queued_at + targets.ttft for s in prompts), default=None),
        bool(background) or any(s.background for s in scheduler.running),
    )


@dataclass(frozen=True, slots=True)
class Turn(Generic[Key]):
    model: Key
    most_seconds: float  # for `Scheduler.plan`
    for_prompts: bool  # or else only for streams, and whatever fits beside them


@dataclass(slots=True)
class _Past:
    ended_at: float = -math.inf  # its latest step
    prompts_ended_at: float = -math.inf  # its latest turn for prompts
    lead: float = 0.0


class Turns(Generic[Key]):
    """Call `choose`, run that model's step, and then call `note`."""

    def __init__(self) -> None:
        self._past: dict[Key, _Past] = {}
        self._with_prompts: set[Key] = set()  # as of the latest choice
        self._chosen_at = self._prompts_ended_at = -math.inf

    def choose(self, claims: Mapping[Key, Claim], now: float) -> Turn[Key] | None:
        self._forgive(claims, now)
        streaming = [model for model, claim in claims.items() if claim.stream_seconds]
        first = min(
            (model for model, claim in claims.items() if claim.has_prompts),
            key=lambda model: self._rank(claims[model], self._past[model], now),
            default=None,
        )
        if first is not None:
            streaming = [m for m in streaming if self._past[m].ended_at < self._prompts_ended_at]
        if streaming:
            model = min(streaming, key=lambda m: self._due(m, claims) - claims[m].stream_seconds)
            return Turn(model, self._spare_seconds(model, claims, now), for_prompts=False)
        if first is None:
            return None
        claim, streams = claims[first], sum(each.stream_seconds for each in claims.values())
        least = claim.stream_seconds + _LEAST_PROMPT_SHARE * streams
        seconds = max(self._spare_seconds(first, claims, now), least)
        if seconds < claim.shortest_step:  # a gap is missed anyway, so it may as well be worth it
            seconds = max(claim.useful_step, claim.shortest_step + least)
        return Turn(first, seconds, for_prompts=True)

    def note(self, turn: Turn[Key], start: float, end: float) -> None:
        own = self._past[turn.model]
        own.ended_at = end
        if turn.for_prompts:
            own.prompts_ended_at = self._prompts_ended_at = end
            own.lead = min(own.lead + end - start, _MOST_LEAD_SECONDS)
            for model in self._with_prompts - {turn.model}:
                self._past[model].lead = max(0.0, self._past[model].lead - (end - start))

    def _forgive(self, claims: Mapping[Key, Claim], now: float) -> None:
        """A lead also shrinks for as long as its model has no prompt to compute."""
        for model in claims.keys() - self._past.keys():
            self._past[model] = _Past()
        for model, past in self._past.items():
            if model not in self._with_prompts:
                past.lead = max(0.0, past.lead - (now - self._chosen_at))
        self._with_prompts = {model for model, claim in claims.items() if claim.has_prompts}
        self._chosen_at = now

    def _rank(self, claim: Claim, past: _Past, now: float) -> tuple[int, float]:
        deadline = claim.prompt_deadline
        if deadline is None:
            overdue = now - past.prompts_ended_at >= BACKGROUND_TURN_SECONDS
            return (0 if overdue else 2), past.prompts_ended_at
        if deadline < now:  # what is late already must not make the rest late too
            deadline = now + DEFAULT_TTFT_SECONDS
        return 1, deadline + past.lead

    def _due(self, model: Key, claims: Mapping[Key, Claim]) -> float:
        """When its streams should have their next tokens."""
        return self._past[model].ended_at + claims[model].gap_seconds

    def _spare_seconds(self, model: Key, claims: Mapping[Key, Claim], now: float) -> float:
        """How long its step can take, and still leave the other models on time."""
        others = [claim for other, claim in claims.items() if other != model]
        seconds = _NEWCOMER_SHARE * min((claim.ttft for claim in others), default=math.inf)
        own = claims[model]
        seconds = max(seconds, own.useful_step + own.stream_seconds)
        if any(claim.stream_seconds or claim.has_prompts for claim in others):
            theirs = sum(claim.stream_seconds for claim in others)
            for each, claim in claims.items():
                if claim.stream_seconds:
                    after = 0.0 if each == model else theirs
                    seconds = min(seconds, self._due(each, claims) - after - now)
        return max(seconds, 0.0)
