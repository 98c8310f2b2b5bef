"""Packs one step. A policy says who is offered a place, and in what order; the rules are here."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from paceline.records import BLOCK_TOKENS, Limit, Row, Step
from paceline.scheduling.cost import StepCost, Work, is_decode
from paceline.scheduling.request import Sequence
from paceline.scheduling.seats import Seats

Yielder = Callable[[], Sequence | None]
"""Names a running sequence, with no row in this step, that should make way for a newcomer."""


@dataclass(slots=True)
class PlannedStep(Step):
    """A step, and what the scheduler knows about it that a runner need not."""

    planned_at: float = 0.0
    sequences: list[Sequence] = field(default_factory=list)  # one for each row
    preempted: list[Sequence] = field(default_factory=list)  # to make room for this step
    work: Work = field(default_factory=Work)
    held_by: Limit | None = None  # why the queue, if there is one, was not let in


class Preempter(Protocol):
    """The part of a policy that a batch calls back."""

    def victim(self, running: Iterable[Sequence]) -> Sequence: ...
    def enqueue(self, sequence: Sequence) -> None: ...


class StepBuilder:
    """A step in the making. Each `add_` method takes what fits, and notes why the rest did not.

    Where a method takes `seconds`, that is how long the whole step may be expected to take.
    """

    def __init__(
        self, seats: Seats, policy: Preempter, token_budget: int, cost: StepCost, now: float
    ) -> None:
        self.seats = seats
        self.cost = cost
        self.now = now
        self.tokens_left = token_budget
        self.step = PlannedStep([], planned_at=now)
        self.chunks: dict[Sequence, Row] = {}  # the rows that are prompt work
        self.next_step_seconds = math.inf  # no more streams begin than such a step has room for
        self._next_step = Work()
        self._policy = policy
        self._keys_in_progress: set[bytes] = set()
        self._admitting = True
        self._full_for_seconds = -1.0  # the longest time limit that prompt work has used up

    @property
    def seconds(self) -> float:
        """How long the step is expected to take as it stands."""
        return self.cost.seconds(self.step.work)

    def is_full(self, seconds: float) -> bool:
        return seconds <= self._full_for_seconds

    def streams(self) -> list[Sequence]:
        return [sequence for sequence in self.seats.running if sequence.streaming]

    def seated_prompts(self) -> list[Sequence]:
        return [sequence for sequence in self.seats.running if not sequence.streaming]

    def add_streams(self, streams: list[Sequence], seconds: float = math.inf) -> None:
        """Give each stream its next token, preempting others if the cache is full."""
        # A stream whose token is still being made, by a step that overlaps this one, sits out.
        streams = [s for s in streams if s.computed < len(s.tokens) and s.ready]
        streams = streams[: self._streams_that_fit(streams, seconds)]
        for stream in streams:
            if stream.computed == len(stream.blocks) * BLOCK_TOKENS:
                self._grow(stream)
        step, context_tokens = self.step, 0
        if step.preempted:
            streams = [stream for stream in streams if stream.streaming]
        for s in streams:
            step.rows.append(Row(s.id, s.tokens, s.prompt_tokens, s.computed, 1, s.blocks, s.draw))
            context_tokens += s.computed
            s.computed += 1
        step.sequences += streams
        step.work = self._next_step = step.work.with_decodes(len(streams), context_tokens)
        self.tokens_left -= len(streams)

    def add_prompts(
        self, prompts: Iterable[Sequence], seconds: float = math.inf, yielder: Yielder | None = None
    ) -> None:
        """Add chunks of `prompts` in order, admitting as needed, until one is left out."""
        if not self.is_full(seconds):
            for sequence in prompts:
                if not self.add_prompt(sequence, seconds, yielder) or self.is_full(seconds):
                    return

    def add_prompt(
        self, sequence: Sequence, seconds: float = math.inf, yielder: Yielder | None = None
    ) -> bool:
        """Add the longest chunk that fits. False means that those behind it should wait too."""
        if sequence in self.chunks or sequence.computed == sequence.length or not sequence.ready:
            return True
        has_room = self._longest_chunk(sequence, sequence.expected_start, 1, seconds) > 0
        # Nobody is admitted, or put out, for a step that has no room for the newcomer.
        if not sequence.blocks and not self._can_seat(sequence, yielder if has_room else None):
            return False
        if not has_room:
            self._note_full(seconds)
            return False
        if not sequence.blocks:
            self.seats.admit(sequence)
        self._add_chunk(sequence, seconds)
        return True

    def admit(self, sequence: Sequence, yielder: Yielder | None = None) -> bool:
        """Seat a waiting sequence without giving it a row."""
        if can_seat := self._can_seat(sequence, yielder):
            self.seats.admit(sequence)
        return can_seat

    def hold(self, limit: Limit) -> None:
        """Note what stopped the queue. A lack of seats or memory outranks a full step."""
        if self.step.held_by not in ("seats", "memory"):
            self.step.held_by = limit

    def _can_seat(self, sequence: Sequence, yielder: Yielder | None) -> bool:
        """Once one sequence is refused, so is everyone after it, or small ones could starve it."""
        while self._admitting and (obstacle := self.seats.obstacle(sequence)):
            if yielder and (victim := yielder()):
                self._preempt(victim)
            else:
                self.hold(obstacle)
                self._admitting = False
        return self._admitting

    def _add_chunk(self, sequence: Sequence, seconds: float) -> None:
        step = self.step
        if sequence.computed < sequence.cacheable_tokens and not self._share(sequence):
            return
        start, left = sequence.computed, sequence.length - sequence.computed
        count = max(1, self._longest_chunk(sequence, start, left, seconds))
        readout = sequence.draw if count == left else None
        s = sequence
        row = self.chunks[s] = Row(s.id, s.tokens, s.prompt_tokens, start, count, s.blocks, readout)
        row.prompt_logprobs = sequence.scoring
        step.rows.append(row)
        step.sequences.append(sequence)
        if is_decode(row):  # a preempted stream that found all the rest still cached
            step.work = step.work.with_decodes(1, start)
        else:
            step.work = step.work.with_chunk(start, count, sequence.scoring is not None)
        sequence.computed += count
        self.tokens_left -= count
        if count < left:
            self._note_full(seconds)
        elif sequence.request.max_tokens > 1 and not sequence.background:
            self._next_step = self._next_step.with_decodes(1, sequence.length)
            if self.cost.seconds(self._next_step.with_decodes(1, 0)) > self.next_step_seconds:
                self._note_full(math.inf)

    def _share(self, sequence: Sequence) -> bool:
        """Skip what others have computed. False if another row of this step is computing the
        very tokens that come next, which will be there for the taking in the step after."""
        blocks = self.seats.blocks
        blocks.catch_up(sequence)
        if copy := blocks.copy_shared_tail(sequence):
            self.step.copies.append(copy)
        elif key := blocks.next_key(sequence):
            if key in self._keys_in_progress:
                return False
            self._keys_in_progress.add(key)
        return True

    def _note_full(self, seconds: float) -> None:
        self.hold("policy" if self.tokens_left else "step_budget")
        if self.tokens_left:
            self._full_for_seconds = max(self._full_for_seconds, seconds)

    def _longest_chunk(self, sequence: Sequence, start: int, most: int, seconds: float) -> int:
        most = min(most, self.tokens_left)
        if most and seconds < math.inf:
            # An empty step takes a token however long that is: a target never stops progress.
            least = 0 if self.step.rows else 1
            scored = sequence.scoring is not None
            return max(least, self.cost.longest_chunk(self.step.work, start, most, seconds, scored))
        return most

    def _streams_that_fit(self, streams: list[Sequence], seconds: float) -> int:
        most = min(len(streams), self.tokens_left)
        if seconds < math.inf:
            work = self.step.work
            for index in range(most):
                work = work.with_decodes(1, streams[index].computed)
                if self.cost.seconds(work) > seconds and (index or self.step.rows):
                    return index
        return most

    def _grow(self, stream: Sequence) -> None:
        while stream.streaming and not self.seats.blocks.free_blocks:
            in_step = set(self.step.sequences)
            self._preempt(self._policy.victim(s for s in self.seats.running if s not in in_step))
        if stream.streaming:
            self.seats.blocks.grow(stream)

    def _preempt(self, sequence: Sequence) -> None:
        """Free a sequence's seat and blocks. It keeps its tokens, and recomputes them later."""
        if sequence.streaming:  # any other never left the policy's queue
            self._policy.enqueue(sequence)
        self.seats.leave(sequence)
        self.seats.wait(sequence)
        sequence.request.preemptions += 1
        self.step.preempted.append(sequence)
