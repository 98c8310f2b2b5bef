"""The classic ways to form a batch. A policy only chooses; the scheduler keeps the books."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from itertools import islice

from paceline.config import SchedulerConfig
from paceline.scheduling.cost import StepCost
from paceline.scheduling.memory import blocks_for
from paceline.scheduling.request import Sequence, Status
from paceline.scheduling.step import Offer, Plan, PlannedStep, State

MOST_RESERVED_TOKENS = 1024
"""Of an answer, under `WaitingRatio`. A request with no limit would claim the whole context."""


class Policy(ABC):
    ends_together = False  # whether finished requests are held back until nobody is running
    defers_background = False  # whether background work has a queue of its own

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config

    @abstractmethod
    def plan(self, state: State) -> Plan: ...

    def victim(self, running: Collection[Sequence]) -> Sequence:
        """Who is preempted when the cache is full: the newest, so the oldest always advances."""
        return max(running, key=lambda sequence: sequence.id)

    def observe(self, step: PlannedStep, cost: StepCost, seconds: float) -> None:  # noqa: B027
        """Learn from a step that has run, just before it is committed."""

    def free_seats(self, state: State) -> int:
        return self.config.max_num_seqs - len(state.running)


def decodes_and_prefills(running: Collection[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
    decoding = Status.DECODING
    decodes = [sequence for sequence in running if sequence.status is decoding]
    if len(decodes) == len(running):
        return decodes, []
    return decodes, [sequence for sequence in running if sequence.status is not decoding]


class Continuous(Policy):
    """Every stream gets a token, and prompts share what is left of the step in arrival order."""

    def plan(self, state: State) -> Plan:
        decodes, prefills = decodes_and_prefills(state.running)
        return Plan([Offer([*decodes, *prefills, *islice(state.waiting, self.free_seats(state))])])


class Static(Policy):
    """Takes those who have arrived, and admits nobody else until all of them have finished."""

    ends_together = True

    def plan(self, state: State) -> Plan:
        decodes, prefills = decodes_and_prefills(state.running)
        batch = [] if state.running else list(islice(state.waiting, self.free_seats(state)))
        return Plan([Offer([*decodes, *prefills, *batch])], admit=Offer(batch))


class WaitingRatio(Policy):
    """A step is all prefill or all decode, so admitting anyone pauses every stream.

    It admits when enough are waiting to be worth the pause, or when they have waited long enough.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._decode_steps = 0  # since the last admission
        self._reserved_tokens: dict[Sequence, int] = {}

    def plan(self, state: State) -> Plan:
        decodes, prefills = decodes_and_prefills(state.running)
        plan = Plan([])
        if state.waiting and self.free_seats(state) and not prefills and self._is_due(state):
            if prefills := self._reserve(state):
                plan.admit, self._decode_steps = Offer(prefills), 0
            if len(prefills) < len(state.waiting):
                plan.held_by = "memory"  # unless they take the last seat, which outranks this
        self._decode_steps += not prefills
        plan.offers.append(Offer(prefills or decodes))
        return plan

    def victim(self, running: Collection[Sequence]) -> Sequence:
        """The cache can only be full because some answer has outgrown its reservation."""
        reserved = self._reserved_tokens
        return max(running, key=lambda s: (blocks_for(s.length) > blocks_for(reserved[s]), s.id))

    def _is_due(self, state: State) -> bool:
        waiting, running = len(state.waiting), len(state.running)
        # Dividing keeps 3 of 30 equal to a ratio of 0.1, which multiplying would not.
        enough_wait = not running or waiting / running >= self.config.waiting_served_ratio
        return enough_wait or self._decode_steps >= self.config.max_waiting_tokens

    def _reserve(self, state: State) -> list[Sequence]:
        """Those at the head of the queue whose prompts and answers fit beside the others'."""
        reserved = self._reserved_tokens = {s: self._reserved_tokens[s] for s in state.running}
        memory, admitted = state.memory, list[Sequence]()
        blocks = sum(memory.most_blocks(max(tokens, s.length)) for s, tokens in reserved.items())
        for sequence in islice(state.waiting, self.free_seats(state)):
            tokens = min(sequence.max_length, sequence.length + MOST_RESERVED_TOKENS)
            blocks += memory.most_blocks(tokens)
            if blocks > memory.pool.capacity:
                break
            reserved[sequence] = tokens
            admitted.append(sequence)
        return admitted
