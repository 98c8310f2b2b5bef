"""Queues of sequences that have prompt work left. No operation takes longer as they grow."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from paceline.scheduling.request import Sequence


class Queue:
    """First come, first served."""

    def __init__(self) -> None:
        self._sequences: OrderedDict[Sequence, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence] = None
        if sequence.output_tokens:
            # Paused mid-answer: ahead of newcomers, or a busy server would never finish it.
            self._sequences.move_to_end(sequence, last=False)

    def discard(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence, None)


class FairQueue:
    """A `Queue` for each user, and the users take turns. Requests with no user share one."""

    def __init__(self) -> None:
        self._lanes: OrderedDict[str | None, Queue] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def __iter__(self) -> Iterator[Sequence]:
        """Each user's first sequence, then each one's second, and so on."""
        rests: deque[Iterator[Sequence]] = deque()
        for lane in self._lanes.values():
            rests.append(iter(lane))
            yield next(rests[-1])
        while rests:
            rest = rests.popleft()
            if sequence := next(rest, None):
                rests.append(rest)
                yield sequence

    def first(self) -> Sequence | None:
        return next(iter(next(iter(self._lanes.values())))) if self._lanes else None

    def add(self, sequence: Sequence) -> None:
        self._lanes.setdefault(sequence.request.user, Queue()).add(sequence)

    def discard(self, sequence: Sequence) -> None:
        user = sequence.request.user
        if (lane := self._lanes.get(user)) is None:
            return
        if next(iter(lane)) is sequence:
            self._lanes.move_to_end(user)
        lane.discard(sequence)
        if not lane:
            del self._lanes[user]
