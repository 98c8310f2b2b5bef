"""The classic ways to form a batch. A policy only decides; `StepBuilder` keeps the books."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from paceline.scheduling.batch import StepBuilder
from paceline.scheduling.blocks import blocks_for
from paceline.scheduling.queues import Queue
from paceline.scheduling.request import Sequence

MOST_RESERVED_TOKENS = 1024
"""Of an answer, under `WaitingRatio`. A request with no limit would claim the whole context."""


class Policy(ABC):
    """Keeps the sequences that have prompt work left, seated or not, and fills each step."""

    ends_together = False  # whether finished requests are held back until nobody is running

    def __init__(self) -> None:
        self._queue = Queue()

    def enqueue(self, sequence: Sequence) -> None:
        """A sequence has arrived, or a stream has been preempted."""
        self._queue.add(sequence)

    def dequeue(self, sequence: Sequence) -> None:
        """A sequence has become a stream, or has ended."""
        self._queue.discard(sequence)

    def victim(self, running: Iterable[Sequence]) -> Sequence:
        """Who is preempted when the cache is full: the newest, so the oldest always advances."""
        return max(running, key=lambda sequence: sequence.id)

    @abstractmethod
    def fill(self, batch: StepBuilder) -> None: ...


class Continuous(Policy):
    """Every stream gets a token, and prompts share what is left of the step in arrival order."""

    def fill(self, batch: StepBuilder) -> None:
        batch.add_streams(batch.streams())
        if self._queue:
            batch.add_prompts(batch.seated_prompts())
            batch.add_prompts(self._queue)


class Static(Policy):
    """Takes those who have arrived, and admits nobody else until all of them have finished."""

    ends_together = True

    def fill(self, batch: StepBuilder) -> None:
        if not batch.seats.running:
            for sequence in self._queue:
                if not batch.admit(sequence):
                    break
        batch.add_streams(batch.streams())
        batch.add_prompts(batch.seated_prompts())


class WaitingRatio(Policy):
    """A step is all prefill or all decode, so admitting anyone pauses every stream.

    It admits when enough are waiting to be worth the pause, or when they have waited long enough.
    """

    def __init__(self, ratio: float, most_decode_steps: int) -> None:
        super().__init__()
        self._ratio = ratio
        self._most_decode_steps = most_decode_steps
        self._decode_steps = 0  # since the last admission
        self._reserved_blocks: dict[Sequence, int] = {}

    def fill(self, batch: StepBuilder) -> None:
        if batch.seats.waiting and not batch.seated_prompts() and self._is_due(batch):
            self._admit(batch)
        if prompts := batch.seated_prompts():
            batch.add_prompts(prompts)
        else:
            batch.add_streams(batch.streams())
            self._decode_steps += 1

    def victim(self, running: Iterable[Sequence]) -> Sequence:
        """The cache can only be full because some answer has outgrown its reservation."""
        return max(running, key=lambda s: (blocks_for(s.length) > self._reserved_blocks[s], s.id))

    def _is_due(self, batch: StepBuilder) -> bool:
        waiting, running = batch.seats.waiting, len(batch.seats.running)
        # Dividing keeps 3 of 30 equal to a ratio of 0.1, which multiplying would not.
        enough_wait = not running or waiting / running >= self._ratio
        return enough_wait or self._decode_steps >= self._most_decode_steps

    def _admit(self, batch: StepBuilder) -> None:
        seats = batch.seats
        if len(seats.running) >= seats.capacity:
            return
        reserved = self._reserved_blocks = {s: self._reserved_blocks[s] for s in seats.running}
        room = seats.blocks.capacity - sum(max(n, len(s.blocks)) for s, n in reserved.items())
        for sequence in self._queue:
            answer = min(sequence.max_length - sequence.length, MOST_RESERVED_TOKENS)
            needed = blocks_for(sequence.length + answer)
            if needed > room and len(seats.running) < seats.capacity:
                batch.hold("memory")
                return
            if not batch.admit(sequence):
                return
            room -= needed
            reserved[sequence] = needed
            self._decode_steps = 0
