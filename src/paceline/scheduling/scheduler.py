"""The scheduler. The engine, the simulator and the tests all drive this one class:

step = scheduler.plan(now)
result = runner.run(step)
ended = scheduler.commit(step, result, now)
"""

import itertools
import math
import sys
from collections import abc
from dataclasses import replace
from typing import Literal, NamedTuple

from paceline.config import SchedulerConfig
from paceline.errors import ContextExceeded, InvalidRequest
from paceline.records import (
    BLOCK_TOKENS,
    FULL_ATTENTION,
    CacheLayout,
    Limit,
    NoRoom,
    Row,
    StepResult,
)
from paceline.scheduling.cost import StepCost
from paceline.scheduling.memory import CacheManager
from paceline.scheduling.policies import POLICIES
from paceline.scheduling.queue import WaitingQueue
from paceline.scheduling.request import Outcome, Request, Sequence, Status
from paceline.scheduling.step import Plan, PlannedStep, State
from paceline.scheduling.targets import Targets

WAITING, PREFILLING, DECODING, FINISHED = Status


class Load(NamedTuple):
    """The scheduler's state in counts. `running` and `waiting` count sequences."""

    requests: int
    running: int
    waiting: int
    kv_tokens: int  # in the blocks that running sequences hold
    idle_cached_tokens: int  # in blocks that are free, but still hold a prefix
    kv_capacity_tokens: int | None


class Scheduler:
    """`commit`, `abort` and `fail` return the requests that ended; each is returned just once.

    Between `plan` and its `commit` or `fail`, nothing else may be called.
    """

    def __init__(
        self, config: SchedulerConfig, cost: StepCost, layout: CacheLayout = FULL_ATTENTION
    ) -> None:
        self.config = config
        self.cost = cost  # replaced after every step by a better estimate
        self.waiting = WaitingQueue()
        self.background = WaitingQueue()  # waiting too, under a policy that puts such work last
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.admits = True  # false while the model is being drained, to make room for another
        blocks = config.kv_cache_tokens // BLOCK_TOKENS if config.kv_cache_tokens else None
        self._blocks = blocks
        self._kv_capacity_tokens = blocks and blocks * BLOCK_TOKENS
        self.memory = CacheManager(layout, blocks, config.max_num_batched_tokens)
        in_cache = self.memory.longest_sequence()
        limits = [limit for limit in (config.max_model_len, in_cache) if limit is not None]
        self.max_length = min(limits, default=None)  # of a prompt plus its answer
        cache_binds = self.max_length == in_cache
        self.max_length_flag = "--kv-cache-tokens" if cache_binds else "--max-model-len"
        self._policy = POLICIES[config.policy](config)
        self._sequence_ids = itertools.count()
        self._requests = 0
        self._answered: list[Request] = []  # `static` holds these until its whole batch has ended
        self._busy_seconds = 0.0

    @property
    def targets(self) -> Targets:
        return Targets.in_force(self.config, self.cost)

    def load(self) -> Load:
        return Load(
            self._requests,
            len(self.running),
            len(self.waiting) + len(self.background),
            self.memory.pool.held_blocks * BLOCK_TOKENS,
            self.memory.pool.idle_blocks * BLOCK_TOKENS,
            self._kv_capacity_tokens,
        )

    def check(self, request: Request) -> None:
        """Refuse a request that could never run. This reads only settings, so any thread may."""
        prompt_tokens = request.longest_prompt_tokens
        if not prompt_tokens:
            raise InvalidRequest("the prompt is empty", "prompt")
        if not request.draws:
            raise InvalidRequest("n must be at least 1", "n")
        if request.max_tokens < 1:
            raise InvalidRequest("max_tokens must be at least 1", "max_tokens")
        answer_tokens = 0 if request.is_pooled else 1
        if self.max_length is not None and prompt_tokens + answer_tokens > self.max_length:
            raise ContextExceeded(
                f"the prompt has {prompt_tokens} tokens, and a prompt and its answer must fit in "
                f"{self.max_length} ({self.max_length_flag})",
                "prompt",
                prompt_tokens,
                self.max_length,
            )

    def add(self, request: Request) -> None:
        self.check(request)
        self._requests += 1
        prompts: list[abc.Sequence[int]] = [[*request.prompt, *end] for end in request.branches]
        prompts = prompts or [request.prompt]
        shortest, max_length = min(map(len, prompts)), self.max_length or sys.maxsize
        request.max_tokens = min(request.max_tokens, max(1, max_length - shortest))
        if len(request.draws) > 1 or request.branches:
            # Each sibling computes its last token itself, to get logits of its own to draw from.
            request.shared_tokens = min(len(request.prompt), shortest - 1)
        if not self.config.prefix_cache or self.memory.layout.is_empty:
            # Siblings still share, under a salt that is theirs alone.
            request.scope = replace(request.scope, salt=str(next(self._sequence_ids)))
            request.cacheable_tokens = 0
        background = request.background and self._policy.defers_background
        for index in range(len(request.draws)):
            id, prompt = (
                next(self._sequence_ids),
                prompts[index * len(prompts) // len(request.draws)],
            )
            limit = min(len(prompt) + request.max_tokens, max_length)
            sequence = Sequence(id, request, index, prompt, limit, background, request.arrival)
            request.sequences.append(sequence)
            # What the first has hashed of their common prompt need not be hashed for each.
            first = request.sequences[0]
            sequence.block_hashes = first.block_hashes[: request.shared_tokens // BLOCK_TOKENS]
            self._enqueue(sequence)

    def plan(
        self,
        now: float,
        add_drafts: abc.Callable[[PlannedStep], None] | None = None,
        most_seconds: float = math.inf,
    ) -> PlannedStep | None:
        """The next step, or None if there is nothing to run. See `speculation` for the drafts, and
        `sharing.turns` for `most_seconds`, which cuts all but streams short under any policy."""
        if not self._requests:
            return None
        step = PlannedStep([], planned_at=now, tokens_left=self.config.max_num_batched_tokens)
        step.most_seconds, step.held_by = most_seconds, None if self.admits else "loading"
        step.whole_rows = self.memory.layout.is_empty
        self._grow(step)
        plan = self._policy.plan(
            State(*self.admissible(), self.running, self.memory, self.cost, now)
        )
        if plan.admit:
            for sequence in plan.admit.sequences:
                if self._make_room(sequence, plan.admit.displaces, step):
                    self._admit(sequence)
        self._pack(step, plan)
        if plan.promote:
            self._promote(plan.promote, now)
        if not step.rows:
            return None
        self._note_who_was_left_out(step, plan)
        if add_drafts:
            add_drafts(step)
        self.memory.attach(step.sequences, step.rows)
        return step

    def commit(self, step: PlannedStep, result: StepResult, now: float) -> list[Request]:
        """Take in what a step produced."""
        seconds = now - step.planned_at
        self._busy_seconds += seconds
        self._policy.observe(step, self.cost, seconds)
        self.cost = self.cost.refined(step.work, seconds - step.draft_seconds)
        plain = self.memory.only_full_attention
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            account, decoding = sequence.request.account, sequence.status is DECODING
            account.add_step(step.planned_at, seconds, self._busy_seconds, decoding)
            sequence.computed = row.start + row.count
            if not decoding:
                _count_cached_tokens(sequence, row)
            if row.readout is not None:
                sequence.tokens += result.tokens[sequence.id]
            if row.drafts:
                step.accepted[sequence] = accepted = len(result.tokens[sequence.id]) - 1
                sequence.computed += accepted
                account.drafted_tokens += len(row.drafts)
                account.accepted_tokens += accepted
            end = sequence.computed
            if not (decoding and plain and end // BLOCK_TOKENS == row.start // BLOCK_TOKENS):
                self.memory.commit(sequence, row.start)
            if row.readout is None:
                continue
            sequence.status = DECODING
            if sequence.last_token_at is not None:
                gap = step.gaps[sequence] = now - sequence.last_token_at
                if gap > account.max_gap:
                    account.max_gap = gap
            elif account.first_token_at is None:
                account.first_token_at = now
                step.first_tokens.append(sequence.request)
            sequence.last_token_at = now
            if sequence.id in result.stopped or end + 1 >= sequence.max_length:
                sequence.finish_reason = "stop" if sequence.id in result.stopped else "length"
                self._remove(sequence)
                if all(sibling.finish_reason for sibling in reversed(sequence.request.sequences)):
                    self._answered.append(sequence.request)
        return self._release_answered(now)

    def abort(self, request: Request, now: float) -> list[Request]:
        """End a request wherever it is. Under `static` that can release the rest of its batch."""
        return self._withdraw([request], "aborted", now)

    def fail(self, step: PlannedStep, now: float) -> list[Request]:
        """End every request in a step that raised. Nothing that the step wrote is published."""
        self._busy_seconds += now - step.planned_at
        uncopied = {target for _, target in step.copies}  # their owners need not have had a row
        failed = [*step.sequences, *(s for s in self.running if uncopied.intersection(s.blocks))]
        return self._withdraw([sequence.request for sequence in failed], "failed", now)

    # Beside other models.

    def admissible(self) -> tuple[WaitingQueue, WaitingQueue]:
        """The two queues, as a policy may see them."""
        return (self.waiting, self.background) if self.admits else (WaitingQueue(), WaitingQueue())

    def sit_out(
        self, requests: abc.Iterable[Request], reason: Limit, start: float, end: float
    ) -> None:
        """The open `requests` had no step in this time, for "other_model" or for "loading"."""
        self._busy_seconds += end - start
        for request in requests:
            account, seconds = request.account, end - max(start, request.arrival)
            if seconds > 0 and reason == "loading":
                account.load_seconds += seconds
            elif seconds > 0:
                account.other_models_seconds += seconds
                account.missed_steps[reason] += 1

    def drop_cache(self) -> None:
        """The cache's memory is about to go. Whoever is running is preempted."""
        for sequence in list(self.running)[::-1]:
            self._preempt(sequence, PlannedStep([]))
        step_tokens = self.config.max_num_batched_tokens
        self.memory = CacheManager(self.memory.layout, self._blocks, step_tokens)
        for sequence in (*self.waiting, *self.background):
            sequence.computed = 0

    # Planning.

    def _grow(self, step: PlannedStep) -> None:
        """Give each sequence the blocks that its next row needs. If too few are free, preempt."""
        for sequence in self.memory.due_to_grow(self.running):
            while sequence.status is not WAITING and not self.memory.grow(sequence):
                self._preempt(self._policy.victim(self.running), step)

    def _pack(self, step: PlannedStep, plan: Plan) -> None:
        """Give rows to the sequences on offer, until the step runs out of tokens or of time."""
        being_computed: set[bytes] = set()
        for sequences, offered, displaces in plan.offers:
            cut = min(offered, step.most_seconds)
            for sequence in sequences:
                is_stream = sequence.status is DECODING and not sequence.background
                seconds = offered if is_stream else cut
                if sequence.status is WAITING:
                    # Nobody is admitted, or preempted, for a step with no time for the newcomer.
                    fits = step.tokens_that_fit(sequence, self.cost, seconds) > 0
                    if not self._make_room(sequence, displaces if fits else (), step):
                        continue
                    if not fits:
                        step.is_full = True
                        return
                    self._admit(sequence)
                if sequence.awaiting_mask:
                    step.left_out[sequence.request] = "grammar"
                    continue
                is_prompt = sequence.status is PREFILLING
                if is_prompt and not self.memory.skip_cached(sequence, step.copies, being_computed):
                    step.left_out[sequence.request] = "shared_prefix"
                    continue
                step.add(sequence, self.cost, seconds)
                if step.is_full:
                    return

    def _make_room(
        self, sequence: Sequence, displaces: abc.Sequence[Sequence], step: PlannedStep
    ) -> bool:
        """Whether there is a seat and memory for it, after preempting as few of `displaces` as it
        takes. Once one sequence is refused, so is everyone after it, or small ones could starve it.
        """
        if step.held_by or not (obstacle := self._obstacle(sequence)):
            return not step.held_by
        victims = [victim for victim in displaces if victim.status is not WAITING]
        if not (victims and self.memory.fits(sequence, without=victims)):
            step.held_by = obstacle
            if obstacle == "memory":
                needs, free = self.memory.most_blocks(sequence.length), self.memory.pool.free_blocks
                sizes = needs * BLOCK_TOKENS, int(free) * BLOCK_TOKENS
                step.no_room = NoRoom(sequence.request.id, *sizes, bool(sequence.tokens))
            return False
        while self._obstacle(sequence):
            self._preempt(victims.pop(0), step)
        return True

    def _obstacle(self, sequence: Sequence) -> Limit | None:
        if len(self.running) >= self.config.max_num_seqs:
            return "seats"
        return None if self.memory.fits(sequence) else "memory"

    def _note_who_was_left_out(self, step: PlannedStep, plan: Plan) -> None:
        limit: Literal["policy", "step_budget"] = "policy" if step.tokens_left else "step_budget"
        if not (self.waiting or self.background):
            step.held_by = None
        else:
            first = next(iter(self.waiting or self.background))
            if step.is_full and any(first in offer.sequences for offer in plan.offers):
                self._make_room(first, (), step)  # a full cache outranks a full step
            no_seat = len(self.running) >= self.config.max_num_seqs
            held_by = step.held_by or plan.held_by or (limit if step.is_full else "policy")
            step.held_by = "seats" if no_seat and self.admits else held_by
            self.waiting.missed_steps[step.held_by] += 1
            self.background.missed_steps[step.held_by] += 1
        if len(self.running) > len(step.rows):
            served = {sequence.request for sequence in step.sequences}
            absent = (s.request for s in self.running if s.request not in served)
            step.left_out = {request: step.left_out.get(request, limit) for request in absent}
            for request in step.left_out:
                request.account.missed_steps[limit] += 1

    # The moves between waiting, running and finished.

    def _enqueue(self, sequence: Sequence, first: bool = False) -> None:
        sequence.status, sequence.computed = WAITING, self.memory.cached_tokens(sequence)
        (self.background if sequence.background else self.waiting).add(sequence, first)

    def _admit(self, sequence: Sequence) -> None:
        self._remove(sequence)
        sequence.status, sequence.tokens = PREFILLING, sequence.tokens or list(sequence.prompt)
        self.memory.allocate(sequence)
        self.running[sequence] = None

    def _preempt(self, sequence: Sequence, step: PlannedStep) -> None:
        """It keeps its tokens and gives up its blocks. It returns ahead of newcomers, or a busy
        server would never finish it, and recomputes what the prefix cache has not kept."""
        self._remove(sequence)
        self._enqueue(sequence, first=True)
        sequence.request.account.preemptions += 1
        step.preempted.append(sequence)

    def _promote(self, sequence: Sequence, now: float) -> None:
        if sequence.status is WAITING:
            self.background.remove(sequence)
            self.waiting.add(sequence, first=bool(sequence.tokens))
        sequence.background, sequence.queued_at = False, now

    def _remove(self, sequence: Sequence) -> None:
        if sequence.status is WAITING:
            (self.background if sequence.background else self.waiting).remove(sequence)
        elif sequence.status is not FINISHED:
            del self.running[sequence]
            self.memory.release(sequence)
        sequence.status = FINISHED

    # Ending requests.

    def _release_answered(self, now: float) -> list[Request]:
        if not self._answered or (self._policy.ends_together and self.running):
            return []
        answered, self._answered = self._answered, []
        return [self._end(request, "finished", now) for request in answered]

    def _withdraw(self, requests: list[Request], outcome: Outcome, now: float) -> list[Request]:
        ended = []
        for request in requests:
            if request.outcome or not request.sequences:
                continue
            for sequence in request.sequences:
                self._remove(sequence)
            if request in self._answered:
                self._answered.remove(request)
            ended.append(self._end(request, outcome, now))
        return ended + self._release_answered(now)

    def _end(self, request: Request, outcome: Outcome, now: float) -> Request:
        self._requests -= 1
        request.outcome = outcome
        request.account.close(now, self._busy_seconds)
        return request


def _count_cached_tokens(sequence: Sequence, row: Row) -> None:
    request, end = sequence.request, row.start + row.count
    branch = sequence.index * len(request.branches) // len(request.draws)
    request.account.add_chunk(row.start, end, len(request.prompt), branch, row.prompt_tokens)
