"""The queue of waiting sequences. No operation takes longer as it grows."""

from collections import Counter, OrderedDict

from paceline.records import Limit
from paceline.scheduling.request import Sequence


class WaitingQueue(OrderedDict[Sequence, dict[Limit, int]]):
    """Preempted sequences first, and then in order of arrival. Change it by `add` and `remove`.

    It keeps one tally of the steps that were missed, so that a step need not visit everyone who
    missed it. A sequence's value is that tally from when it joined.
    """

    def __init__(self) -> None:
        super().__init__()
        self.by_user: dict[str | None, OrderedDict[Sequence, None]] = {}  # in the same order
        self.missed_steps: Counter[Limit] = Counter()

    def add(self, sequence: Sequence, first: bool = False) -> None:
        lane = self.by_user.setdefault(sequence.user, OrderedDict())
        self[sequence], lane[sequence] = dict(self.missed_steps), None
        if first:
            self.move_to_end(sequence, last=False)
            lane.move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        on_joining = self.pop(sequence)
        for limit, steps in self.missed_steps.items():
            if missed := steps - on_joining.get(limit, 0):
                sequence.request.account.missed_steps[limit] += missed
        lane = self.by_user[sequence.user]
        del lane[sequence]
        if not lane:
            del self.by_user[sequence.user]
