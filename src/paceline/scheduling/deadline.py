"""The default policy. It takes latency targets, and works out the rest from the step cost.

It is `continuous` with two liberties: steps are cut short so that streams keep their gap, and
prompts take turns by user and then go shortest first. Both delay the oldest prompt. `delay` keeps
count, and as that count nears its bound the policy gives the liberties up.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection
from itertools import accumulate, chain, islice, takewhile, zip_longest

from paceline.config import SchedulerConfig
from paceline.records import BLOCK_TOKENS
from paceline.scheduling.blocks import blocks_for
from paceline.scheduling.cost import StepCost, Work
from paceline.scheduling.delay import Delay, place, prefill_seconds
from paceline.scheduling.policies import Policy, decodes_and_prefills
from paceline.scheduling.queue import WaitingQueue
from paceline.scheduling.request import Sequence, Status
from paceline.scheduling.step import Offer, Plan, PlannedStep, State
from paceline.scheduling.targets import MOST_OVERHEAD, PLANNED_SHARE, Targets, shortest_useful_step

BACKGROUND_PATIENCE = 30
"""In first-token targets: how long interactive work may keep a background request unfinished."""

_LOOKAHEAD = 64  # waiting sequences, and users; planning stays cheap however long the queue is
_GUEST_SHARE = 0.25  # of a step, on top, for a user whom another's streams would leave no time
_SMALLEST_MIXED_STEP = Work().with_decodes(1, 1).with_chunk(0, 1)


class Deadline(Policy):
    """Offers each step to streams, then to prompts, then to background work."""

    defers_background = True

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._delay = Delay()
        self._last_turn: dict[str | None, int] = {}  # of the users who have more prompts to come
        self._turns = itertools.count(1)
        self._watched: Sequence | None = None  # the background sequence that is next to be promoted
        self._watched_since = 0.0

    def plan(self, state: State) -> Plan:
        background = [s for s in state.running if s.background]
        running = [s for s in state.running if not s.background] if background else state.running
        decodes, prefills = decodes_and_prefills(running)
        plan, has_prompts = Plan([Offer(decodes)]), bool(prefills or state.waiting)
        if has_prompts:
            self._offer_prompts(plan, state, decodes, prefills)
        else:
            self._delay.clear()
        if background or state.background:
            alone = not (decodes or has_prompts)
            seconds = self._target_seconds(state.cost, beside_streams=not alone)
            queued = self._in_turns(state.background, self.free_seats(state))
            plan.offers.append(Offer([*chain(*decodes_and_prefills(background)), *queued], seconds))
            plan.promote = self._starved(state, background, alone)
        if self._last_turn:
            users = {sequence.user for sequence in prefills}
            self._last_turn = {
                user: at
                for user, at in self._last_turn.items()
                if user in state.waiting.by_user
                or user in state.background.by_user
                or user in users
            }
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
                    self._last_turn[sequence.user] = next(self._turns)

    def _offer_prompts(
        self, plan: Plan, state: State, decodes: list[Sequence], prefills: list[Sequence]
    ) -> None:
        cost, ttft = state.cost, Targets.in_force(self.config, state.cost).ttft
        # Only a sequence that has been admitted has its tokens, and those lead the queue.
        preempted = list(takewhile(lambda s: s.tokens, state.waiting))
        heads = [*prefills, *islice(state.waiting, len(preempted) + 1)]
        resuming = [s for s in heads if s.last_token_at is not None]
        oldest = min((s for s in heads if s.last_token_at is None), key=place, default=None)
        self._delay.update(oldest, cost, ttft, state.now)
        yielding = sorted((s for s in state.running if s.background), key=place, reverse=True)
        guest, hosts = None, list[Sequence]()
        if oldest is None or self._is_overdue(oldest, [*decodes, *prefills]):
            order = sorted([*prefills, *islice(state.waiting, _LOOKAHEAD)], key=place)
        else:
            order = self._in_order([*prefills, *self._admissible(state, yielding)], state, ttft)
            next_up = [*prefills, *self._in_turns(state.waiting, 2)]
            guest, hosts = _guest_and_hosts(next_up, [*decodes, *prefills])
        prompts = [*resuming, *(s for s in order if s.last_token_at is None and s is not guest)]

        streams = Work().with_decodes(len(decodes), sum(s.computed for s in decodes))
        first = guest or prompts[0]
        short = self._step_seconds(cost, streams, first, beside_streams=True)
        seconds = short if decodes else self._step_seconds(cost, streams, first, False)
        if guest:
            if guest.status is Status.WAITING:
                plan.admit = Offer([guest], displaces=[*yielding, *hosts])
            on_top = cost.seconds(streams) + _GUEST_SHARE * seconds
            plan.offers.append(Offer([guest], max(seconds, on_top)))
        count = _streams_that_fit(prompts, streams, cost, short)
        # A first token comes when its step ends, so what joins that step must not make it late.
        spare_times = [] if decodes else _spare_times(prompts[:count], state, ttft)
        for sequence, spare in zip(prompts, spare_times, strict=False):
            plan.offers.append(Offer([sequence], seconds, yielding))
            seconds = min(seconds, max(short, PLANNED_SHARE * spare))
        late = prompts[len(spare_times) : count]
        plan.offers.append(Offer(late, min(seconds, short) if spare_times else seconds, yielding))
        plan.offers.append(Offer(prompts[count:], 0))

    # In what order.

    def _in_order(self, prompts: list[Sequence], state: State, ttft: float) -> list[Sequence]:
        """Users take turns, and each one's shortest goes first. But no prompt is made late if all
        would be on time in order of arrival."""
        arrived = sorted(prompts, key=place)
        if len(prompts) == 1:
            return prompts
        turn = self._last_turn.get
        order = sorted(arrived, key=lambda s: (turn(s.user, 0), s.length - s.expected_start))
        on_time = [
            len(_spare_times(each, state, ttft)) == len(prompts) for each in (order, arrived)
        ]
        return arrived if on_time == [False, True] else order

    def _is_overdue(self, oldest: Sequence, running: list[Sequence]) -> bool:
        """Whether nobody more may pass it. Those who have passed keep their seats and blocks until
        their answers end, however long that is, so they get no more than half of either."""
        passers = [sequence for sequence in running if place(sequence) > place(oldest)]
        blocks = sum(len(sequence.blocks) for sequence in passers)
        return (
            not self._delay.may_pass
            or 2 * len(passers) >= self.config.max_num_seqs
            or 2 * blocks * BLOCK_TOKENS >= (self.config.kv_cache_tokens or math.inf)
        )

    def _admissible(self, state: State, background: list[Sequence]) -> list[Sequence]:
        """The next in turn, and as many more as could all be admitted beside it. So a prompt that
        passes for being short takes no seat or block that another was due to have."""
        queued = self._in_turns(state.waiting, max(1, self.free_seats(state) + len(background)))
        free_blocks = state.free_blocks + sum(len(sequence.blocks) for sequence in background)
        needs = accumulate(blocks_for(sequence.length) for sequence in queued)
        return queued[: max(1, sum(need <= free_blocks for need in needs))]

    def _in_turns(self, queue: WaitingQueue, count: int) -> list[Sequence]:
        """Each user's first, then each one's second, and so on. Who was served last comes last."""
        users = sorted(islice(queue.by_user, _LOOKAHEAD), key=lambda u: self._last_turn.get(u, 0))
        rounds = zip_longest(*(queue.by_user[user] for user in users))
        return list(islice(filter(None, chain.from_iterable(rounds)), min(count, _LOOKAHEAD)))

    def _starved(self, state: State, background: list[Sequence], alone: bool) -> Sequence | None:
        """Watch one background sequence at a time, and name it once it has waited out its patience
        with interactive work in every step."""
        watched, ttft = self._watched, Targets.in_force(self.config, state.cost).ttft
        if alone or not (watched and watched.background) or watched.status is Status.FINISHED:
            self._watched, self._watched_since = (
                next(chain(background, state.background)),
                state.now,
            )
        return (
            self._watched if state.now - self._watched_since >= BACKGROUND_PATIENCE * ttft else None
        )

    # For how long.

    def _target_seconds(self, cost: StepCost, beside_streams: bool) -> float:
        """A step with no streams leaves half of `--ttft` to a request that just misses it."""
        if beside_streams and self.config.gap and self._keeps_gap(cost):
            return PLANNED_SHARE * self.config.gap
        if self.config.preset == "offline" and not (beside_streams and self.config.gap):
            return math.inf
        targets = Targets.in_force(self.config, cost)
        seconds = PLANNED_SHARE * targets.gap if beside_streams else targets.ttft / 2
        return max(seconds, shortest_useful_step(self.config, cost))

    def _keeps_gap(self, cost: StepCost) -> bool:
        """A gap that was given does not yield, unless no prompt could ever join a stream within it.
        Keeping to that would serve one request at a time, and still miss."""
        return cost.seconds(_SMALLEST_MIXED_STEP) <= PLANNED_SHARE * (self.config.gap or 0)

    def _step_seconds(
        self, cost: StepCost, streams: Work, first: Sequence, beside_streams: bool
    ) -> float:
        """The target, stretched as far as is needed to get `first` and those behind it done."""
        seconds, start = self._target_seconds(cost, beside_streams), first.expected_start
        if beside_streams and self._keeps_gap(cost):
            return seconds
        if self._delay.stretch == 1 or seconds == math.inf:
            return math.inf
        full = cost.seconds(streams.with_chunk(start, self.config.max_num_batched_tokens))
        # Neither overhead nor streams may leave a prompt next to nothing of a step.
        least = max(cost.overhead(start) / MOST_OVERHEAD, cost.seconds(streams) / PLANNED_SHARE)
        seconds = max(seconds, least)
        return seconds + self._delay.stretch * max(0.0, full - seconds)


def _streams_that_fit(
    prompts: list[Sequence], streams: Work, cost: StepCost, seconds: float
) -> int:
    """How many of `prompts` may be offered, if the next step is to decode them all in `seconds`."""
    for count, sequence in enumerate(prompts, 1):
        if sequence.request.max_tokens > 1:
            streams = streams.with_decodes(1, sequence.length)
            if cost.seconds(streams.with_decodes(1, 0)) > seconds:
                return count
    return len(prompts)


def _spare_times(prompts: list[Sequence], state: State, ttft: float) -> list[float]:
    """How long each may yet wait for its first token, up to the first that would be late."""
    spare_times, seconds = [], state.cost.overhead(0)
    for sequence in prompts:
        seconds += prefill_seconds(sequence, state.cost)
        if seconds > (spare := sequence.queued_at + ttft - state.now):
            break
        spare_times.append(spare)
    return spare_times


def _guest_and_hosts(
    prompts: list[Sequence], running: list[Sequence]
) -> tuple[Sequence | None, list[Sequence]]:
    """If one user holds most of the seats in use: another user's prompt, and the sequences that
    may be preempted for it, newest first."""
    seats = Counter(sequence.user for sequence in running)
    for host, held in seats.most_common(1):
        for guest in prompts if 2 * held > len(running) else []:
            if guest.last_token_at is None and (spare := held - seats[guest.user] - 1) > 0:
                hosted = sorted((s for s in running if s.user == host), key=place, reverse=True)
                return guest, hosted[:spare]
    return None, []
