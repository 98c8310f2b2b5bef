"""Who is running and who is waiting, and the moves between the two."""

from collections import Counter

from paceline.records import Limit
from paceline.scheduling.blocks import BlockPool
from paceline.scheduling.request import Sequence


class Seats:
    """A running sequence has a seat, and blocks for all its tokens. A waiting one has neither."""

    def __init__(self, capacity: int, blocks: BlockPool) -> None:
        self.capacity = capacity
        self.blocks = blocks
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.waiting = 0
        # One tally for the whole queue, so that a step need not visit those who missed it. Each
        # sequence notes the tally when it joins, and takes the difference when it leaves.
        self._held_steps: Counter[Limit] = Counter()

    def obstacle(self, sequence: Sequence) -> Limit | None:
        """What stands between a waiting sequence and a seat."""
        if len(self.running) >= self.capacity:
            return "seats"
        return None if self.blocks.fits(sequence) else "memory"

    def wait(self, sequence: Sequence) -> None:
        self.waiting += 1
        sequence.queued_at = dict(self._held_steps)
        sequence.cached_on_arrival = self.blocks.cached_tokens(sequence)

    def hold_queue(self, limit: Limit) -> None:
        """Note that `limit` has kept everyone who is waiting out of one more step."""
        self._held_steps[limit] += 1

    def admit(self, sequence: Sequence) -> None:
        self.leave(sequence)
        sequence.tokens = sequence.tokens or list(sequence.prompt)
        self.blocks.allocate(sequence)
        self.running[sequence] = None

    def leave(self, sequence: Sequence) -> None:
        """Take a sequence out of its seat, or out of the queue."""
        if sequence.blocks:
            del self.running[sequence]
            self.blocks.release(sequence)
            sequence.streaming = False
            return
        self.waiting -= 1
        for limit, steps in self._held_steps.items():
            if missed := steps - sequence.queued_at.get(limit, 0):
                sequence.request.missed_steps[limit] += missed
