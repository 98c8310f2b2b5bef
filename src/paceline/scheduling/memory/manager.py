"""One interface to every kind of memory that a model keeps. It knows no type of layer."""

from bisect import bisect_right
from collections import abc

from paceline.records import BLOCK_TOKENS, FULL_ATTENTION, CacheLayout, Row
from paceline.scheduling.memory.attention import FullAttention, SlidingWindow
from paceline.scheduling.memory.hashes import block_hash, reusable_blocks, tail_hash
from paceline.scheduling.memory.kind import Kind
from paceline.scheduling.memory.pool import BlockPool
from paceline.scheduling.memory.recurrent import RecurrentState
from paceline.scheduling.request import Sequence

_ANY_LENGTH = 2**31


class CacheManager:
    def __init__(self, layout: CacheLayout, blocks: int | None, step_tokens: int) -> None:
        self.layout = layout
        self.pool = pool = BlockPool(blocks)
        self._kinds: list[Kind] = []
        if layout.full_attention:
            self._kinds.append(FullAttention(pool))
        if layout.window_blocks:
            self._kinds.append(SlidingWindow(pool, layout, step_tokens))
        if layout.state_blocks:
            self._kinds.append(RecurrentState(pool, layout))
        # Then a sequence's memory changes only where a block begins or ends.
        self.only_full_attention = layout == FULL_ATTENTION

    def most_blocks(self, tokens: int) -> int:
        """What a sequence needs at any one time, until it has this many tokens."""
        return sum([kind.most_blocks(tokens) for kind in self._kinds])

    def longest_sequence(self) -> int | None:
        """That the whole cache could hold, or None if any fits."""
        if self.most_blocks(_ANY_LENGTH) <= self.pool.capacity:
            return None
        return bisect_right(range(1, _ANY_LENGTH), self.pool.capacity, key=self.most_blocks)

    def held(self, sequence: Sequence) -> abc.Sequence[int]:
        """A running sequence's blocks."""
        if self.only_full_attention:
            return sequence.blocks
        return [block for kind in self._kinds for block in kind.held(sequence)]

    def cached_tokens(self, sequence: Sequence) -> int:
        return BLOCK_TOKENS * self._longest_hit(sequence)

    def fits(self, sequence: Sequence, without: abc.Iterable[Sequence] = ()) -> bool:
        """Whether a sequence could be allocated, once those `without` have been released."""
        if self.most_blocks(sequence.length) <= self.pool.free_blocks:
            return True
        hit = self._longest_hit(sequence)
        needs = [kind.needs(sequence, hit) for kind in self._kinds]
        return self.pool.could_supply(
            sum(blank for _, blank in needs),
            [block for cached, _ in needs for block in cached],
            (block for other in without for block in self.held(other)),
        )

    def allocate(self, sequence: Sequence) -> None:
        """Give a sequence that `fits` its cached blocks, and blank ones for the rest."""
        hit = self._longest_hit(sequence)
        needs = [kind.needs(sequence, hit) for kind in self._kinds]
        for cached, _ in needs:  # all of them first, or taking a blank one could evict them
            self.pool.hold(cached)
        sequence.computed = BLOCK_TOKENS * hit
        for kind, (cached, blank) in zip(self._kinds, needs, strict=True):
            kind.assign(sequence, cached, self.pool.take(blank))
        most = reusable_blocks(sequence)
        seen = max([kind.longest_hit(sequence, hit, most) for kind in self._kinds], default=0)
        sequence.parts_at = BLOCK_TOKENS * seen

    def release(self, sequence: Sequence) -> None:
        self.pool.drop(reversed(self.held(sequence)))
        # Replaced and not cleared, since the latest step's row still has them.
        sequence.blocks, sequence.window, sequence.states = [], None, None

    def due_to_grow(self, running: abc.Collection[Sequence]) -> list[Sequence]:
        if self.only_full_attention:
            return [s for s in running if s.computed == len(s.blocks) * BLOCK_TOKENS]
        return list(running)

    def grow(self, sequence: Sequence, drafts: int = 0) -> bool:
        """Give a running sequence what its next row needs, if that much is free."""
        missing = [kind.missing(sequence, sequence.length + drafts) for kind in self._kinds]
        if sum(missing) > self.pool.free_blocks:
            return False
        for kind, count in zip(self._kinds, missing, strict=True):
            kind.extend(sequence, self.pool.take(count))
        return True

    def skip_cached(
        self, sequence: Sequence, copies: list[tuple[int, int]], being_computed: set[bytes]
    ) -> bool:
        """Move a prompt past whatever others have published since it last ran.

        False if it should sit this step out, because another row is computing the very tokens that
        come next. `being_computed` has their hashes, and `copies` is the step's list.
        """
        index = sequence.computed // BLOCK_TOKENS
        if (
            self._longest_hit(sequence, known=index) > index
            and self._longest_hit(sequence) > index  # the start may have been evicted
            and self.fits(sequence, without=[sequence])
        ):
            self.release(sequence)
            self.allocate(sequence)
            index = sequence.computed // BLOCK_TOKENS
        shared = sequence.request.shared_tokens
        in_tail = index == shared // BLOCK_TOKENS and sequence.computed < shared
        if in_tail and self.only_full_attention and sequence.prompt_logprobs is None:
            # Siblings part ways inside this block, so each needs a copy of its own.
            next_hash = tail_hash(sequence)
            if (tail := self.pool.find(next_hash)) is not None:
                copies.append((tail, sequence.blocks[index]))
                sequence.computed = shared
                return True
        else:
            index = max([kind.next_hit(sequence) for kind in self._kinds], default=1) - 1
            if index >= reusable_blocks(sequence):
                return True
            next_hash = block_hash(sequence, index)
        is_first = next_hash not in being_computed
        being_computed.add(next_hash)
        return is_first

    def attach(self, sequences: list[Sequence], rows: list[Row]) -> None:
        """Tell rows where their memory is, once their tokens and drafts are settled."""
        if not self.only_full_attention:
            for sequence, row in zip(sequences, rows, strict=True):
                for kind in self._kinds:
                    kind.attach(sequence, row)

    def commit(self, sequence: Sequence, start: int) -> None:
        """Offer others what lies from `start` up to `computed`, and roll back any drafts after."""
        for kind in self._kinds:
            kind.commit(sequence, start)
        shared = sequence.request.shared_tokens
        if (
            start < shared <= sequence.computed
            and shared % BLOCK_TOKENS
            and self.only_full_attention
        ):
            self.pool.publish(sequence.blocks[shared // BLOCK_TOKENS], tail_hash(sequence))

    def _longest_hit(self, sequence: Sequence, known: int = 0) -> int:
        """Each kind cuts it back to where it could go on, until all agree."""
        hit = reusable_blocks(sequence)
        while self._kinds:
            hits = [hit := kind.longest_hit(sequence, known, hit) for kind in self._kinds]
            if hits[0] == hit:
                return hit
        return 0
