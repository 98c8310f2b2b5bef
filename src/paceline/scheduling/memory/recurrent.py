"""A recurrent state: one size however long the sequence is, and no way back to an earlier token.

So a prefix can be reused only where a copy of the state was kept, a *snapshot*, and a row that
verifies drafts keeps the state after each of them. A state is as large as thousands of tokens' keys
and values, so snapshots are taken only where another prompt is likely to go on.
"""

from collections.abc import Iterator

from paceline.records import BLOCK_TOKENS, CacheLayout, Recurrence, Row
from paceline.scheduling.memory.hashes import block_hash, cacheable
from paceline.scheduling.memory.kind import Kind
from paceline.scheduling.memory.pool import BlockPool
from paceline.scheduling.request import Sequence, States

ROLLING_TOKENS = 64
"""A sequence also keeps a snapshot at the latest multiple of this, and only the latest. That one
serves its own return after a preemption, and a next turn that repeats the whole answer."""

# A template may end a prompt with tokens that it leaves out of the next turn's, such as `<think>`.
_UNSURE_TOKENS = 8


class RecurrentState(Kind):
    def __init__(self, pool: BlockPool, layout: CacheLayout) -> None:
        super().__init__(pool)
        self._size = layout.state_blocks

    def most_blocks(self, tokens: int) -> int:
        return 2 * self._size  # its own, and the snapshot that it starts from

    def longest_hit(self, sequence: Sequence, known: int, most: int) -> int:
        for hit in range(most, known, -1):
            if all(self.pool.find(key) is not None for key in self._keys(sequence, hit)):
                return hit
        return known

    def next_hit(self, sequence: Sequence) -> int:
        rolling = sequence.computed - sequence.computed % ROLLING_TOKENS + ROLLING_TOKENS
        ahead = [tokens for tokens in _landmarks(sequence) if tokens > sequence.computed]
        return min([rolling, *ahead]) // BLOCK_TOKENS

    def needs(self, sequence: Sequence, hit: int) -> tuple[list[int], int]:
        return self.pool.published(self._keys(sequence, hit)) if hit else [], self._size

    def assign(self, sequence: Sequence, cached: list[int], blank: list[int]) -> None:
        sequence.states = States({sequence.computed: cached}, [blank])

    def held(self, sequence: Sequence) -> list[int]:
        states = _states(sequence)
        return [block for blocks in (*states.at.values(), *states.blank) for block in blocks]

    def missing(self, sequence: Sequence, tokens: int) -> int:
        """A state for the newest token and for each draft, of which one may replace its own."""
        states, drafts = _states(sequence), tokens - sequence.length
        return self._size * max(0, drafts + (not states.owned) - len(states.blank))

    def extend(self, sequence: Sequence, blank: list[int]) -> None:
        size = self._size
        _states(sequence).blank += [blank[at : at + size] for at in range(0, len(blank), size)]

    def attach(self, sequence: Sequence, row: Row) -> None:
        states, end = _states(sequence), row.start + row.count
        source, last = states.at[row.start], end + len(row.drafts)
        targets = {}
        if (
            states.owned and end <= sequence.length
        ):  # else it looks ahead, and may have to come back
            targets[last] = states.at.pop(row.start)
        for tokens in range(end, last + 1):
            targets[tokens] = targets.get(tokens) or states.blank.pop()
        for tokens in self._snapshots(sequence, row.start, min(end, sequence.length)):
            if tokens < end and self.pool.free_blocks >= self._size:
                targets[tokens] = self.pool.take(self._size)
        states.at |= targets
        row.recurrence = Recurrence(source, sorted(targets.items()))

    def commit(self, sequence: Sequence, start: int) -> None:
        states, end = _states(sequence), sequence.computed
        states.owned |= end > start
        for tokens in self._snapshots(sequence, start, end):
            if tokens == end:  # it cannot go on writing to what it publishes
                if not states.blank and self.pool.free_blocks < self._size:
                    continue
                states.owned = False
            if tokens in states.at:
                self._publish(sequence, tokens)
        current = states.at.pop(end)
        self.pool.drop(self.held(sequence))
        states.at, states.blank = (
            {end: current},
            [] if states.owned else [self.pool.take(self._size)],
        )

    def _snapshots(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """After how many tokens to keep one, of those after `start` and up to `end`."""
        wanted = {end - end % ROLLING_TOKENS, *_landmarks(sequence)}
        return sorted(tokens for tokens in wanted if start < tokens <= cacheable(sequence, end))

    def _publish(self, sequence: Sequence, tokens: int) -> None:
        states, keys = _states(sequence), list(self._keys(sequence, tokens // BLOCK_TOKENS))
        if tokens not in _landmarks(sequence):
            if states.rolling:
                for key in self._keys(sequence, states.rolling // BLOCK_TOKENS):
                    self.pool.forget(key)
            # One that is there already is somebody else's to forget.
            states.rolling = tokens if self.pool.find(keys[0]) is None else 0
        for block, key in zip(states.at[tokens], keys, strict=True):
            self.pool.publish(block, key)

    def _keys(self, sequence: Sequence, hit: int) -> Iterator[tuple[bytes, str, int]]:
        tokens = block_hash(sequence, hit - 1)
        return ((tokens, "state", part) for part in range(self._size))


def _landmarks(sequence: Sequence) -> list[int]:
    """Where the system prompt ends, where siblings or an earlier prompt part from this one, and
    where a conversation's next turn will."""
    request, turn = sequence.request, len(sequence.prompt) - _UNSURE_TOKENS
    ends = (request.scope.system_tokens, request.shared_tokens, sequence.parts_at, turn)
    return [tokens - tokens % BLOCK_TOKENS for tokens in ends]


def _states(sequence: Sequence) -> States:
    assert sequence.states
    return sequence.states
