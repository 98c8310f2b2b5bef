"""Stands in for the proposers, whose real guesses depend on a text that a simulation lacks."""

from random import Random

from paceline.scheduling import Sequence
from paceline.scheduling.speculation import Allowance, Draft, Guess
from paceline.telemetry.drafting import Drafting


class SimulatedProposer:
    """A guess is the token that the simulator will sample, as often as `drafting` says."""

    def __init__(self, drafting: Drafting, random: Random) -> None:
        self._drafting, self._random = drafting, random

    def seconds(self, drafts: list[Draft]) -> float:
        return self._drafting.token_seconds

    def propose(
        self, drafts: list[Draft], allowance: Allowance
    ) -> tuple[list[Guess | None], float]:
        return list(map(self._guess, drafts)), self._drafting.token_seconds

    def forget(self, sequence: Sequence) -> None:
        """It keeps nothing."""

    def _guess(self, draft: Draft) -> Guess | None:
        if not draft.tokens and self._random.random() >= self._drafting.coverage:
            return None
        # A simulated answer repeats one token, which is below zero.
        right = self._random.random() < self._drafting.acceptance
        return Guess(draft.sequence.tokens[-1] if right else 0, self._drafting.acceptance)
