"""Which prompt the deadline policy serves next, while it may let one pass another."""

import itertools
import math
from collections import Counter
from itertools import accumulate, chain, islice, zip_longest

from paceline.scheduling.memory import CacheManager
from paceline.scheduling.policies.delay import place, prefill_seconds
from paceline.scheduling.queue import WaitingQueue
from paceline.scheduling.request import Sequence
from paceline.scheduling.step import State

LOOKAHEAD = 64
"""How many waiting sequences, and users, are looked at. So a long queue costs no more to plan."""


class Turns:
    """Users take turns: whoever last had a first token comes last."""

    def __init__(self) -> None:
        self._last: dict[str | None, int] = {}  # of the users who have more prompts to come
        self._numbers = itertools.count(1)

    def note_first_token(self, user: str | None) -> None:
        self._last[user] = next(self._numbers)

    def forget_idle_users(self, state: State, prefills: list[Sequence]) -> None:
        if not self._last:
            return
        busy = (state.waiting.by_user, state.background.by_user, {s.user for s in prefills})
        for user in [user for user in self._last if not any(user in each for each in busy)]:
            del self._last[user]

    def next_of(self, queue: WaitingQueue, count: int) -> list[Sequence]:
        """Each user's first, then each one's second, and so on."""
        if len(queue.by_user) <= 1:
            return list(islice(queue, min(count, LOOKAHEAD)))
        users = sorted(islice(queue.by_user, LOOKAHEAD), key=lambda user: self._last.get(user, 0))
        rounds = zip_longest(*(queue.by_user[user] for user in users))
        return list(islice(filter(None, chain.from_iterable(rounds)), min(count, LOOKAHEAD)))

    def ordered(self, prompts: list[Sequence], state: State, ttft: float) -> list[Sequence]:
        """By turn, and then shortest first. But no prompt is made late if all would be on time in
        order of arrival."""
        if len(prompts) == 1:
            return prompts
        arrived, turn = sorted(prompts, key=place), self._last.get
        order = sorted(arrived, key=lambda s: (turn(s.user, 0), s.length - s.expected_start))

        def all_on_time(sequences: list[Sequence]) -> bool:
            return len(spare_times(sequences, state, ttft)) == len(sequences)

        harms = order != arrived and all_on_time(arrived) and not all_on_time(order)
        return arrived if harms else order


def that_fit_together(
    queued: list[Sequence], memory: CacheManager, without: list[Sequence]
) -> list[Sequence]:
    """The first, and as many more as could be admitted beside it. Only these may pass each other,
    so a prompt that passes for being short takes no block that another was due to have."""
    free_blocks = memory.pool.free_blocks + sum(len(memory.held(other)) for other in without)
    if free_blocks == math.inf:
        return queued
    needs = accumulate(memory.most_blocks(sequence.length) for sequence in queued)
    return queued[: max(1, sum(need <= free_blocks for need in needs))]


def spare_times(prompts: list[Sequence], state: State, ttft: float) -> list[float]:
    """How long each may yet wait for its first token, up to the first that would be late."""
    times, seconds = [], state.cost.overhead(0)
    for sequence in prompts:
        seconds += prefill_seconds(sequence, state.cost)
        if seconds > (spare := sequence.queued_at + ttft - state.now):
            break
        times.append(spare)
    return times


def crowded_out(
    prompts: list[Sequence], running: list[Sequence]
) -> tuple[Sequence | None, list[Sequence]]:
    """If one user holds most of the seats in use: another user's prompt, and the sequences that
    may be preempted for it, newest first."""
    seats = Counter([sequence.request.scope.user for sequence in running])
    host, held = max(seats.items(), key=lambda item: item[1], default=(None, 0))
    if 2 * held > len(running):
        for guest in prompts:
            if guest.last_token_at is None and (spare := held - seats[guest.user] - 1) > 0:
                hosted = sorted((s for s in running if s.user == host), key=place, reverse=True)
                return guest, hosted[:spare]
    return None, []
