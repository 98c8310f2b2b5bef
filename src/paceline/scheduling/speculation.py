"""Speculative decoding: which draft tokens are worth a place in a step.

A row that verifies drafts samples at each position as it would without them, and keeps the samples
as far as the drafts foretold them. So drafts change how long an answer takes, and nothing else.
"""

import math
from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from paceline.records import Row, StepResult
from paceline.scheduling.acceptance import Acceptance
from paceline.scheduling.request import Request, Sequence
from paceline.scheduling.scheduler import Scheduler
from paceline.scheduling.step import PlannedStep
from paceline.scheduling.targets import PLANNED_SHARE

MOST_DRAFT_TOKENS = 16
"""In a row. A longer draft saves little more, and may hold a recurrent state for each token."""


class Guess(NamedTuple):
    token: int
    confidence: float  # from 0 to 1; only its order matters, once some guesses have been seen


@dataclass(eq=False, slots=True)
class Draft:
    """A stream's draft for this step, while it grows."""

    sequence: Sequence
    row: Row
    acceptance: Acceptance
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all of them will be accepted
    guesses: list[tuple[int, "Proposer", Guess]] = field(default_factory=list)  # by offset


class Allowance(NamedTuple):
    """The time that a proposer may take."""

    seconds: float  # before the step would miss the gap
    token_seconds: float  # what a token costs without it


class Proposer(Protocol):
    """Guesses the token that follows a sequence and its draft so far."""

    def seconds(self, drafts: list[Draft]) -> float:
        """What one more guess for each of them would take. It is 0 if that is next to nothing."""

    def propose(
        self, drafts: list[Draft], allowance: Allowance
    ) -> tuple[abc.Sequence[Guess | None], float]:
        """A guess or None for each, and the seconds that they took."""

    def forget(self, sequence: Sequence) -> None: ...


Admit = abc.Callable[[Sequence, Row, int], bool]


class Speculator:
    """Give it the cheapest proposer first, and its `add_drafts` to `Scheduler.plan`."""

    def __init__(self, scheduler: Scheduler, proposers: abc.Sequence[Proposer]) -> None:
        self._scheduler = scheduler
        self._proposers = proposers
        self._usual = Acceptance()
        self._acceptance: dict[Sequence, Acceptance] = {}
        self._drafts: list[Draft] = []  # of the latest step

    def add_drafts(self, step: PlannedStep, admit: Admit = lambda *_: True) -> None:
        """Lengthen the drafts by a token each, for as long as that raises the tokens a second.

        `admit` has the last word on a token, since a grammar may forbid it.
        """
        self._drafts = []
        if step.work.prompt_tokens:  # any time that is spare is better spent on the prompt
            return
        budget = _Budget(self._scheduler, step)
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            if sequence not in self._acceptance:
                self._acceptance[sequence] = self._usual.for_sequence()
            self._drafts.append(Draft(sequence, row, self._acceptance[sequence]))
        growing, memory = self._drafts, self._scheduler.memory
        while growing := [draft for draft in growing if _may_grow(draft)]:
            best = self._best_guesses(growing, budget)
            growing = []
            for draft in sorted(best, key=lambda draft: -draft.chance * best[draft].confidence):
                token, chance = best[draft].token, draft.chance * best[draft].confidence
                if (
                    budget.pays_to_verify(draft, chance)
                    and memory.grow(draft.sequence, len(draft.tokens) + 1)
                    and admit(draft.sequence, draft.row, token)
                ):
                    budget.add(draft, chance)
                    draft.tokens.append(token)
                    draft.row.drafts, draft.chance = draft.tokens, chance
                    growing.append(draft)

    def learn(self, result: StepResult) -> None:
        """A guess is judged even if it was not sent, so drafts come back when they get better."""
        for draft in self._drafts:
            sampled = result.tokens[draft.sequence.id]
            for offset, proposer, guess in draft.guesses:
                if offset < len(sampled):
                    right = guess.token == sampled[offset]
                    draft.acceptance.add(proposer, guess.confidence, right)
        self._drafts = []

    def forget(self, request: Request) -> None:
        for sequence in request.sequences:
            if self._acceptance.pop(sequence, None):
                for proposer in self._proposers:
                    proposer.forget(sequence)

    def _best_guesses(self, drafts: list[Draft], budget: "_Budget") -> dict[Draft, Guess]:
        """Their confidence is the chance that experience gives them."""
        best: dict[Draft, Guess] = {}
        for proposer in self._proposers:
            asked = drafts
            if proposer.seconds(drafts):
                gains = {
                    draft: draft.chance * gain
                    for draft in drafts
                    if (gain := draft.acceptance.mean(proposer) - _confidence(best, draft)) > 0
                }
                asked = list(gains)
                if not (gains and budget.pays_to_ask(gains, proposer.seconds(asked))):
                    continue
            guesses, seconds = proposer.propose(asked, budget.allowance())
            budget.spend(seconds)
            for draft, guess in zip(asked, guesses, strict=True):
                if guess:
                    draft.guesses.append((len(draft.tokens), proposer, guess))
                    chance = draft.acceptance.chance(proposer, guess.confidence)
                    if chance > _confidence(best, draft):
                        best[draft] = Guess(guess.token, chance)
        return best


class _Budget:
    """A step's expected tokens and seconds. More work pays if it yields tokens faster than that."""

    def __init__(self, scheduler: Scheduler, step: PlannedStep) -> None:
        config, self._cost, self._step = scheduler.config, scheduler.cost, step
        unhurried = config.preset == "offline" and not config.gap
        planned = math.inf if unhurried else PLANNED_SHARE * scheduler.targets.gap
        self._most_seconds = min(planned, step.most_seconds)
        self._tokens = float(len(step.rows))
        self._run_seconds = self._cost.seconds(step.work)
        self._token_seconds = self._run_seconds / self._tokens

    def allowance(self) -> Allowance:
        spent = self._run_seconds + self._step.draft_seconds
        return Allowance(self._most_seconds - spent, self._token_seconds)

    def pays_to_ask(self, gains: dict[Draft, float], seconds: float) -> bool:
        verifying = sum(map(self._seconds_to_verify, gains))
        return self._pays(sum(gains.values()), seconds + verifying)

    def pays_to_verify(self, draft: Draft, chance: float) -> bool:
        return self._pays(chance, self._seconds_to_verify(draft))

    def spend(self, seconds: float) -> None:
        self._step.draft_seconds += seconds

    def add(self, draft: Draft, chance: float) -> None:
        step = self._step
        step.work, step.tokens_left = step.work.with_draft(_position(draft)), step.tokens_left - 1
        self._run_seconds = self._cost.seconds(step.work)
        self._tokens += chance

    def _seconds_to_verify(self, draft: Draft) -> float:
        return self._cost.seconds(self._step.work.with_draft(_position(draft))) - self._run_seconds

    def _pays(self, tokens: float, seconds: float) -> bool:
        spent = self._run_seconds + self._step.draft_seconds
        fits = self._step.tokens_left > 0 and spent + seconds <= self._most_seconds
        return fits and tokens * spent > seconds * self._tokens


def _confidence(best: dict[Draft, Guess], draft: Draft) -> float:
    return best[draft].confidence if draft in best else 0.0


def _position(draft: Draft) -> int:
    """Of its next token."""
    return draft.row.start + 1 + len(draft.tokens)


def _may_grow(draft: Draft) -> bool:
    """A sample follows the last draft token, and it too must fit in the answer."""
    fits = _position(draft) + 1 < draft.sequence.max_length
    return fits and len(draft.tokens) < MOST_DRAFT_TOKENS
