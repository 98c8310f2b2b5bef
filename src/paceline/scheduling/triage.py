"""Chooses the prompts that can all have their first token on time, and the order to serve them."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from paceline.scheduling.batch import StepBuilder
from paceline.scheduling.request import Sequence

_MOST_PROMPTS = 64  # keeps planning cheap however many arrive at once


class Triage:
    """The prompts that have not been given up on, in arrival order, which is deadline order."""

    def __init__(self, ttft: float, give_up: Callable[[Sequence], None]) -> None:
        self._ttft = ttft
        self._give_up = give_up
        self._prompts: dict[Sequence, None] = {}

    def __bool__(self) -> bool:
        return bool(self._prompts)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._prompts)

    def add(self, sequence: Sequence) -> None:
        self._prompts[sequence] = None
        if len(self._prompts) > _MOST_PROMPTS:
            self._drop(_costliest({prompt: prompt.expected_tokens for prompt in self._prompts}))

    def discard(self, sequence: Sequence) -> None:
        self._prompts.pop(sequence, None)

    def seconds_left(self, sequence: Sequence, batch: StepBuilder) -> float:
        return sequence.request.arrival + self._ttft - batch.now

    def order(self, batch: StepBuilder, step_seconds: float) -> list[Sequence]:
        """Give up on as few prompts as possible, and return the rest in the order to serve them.

        `batch` holds the streams, which take their part of every step of `step_seconds`.
        """
        needs = self._keep_feasible(batch, step_seconds)
        if len(needs) < 2:
            return list(needs)
        # Built from the back: the costliest prompt that is still on time there goes last. So
        # short prompts pass long ones, unless that would make the long one late.
        order, finish = [], sum(needs.values())
        while needs:
            can_wait = [s for s in needs if finish <= self.seconds_left(s, batch)]
            last = _costliest({s: needs[s] for s in can_wait or needs})
            finish -= needs.pop(last)
            order.append(last)
        return order[::-1]

    def _keep_feasible(self, batch: StepBuilder, step_seconds: float) -> dict[Sequence, float]:
        """Moore and Hodgson's rule: go through in deadline order, and whenever one would be late,
        give up on the costliest so far. Returns the seconds that each of the rest needs."""
        cost, needs, finish = batch.cost, dict[Sequence, float](), 0.0
        share = max(0.01, 1 - cost.overhead(batch.step.work) / step_seconds)
        counted = None  # the request whose shared start is already in `needs`
        for sequence in list(self._prompts):
            start = sequence.expected_start
            if sequence.request is counted:
                start = max(start, sequence.shared_tokens)
            scored = sequence.scoring is not None
            need = cost.chunk_seconds(start, sequence.length - start, scored) / share
            seconds_left = self.seconds_left(sequence, batch)
            if need > seconds_left:
                self._drop(sequence)
                continue
            needs[sequence], counted = need, sequence.request
            finish += need
            while finish > seconds_left and sequence in needs:
                self._drop(costliest := _costliest(needs))
                finish -= needs.pop(costliest)
        return needs

    def _drop(self, sequence: Sequence) -> None:
        del self._prompts[sequence]
        self._give_up(sequence)


def _costliest(needs: dict[Sequence, float]) -> Sequence:
    """The longest prompt, and among equals the newest, of the user who asks for most."""
    by_user: defaultdict[str | None, float] = defaultdict(float)
    for sequence, need in needs.items():
        by_user[sequence.request.user] += need
    return max(needs, key=lambda s: (by_user[s.request.user], needs[s], s.id))
