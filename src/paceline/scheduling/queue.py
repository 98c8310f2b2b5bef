"""The queue of waiting sequences. No operation takes longer as it grows."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from paceline.records import Limit
from paceline.scheduling.request import Sequence


class WaitingQueue:
    """Preempted sequences first, and then in order of arrival."""

    def __init__(self) -> None:
        self.by_user: dict[str | None, OrderedDict[Sequence, None]] = {}  # in the same order
        # One tally for the whole queue, so that a step need not visit those who missed it. Each
        # sequence keeps a copy from when it joined, and takes the difference when it leaves.
        self.missed_steps: Counter[Limit] = Counter()
        self._sequences: OrderedDict[Sequence, dict[Limit, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def add(self, sequence: Sequence, first: bool = False) -> None:
        lane = self.by_user.setdefault(sequence.user, OrderedDict())
        self._sequences[sequence], lane[sequence] = dict(self.missed_steps), None
        if first:
            self._sequences.move_to_end(sequence, last=False)
            lane.move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        on_joining = self._sequences.pop(sequence)
        for limit, steps in self.missed_steps.items():
            if missed := steps - on_joining.get(limit, 0):
                sequence.request.account.missed_steps[limit] += missed
        lane = self.by_user[sequence.user]
        del lane[sequence]
        if not lane:
            del self.by_user[sequence.user]
