"""What passes between the scheduler and a policy, and the step that comes of it."""

import math
from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.records import Absence, Limit, NoRoom, Row, Step
from paceline.scheduling.cost import StepCost
from paceline.scheduling.memory import CacheManager
from paceline.scheduling.queue import WaitingQueue
from paceline.scheduling.request import Request, Sequence, Status
from paceline.scheduling.work import Work


class State(NamedTuple):
    """The scheduler as a policy sees it. A policy only reads it."""

    waiting: WaitingQueue
    background: WaitingQueue
    running: abc.Collection[Sequence]
    memory: CacheManager
    cost: StepCost
    now: float


class Offer(NamedTuple):
    """Sequences that may each have a row, in this order, until the step would take `seconds`."""

    sequences: list[Sequence]
    seconds: float = math.inf
    displaces: abc.Sequence[Sequence] = ()  # who is preempted, first to last, to admit one of them


@dataclass(slots=True)
class Plan:
    """A policy's answer. The scheduler takes up the offers in order, until the step is full."""

    offers: list[Offer]
    admit: Offer | None = None  # admitted before any offer is taken up, even if they get no row
    promote: Sequence | None = None  # a background sequence that is to yield no longer
    held_by: Limit | None = None  # why the queue is not offered more, if it is for a limit


@dataclass(slots=True)
class PlannedStep(Step):
    """A step, and what the scheduler knows about it that a runner need not."""

    planned_at: float = 0.0
    tokens_left: int = 0  # of the step budget
    most_seconds: float = math.inf  # that other models can spare; streams may take more
    whole_rows: bool = False  # whether a sequence must be computed at once, or not at all
    sequences: list[Sequence] = field(default_factory=list)  # one for each row
    preempted: list[Sequence] = field(default_factory=list)  # to free seats or blocks for this step
    work: Work = field(default_factory=Work)
    is_full: bool = False  # whether something on offer was left out for lack of tokens or time
    held_by: Limit | None = None  # why the queue, if there is one, was not let in
    no_room: NoRoom | None = None  # if that is for lack of memory
    left_out: dict[Request, Absence] = field(default_factory=dict)  # with a seat, but no row
    draft_seconds: float = 0.0  # that proposers took, which are no part of `work`
    # `commit` fills these in, for each sequence that got a token.
    accepted: dict[Sequence, int] = field(default_factory=dict)  # of its drafts, if it had any
    gaps: dict[Sequence, float] = field(default_factory=dict)  # since its token before
    first_tokens: list[Request] = field(default_factory=list)

    def tokens_that_fit(self, sequence: Sequence, cost: StepCost, seconds: float) -> int:
        """How many of the sequence's tokens can join, if the step is to take at most `seconds`."""
        start = sequence.expected_start if sequence.status is Status.WAITING else sequence.computed
        count = min(sequence.length - start, self.tokens_left)
        if count and seconds != math.inf:
            scored = sequence.status is Status.DECODING or sequence.prompt_logprobs is not None
            count = cost.longest_chunk(self.work, start, count, seconds, scored)
        least = sequence.length if self.whole_rows else 1
        # An empty step takes the least however long that is: a limit never stops progress.
        return count if count >= least else 0 if self.rows else least

    def add(self, sequence: Sequence, cost: StepCost, seconds: float) -> None:
        """Give a running sequence a row of as many tokens as fit."""
        s, request, left = sequence, sequence.request, len(sequence.tokens) - sequence.computed
        if seconds == math.inf and left <= self.tokens_left:
            count = left
        else:
            count = self.tokens_that_fit(s, cost, seconds)
            self.is_full = count < left
        if count:
            draw = request.draws[s.index] if count == left else None
            row = Row(s.id, s.tokens, len(s.prompt), s.computed, count, s.blocks, draw)
            if s.last_token_at is None:
                row.prompt_logprobs = s.prompt_logprobs
            self.rows.append(row)
            self.sequences.append(s)
            self.work.add_row(row)
            self.tokens_left = max(0, self.tokens_left - count)
