"""The default policy. It takes latency targets, and works out the rest from the step cost.

It is `continuous` with two liberties: steps are cut short so that streams keep their gap, and one
prompt may pass another (`prompt_order`). Both delay the oldest prompt. `delay` keeps count, and as
that count nears its bound the policy gives the liberties up.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from itertools import accumulate, chain, islice, takewhile

from paceline.config import SchedulerConfig
from paceline.scheduling.cost import StepCost
from paceline.scheduling.memory import CacheManager
from paceline.scheduling.policies.classic import Policy, decodes_and_prefills
from paceline.scheduling.policies.delay import Delay, place
from paceline.scheduling.policies.prompt_order import (
    LOOKAHEAD,
    Turns,
    crowded_out,
    spare_times,
    that_fit_together,
)
from paceline.scheduling.request import Sequence, Status
from paceline.scheduling.step import Offer, Plan, PlannedStep, State
from paceline.scheduling.targets import MOST_OVERHEAD, PLANNED_SHARE, Targets, step_limits
from paceline.scheduling.work import Work

BACKGROUND_PATIENCE = 30
"""In first-token targets: how long interactive work may keep a background request unfinished."""

_GUEST_SHARE = 0.25
"""When one user, the host, holds most seats, another user's next prompt is a guest. It goes first,
and gets this share of a step even if the host's streams have used all of it."""


class Deadline(Policy):
    """Offers each step to streams, then to prompts, then to background work."""

    defers_background = True

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._delay = Delay()
        self._turns = Turns()
        self._watched: Sequence | None = None  # the background sequence that is next to be promoted
        self._watched_since = 0.0

    def plan(self, state: State) -> Plan:
        background = [s for s in state.running if s.background]
        running = [s for s in state.running if not s.background] if background else state.running
        decodes, prefills = decodes_and_prefills(running)
        plan = Plan([Offer(decodes)])
        self._turns.forget_idle_users(state, prefills)
        if prefills or state.waiting:
            self._offer_prompts(plan, state, decodes, prefills, background)
        else:
            self._delay.clear()
        if background or state.background:
            self._offer_background(plan, state, background, alone=not (running or state.waiting))
        return plan

    def victim(self, running: Collection[Sequence]) -> Sequence:
        """Background work first; then the newest of the user who has most."""
        seats = Counter((s.background, s.user) for s in running)
        return max(running, key=lambda s: (s.background, seats[s.background, s.user], s.id))

    def observe(self, step: PlannedStep, cost: StepCost, seconds: float) -> None:
        self._delay.add_step(step, cost, seconds)
        if step.work.prompt_tokens:
            for sequence, row in zip(step.sequences, step.rows, strict=True):
                if row.readout and sequence.last_token_at is None:
                    self._turns.note_first_token(sequence.user)

    def _offer_prompts(
        self,
        plan: Plan,
        state: State,
        decodes: list[Sequence],
        prefills: list[Sequence],
        background: list[Sequence],
    ) -> None:
        """In this order: a guest, streams that were preempted, and then the rest."""
        cost, targets = state.cost, Targets.in_force(self.config, state.cost)
        # Preempted sequences stand at the head of the queue, and only they have `tokens` there.
        preempted = list(takewhile(lambda s: s.tokens, state.waiting))
        heads = [*prefills, *islice(state.waiting, len(preempted) + 1)]
        oldest = min((s for s in heads if s.last_token_at is None), key=place, default=None)
        self._delay.update(oldest, cost, targets.ttft, state.now)
        running, guest, hosts = [*decodes, *prefills], None, list[Sequence]()
        if oldest and self._may_be_passed(oldest, running, state.memory):
            guest, hosts = crowded_out([*prefills, *self._turns.next_of(state.waiting, 2)], running)
            free_seats = self.free_seats(state) + len(background)
            queued = self._turns.next_of(state.waiting, free_seats or 1)
            queued = that_fit_together(queued, state.memory, without=background)
            order = self._turns.ordered([*prefills, *queued], state, targets.ttft)
        else:
            order = sorted([*prefills, *islice(state.waiting, LOOKAHEAD)], key=place)
        prompts = [s for s in heads if s.last_token_at is not None]
        prompts += [s for s in order if s.last_token_at is None and s is not guest]

        streams = Work().with_decodes(len(decodes), sum(s.computed for s in decodes))
        short, quiet = self._step_seconds(cost, targets, streams, guest or prompts[0])
        seconds, yielding = short if decodes else quiet, sorted(background, key=place, reverse=True)
        if guest:
            if guest.status is Status.WAITING:
                plan.admit = Offer([guest], displaces=[*yielding, *hosts])
            on_top = cost.seconds(streams) + _GUEST_SHARE * seconds
            plan.offers.append(Offer([guest], max(seconds, on_top)))
        count = _streams_that_fit(prompts, streams, cost, short)
        # A first token comes when its step ends, so what joins that step must not make it late.
        on_time = [] if decodes else spare_times(prompts[:count], state, targets.ttft)
        for sequence, spare in zip(prompts, on_time, strict=False):
            plan.offers.append(Offer([sequence], seconds, yielding))
            seconds = min(seconds, max(short, PLANNED_SHARE * spare))
        rest = prompts[len(on_time) : count]
        plan.offers.append(Offer(rest, min(seconds, short) if on_time else seconds, yielding))
        plan.offers.append(Offer(prompts[count:], 0))  # so that the step counts as full

    def _may_be_passed(
        self, oldest: Sequence, running: list[Sequence], memory: CacheManager
    ) -> bool:
        """Those who have passed it keep their seats and blocks until their answers end, however
        long that is. So beside the bound on its delay, they get at most half of either."""
        ahead = place(oldest)
        passers = [sequence for sequence in running if place(sequence) > ahead]
        blocks = sum(len(memory.held(sequence)) for sequence in passers)
        return (
            self._delay.may_pass
            and 2 * len(passers) < self.config.max_num_seqs
            and 2 * blocks < memory.pool.capacity
        )

    def _step_seconds(
        self, cost: StepCost, targets: Targets, streams: Work, first: Sequence
    ) -> tuple[float, float]:
        """How long a step may take beside streams, and with none, if it is to compute `first`."""
        limits, start = step_limits(self.config, cost, targets), first.expected_start
        full = cost.seconds(streams.with_chunk(start, self.config.max_num_batched_tokens))
        # Neither overhead nor streams may leave a prompt next to nothing of a step.
        least = max(cost.overhead(start) / MOST_OVERHEAD, cost.seconds(streams) / PLANNED_SHARE)

        def stretched(seconds: float) -> float:
            seconds, stretch = max(seconds, least), self._delay.stretch
            return math.inf if stretch == 1 else seconds + stretch * max(0.0, full - seconds)

        short = limits.beside_streams
        return short if limits.keeps_gap else stretched(short), stretched(limits.quiet)

    def _offer_background(
        self, plan: Plan, state: State, background: list[Sequence], alone: bool
    ) -> None:
        targets = Targets.in_force(self.config, state.cost)
        limits = step_limits(self.config, state.cost, targets)
        queued = self._turns.next_of(state.background, self.free_seats(state))
        sequences = [*chain(*decodes_and_prefills(background)), *queued]
        plan.offers.append(Offer(sequences, limits.quiet if alone else limits.beside_streams))
        # One sequence is watched at a time, and promoted once it has waited out its patience.
        watched = self._watched
        if alone or not (watched and watched.background) or watched.status is Status.FINISHED:
            self._watched = next(chain(background, state.background))
            self._watched_since = state.now
        elif state.now - self._watched_since >= BACKGROUND_PATIENCE * targets.ttft:
            plan.promote = watched


def _streams_that_fit(
    prompts: list[Sequence], streams: Work, cost: StepCost, seconds: float
) -> int:
    """How many of `prompts` may be offered, if the next step is to decode them all in `seconds`."""
    lengths = [sequence.length for sequence in prompts]
    if cost.seconds(streams.with_decodes(len(prompts), sum(lengths))) <= seconds:
        return len(prompts)
    future = [index for index, sequence in enumerate(prompts) if sequence.request.max_tokens > 1]
    contexts = list(accumulate([lengths[index] for index in future]))

    def fills_the_step(last: int) -> bool:
        """Whether no other stream could join those of `future` up to `last`."""
        return cost.seconds(streams.with_decodes(last + 2, contexts[last])) > seconds

    last = bisect_left(range(len(future)), True, key=fills_the_step)
    return future[last] + 1 if last < len(future) else len(prompts)
