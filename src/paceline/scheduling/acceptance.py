"""How often guesses have been right: by who made them, and how sure they said that they were."""

_LEVELS = 12  # of confidence
_PRIOR_GUESSES = 6  # how many of its own it takes to outweigh what it was first told
_MEMORY = 0.98  # what is left of each guess when the next of its level is judged
# Left of everything when a sequence begins. A proposer that is no longer asked is not judged
# either, so only forgetting gives it another chance.
_MEMORY_BETWEEN_SEQUENCES = 0.9
_FIRST_MEAN = 0.7

_Key = tuple[object, int | None]  # a proposer, and a level or all of them


class Acceptance:
    """A sequence's own starts from what is usual, and that from the proposers' own word."""

    def __init__(self, usual: "Acceptance | None" = None) -> None:
        self._usual = usual
        self._counts: dict[_Key, tuple[float, float]] = {}  # right, and in all

    def for_sequence(self) -> "Acceptance":
        kept = _MEMORY_BETWEEN_SEQUENCES
        self._counts = {key: (kept * right, kept * n) for key, (right, n) in self._counts.items()}
        return Acceptance(self)

    def chance(self, proposer: object, confidence: float) -> float:
        return self._estimate((proposer, int(confidence * _LEVELS)), confidence)

    def mean(self, proposer: object) -> float:
        """The chance of a guess that is yet to be made."""
        return self._estimate((proposer, None), _FIRST_MEAN)

    def add(self, proposer: object, confidence: float, right: bool) -> None:
        for key in ((proposer, int(confidence * _LEVELS)), (proposer, None)):
            were_right, guesses = self._counts.get(key, (0.0, 0.0))
            self._counts[key] = _MEMORY * were_right + right, _MEMORY * guesses + 1
        if self._usual:
            self._usual.add(proposer, confidence, right)

    def _estimate(self, key: _Key, first: float) -> float:
        prior = self._usual._estimate(key, first) if self._usual else first
        right, guesses = self._counts.get(key, (0.0, 0.0))
        return (right + _PRIOR_GUESSES * prior) / (guesses + _PRIOR_GUESSES)
