"""A small model that guesses the large one's tokens. It has a cache of its own.

It reads a prompt only once drafts for it would pay, so it never delays a first token, and costs
nothing while the server is too busy for drafts.
"""

import logging
import math
import time
from dataclasses import dataclass, field, replace

from paceline.records import BLOCK_TOKENS, Draw, Row, Step
from paceline.runners import Runner
from paceline.scheduling import Sequence, Status, StepCost, Work
from paceline.scheduling.memory import CacheManager
from paceline.scheduling.speculation import MOST_DRAFT_TOKENS, Allowance, Draft, Guess
from paceline.scheduling.targets import TYPICAL_ANSWER_TOKENS

_CHUNK_TOKENS = 256
_USUAL_SAVING = 0.4  # of the time that an answer would take without drafts

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Follower:
    """The small model's place in a sequence. Its rows are committed once they prove to be real."""

    sequence: Sequence  # a twin that has the same tokens, but blocks in the small model's cache
    draw: Draw
    draft: Draft | None = None  # that its uncommitted rows were for
    tokens: list[int] = field(default_factory=list)  # that those rows computed
    row_ends: list[int] = field(default_factory=list)

    @property
    def reached(self) -> int:
        return self.sequence.computed + len(self.tokens)


class DraftModel:
    def __init__(
        self, runner: Runner, cost: StepCost, cache_tokens: int, context: int, vocab_size: int
    ) -> None:
        """`vocab_size` is the smaller of the two models', which may be padded differently."""
        self.runner = runner
        self.cost = cost
        self._failed = False
        self._context, self._vocab_size = context, vocab_size
        step_tokens = _CHUNK_TOKENS + MOST_DRAFT_TOKENS
        self._memory = CacheManager(runner.layout, cache_tokens // BLOCK_TOKENS, step_tokens)
        self._followers: dict[Sequence, _Follower] = {}

    def seconds(self, drafts: list[Draft]) -> float:
        context = sum(draft.row.start for draft in drafts)
        return self.cost.seconds(Work().with_decodes(len(drafts), context))

    def propose(
        self, drafts: list[Draft], allowance: Allowance
    ) -> tuple[list[Guess | None], float]:
        for preempted in [s for s in self._followers if s.status is not Status.DECODING]:
            self.forget(preempted)
        followers, rows, work = [], [], Work()
        for draft in drafts:
            follower = self._follower(draft, allowance)
            if follower and (row := self._row(follower, draft, work, allowance.seconds)):
                followers.append(follower)
                rows.append(row)
                work.add_row(row)
        if not rows:
            return [None] * len(drafts), 0.0
        self._memory.attach([follower.sequence for follower in followers], rows)
        began = time.perf_counter()
        try:
            result = self.runner.run(Step(rows))
        except Exception as error:  # a guess is never worth a request
            _log.error("The draft model failed, and will draft no more: %s", error, exc_info=error)
            self._failed = True
            return [None] * len(drafts), 0.0
        seconds = time.perf_counter() - began
        self.cost = self.cost.refined(work, seconds)
        for follower, row in zip(followers, rows, strict=True):
            follower.tokens += row.tokens[row.start : row.start + row.count]
            follower.row_ends.append(follower.reached)
        guesses = {
            id: Guess(token, math.exp(result.logprobs[id][0].chosen))
            for id, [token] in result.tokens.items()
            if token < self._vocab_size
        }
        return [guesses.get(draft.sequence.id) for draft in drafts], seconds

    def forget(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self._commit(follower)
            self._memory.release(follower.sequence)

    def _follower(self, draft: Draft, allowance: Allowance) -> _Follower | None:
        sequence = draft.sequence
        if self._failed or sequence.length + MOST_DRAFT_TOKENS > self._context:
            return None
        if follower := self._followers.get(sequence):
            if follower.draft is not draft:
                self._commit(follower)
            start = follower.sequence.computed
            return follower if self._pays_to_catch_up(sequence, start, allowance) else None
        twin = replace(sequence, blocks=[], window=None, states=None)
        start = self._memory.cached_tokens(twin)
        if not (self._pays_to_catch_up(sequence, start, allowance) and self._memory.fits(twin)):
            return None
        self._memory.allocate(twin)
        follower = self._followers[sequence] = _Follower(twin, self._draw(sequence))
        return follower

    def _pays_to_catch_up(self, sequence: Sequence, start: int, allowance: Allowance) -> bool:
        """An answer that has gone on for long is expected to go on for as long again."""
        to_come = max(TYPICAL_ANSWER_TOKENS, sequence.output_tokens)
        to_come = min(to_come, sequence.max_length - sequence.length)
        behind = self.cost.chunk_seconds(start, sequence.length - start)
        return behind < _USUAL_SAVING * to_come * allowance.token_seconds

    def _row(self, follower: _Follower, draft: Draft, work: Work, seconds: float) -> Row | None:
        """As far towards the draft's end as there is time for. Only a row that gets there draws."""
        sequence, start = follower.sequence, follower.reached
        if follower.draft is draft and start < sequence.length:
            return None  # it has had its chunk of this step
        tokens = [*sequence.tokens, *draft.tokens]
        left = len(tokens) - start
        count = self.cost.longest_chunk(work, start, min(left, _CHUNK_TOKENS), seconds)
        if max(tokens[start:]) >= self._vocab_size:
            return None
        if not count or not self._memory.grow(sequence, max(1, len(draft.tokens))):
            return None
        follower.draft, draw = draft, follower.draw if count == left else None
        return Row(sequence.id, tokens, len(sequence.prompt), start, count, sequence.blocks, draw)

    def _commit(self, follower: _Follower) -> None:
        """Keep the rows whose tokens all came true, and roll back the others."""
        sequence, start = follower.sequence, follower.sequence.computed
        for end in follower.row_ends:
            if (
                end < sequence.length
                and sequence.tokens[start:end] == follower.tokens[: end - start]
            ):
                sequence.computed = end
        self._memory.commit(sequence, start)
        follower.draft, follower.tokens, follower.row_ends = None, [], []

    def _draw(self, sequence: Sequence) -> Draw:
        """Its likeliest token, under the request's own penalties."""
        draw = sequence.request.draws[sequence.index]
        bias = {token: it for token, it in draw.logit_bias.items() if token < self._vocab_size}
        return replace(draw, temperature=0.0, logit_bias=bias, logprobs=0)
