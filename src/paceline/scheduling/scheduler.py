"""The scheduler. The engine, the simulator and the tests all drive this one class:

step = scheduler.plan(now)
result = runner.run(step)
ended = scheduler.commit(step, result, now)
"""

import itertools
import sys
from typing import Literal, NamedTuple

from paceline.config import SchedulerConfig
from paceline.errors import InvalidRequest
from paceline.records import BLOCK_TOKENS, Limit, Row, StepResult
from paceline.scheduling.batch import PlannedStep, StepBuilder
from paceline.scheduling.blocks import BlockPool
from paceline.scheduling.cost import StepCost
from paceline.scheduling.deadline import Deadline
from paceline.scheduling.policies import Continuous, Policy, Static, WaitingRatio
from paceline.scheduling.request import Request, Sequence
from paceline.scheduling.seats import Seats
from paceline.scheduling.targets import Targets


class Load(NamedTuple):
    """The scheduler's state in counts. `running` and `waiting` count sequences."""

    requests: int
    running: int
    waiting: int
    kv_tokens: int  # room that running sequences hold
    idle_cached_tokens: int  # room that is free, but still holds a prefix
    kv_capacity_tokens: int | None


class Scheduler:
    """`commit`, `abort` and `fail` return the requests that ended; each is returned just once."""

    def __init__(self, config: SchedulerConfig, cost: StepCost) -> None:
        self.config = config
        self.cost = cost  # replaced after every step by a better estimate
        self.targets = Targets.choose(config, cost)
        blocks = config.kv_cache_tokens and config.kv_cache_tokens // BLOCK_TOKENS
        self._kv_capacity_tokens = blocks and blocks * BLOCK_TOKENS
        limits = (config.max_model_len, self._kv_capacity_tokens)
        self.max_length = min(filter(None, limits), default=None)  # of a prompt plus its answer
        cache_binds = self.max_length == self._kv_capacity_tokens
        self.max_length_flag = "--kv-cache-tokens" if cache_binds else "--max-model-len"
        self._token_budget = config.max_num_batched_tokens
        self._blocks = BlockPool(blocks)
        self._seats = Seats(config.max_num_seqs, self._blocks)
        self._policy = _make_policy(config, self.targets)
        self._sequence_ids = itertools.count()
        self._requests = 0
        self._answered: list[Request] = []  # but not yet released
        self._steps = 0
        self._busy_seconds = 0.0
        self._last_step_ended_at = float("-inf")

    def check(self, request: Request) -> None:
        """Refuse a request that could never run. This reads only settings, so any thread may."""
        prompt_tokens = request.longest_prompt_tokens
        if not prompt_tokens:
            raise InvalidRequest("the prompt is empty", "prompt")
        if not request.draws:
            raise InvalidRequest("n must be at least 1", "n")
        if request.max_tokens < 1:
            raise InvalidRequest("max_tokens must be at least 1", "max_tokens")
        if self.max_length is not None and prompt_tokens >= self.max_length:
            raise InvalidRequest(
                f"the prompt has {prompt_tokens} tokens, and a prompt and its answer must fit in "
                f"{self.max_length} ({self.max_length_flag})",
                "prompt",
            )

    def add(self, request: Request) -> None:
        self.check(request)
        self._requests += 1
        if self.max_length is not None:
            shortest = len(request.prompt) + min(map(len, request.branches), default=0)
            request.max_tokens = min(request.max_tokens, self.max_length - shortest)
        self._make_sequences(request)
        for sequence in request.sequences:
            # What the first has hashed of their common prompt need not be hashed for each.
            sequence.keys = request.sequences[0].keys[: sequence.shared_tokens // BLOCK_TOKENS]
            self._seats.wait(sequence)
            self._policy.enqueue(sequence)

    def plan(self, now: float) -> PlannedStep | None:
        """The next step, or None if there is nothing to run. Its tokens now count as computed."""
        if not self._requests:
            return None
        batch = StepBuilder(self._seats, self._policy, self._token_budget, self.cost, now)
        self._policy.fill(batch)
        if not batch.step.rows:
            return None
        self._note_who_was_left_out(batch)
        return batch.step

    def commit(self, step: PlannedStep, result: StepResult, now: float) -> list[Request]:
        """Take in what a step produced."""
        started_at, seconds = self._close(step, now)
        self.cost = self.cost.refined(step.work, seconds)
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            if row.blocks is not sequence.blocks:
                continue  # it ended, or was preempted, while the step ran
            request = sequence.request
            if not sequence.streaming:
                self._commit_chunk(sequence, row, started_at, seconds)
            else:
                if request.last_step != self._steps:
                    request.decode_seconds += seconds
                if (row.start + 1) % BLOCK_TOKENS == 0:
                    self._blocks.publish(sequence, row.start, row.start + 1)
            request.last_step = self._steps
            if row.readout is None:
                continue
            if request.first_token_at is None:
                request.first_token_at = now
            sequence.tokens.append(result.tokens[sequence.id])
            if sequence.id in result.stopped:
                self._finish(sequence, "stop")
            elif len(sequence.tokens) >= sequence.max_length:
                self._finish(sequence, "length")
        return self._release_answered(now)

    def abort(self, request: Request, now: float) -> list[Request]:
        """End a request wherever it is. Under `static` that can release the rest of its batch."""
        return self._withdraw([request], "aborted", now)

    def fail(self, step: PlannedStep, now: float) -> list[Request]:
        """End every request in a step that raised. Nothing that the step wrote is published."""
        self._close(step, now)
        return self._withdraw([sequence.request for sequence in step.sequences], "failed", now)

    def load(self) -> Load:
        return Load(
            self._requests,
            len(self._seats.running),
            self._seats.waiting,
            self._blocks.held_blocks * BLOCK_TOKENS,
            self._blocks.idle_blocks * BLOCK_TOKENS,
            self._kv_capacity_tokens,
        )

    def _make_sequences(self, request: Request) -> None:
        draws = request.draws
        prompts = [request.prompt]
        if request.branches:
            prompts = [[*request.prompt, *branch] for branch in request.branches]
        draws_each = len(draws) // len(prompts)
        # Each sibling computes its last token itself, to get logits of its own to draw from.
        shared = min(len(request.prompt), *(len(prompt) - 1 for prompt in prompts))
        if len(draws) == 1 and not request.branches:
            shared = 0
        for index, draw in enumerate(draws):
            id, prompt = next(self._sequence_ids), prompts[index // draws_each]
            s = Sequence(id, request, index, prompt, draw, request.background, shared, len(prompt))
            s.max_length = min(len(prompt) + request.max_tokens, self.max_length or sys.maxsize)
            s.scoring = request.prompt_logprobs
            # The first of those that share a branch speaks for it.
            s.counted_to = len(prompt if index % draws_each else request.prompt)
            request.sequences.append(s)
        cacheable, salt = request.cacheable_tokens, b""
        if not self.config.prefix_cache:  # siblings still share, under keys that are theirs alone
            cacheable, salt = 0, (request.sequences[0].id + 1).to_bytes(16)
        for sequence in request.sequences:
            sequence.cacheable_tokens = sys.maxsize if cacheable is None else max(cacheable, shared)
            sequence.salt = salt

    def _note_who_was_left_out(self, batch: StepBuilder) -> None:
        step, seats = batch.step, self._seats
        if seats.waiting:
            no_seat = len(seats.running) >= seats.capacity
            step.held_by = "seats" if no_seat else step.held_by or "policy"
            seats.hold_queue(step.held_by)
        else:
            step.held_by = None
        if len(seats.running) > len(step.rows):
            limit: Limit = "policy" if batch.tokens_left else "step_budget"
            left_out = {sequence.request for sequence in seats.running}
            for request in left_out.difference([sequence.request for sequence in step.sequences]):
                request.missed_steps[limit] += 1

    def _close(self, step: PlannedStep, now: float) -> tuple[float, float]:
        """When the step started and how long it took. One planned early started after the last."""
        started_at = max(step.planned_at, self._last_step_ended_at)
        self._last_step_ended_at = now
        self._steps += 1
        self._busy_seconds += now - started_at
        return started_at, now - started_at

    def _commit_chunk(
        self, sequence: Sequence, row: Row, started_at: float, seconds: float
    ) -> None:
        request, end = sequence.request, row.start + row.count
        if request.started_at is None:
            request.started_at = started_at
            request.busy_seconds_at_start = self._busy_seconds - seconds
        if request.last_step != self._steps:
            request.prefill_seconds += seconds
        skipped_to = min(row.start, len(request.prompt))
        request.cached_tokens += max(0, skipped_to - request.prompt_reached)
        request.prompt_reached = max(request.prompt_reached, end)
        if sequence.counted_to < sequence.prompt_tokens:
            request.cached_tokens += max(0, row.start - sequence.counted_to)
            sequence.counted_to = max(sequence.counted_to, end)
        self._blocks.publish(sequence, row.start, end)
        if row.readout is not None:
            sequence.streaming, sequence.scoring = True, None
            self._policy.dequeue(sequence)

    def _finish(self, sequence: Sequence, reason: Literal["stop", "length"]) -> None:
        sequence.finish_reason = reason
        self._seats.leave(sequence)
        if all(sibling.finish_reason for sibling in sequence.request.sequences):
            self._answered.append(sequence.request)

    def _release_answered(self, now: float) -> list[Request]:
        if not self._answered or (self._policy.ends_together and self._seats.running):
            return []
        answered, self._answered = self._answered, []
        return [self._end(request, "finished", now) for request in answered]

    def _withdraw(
        self, requests: list[Request], outcome: Literal["aborted", "failed"], now: float
    ) -> list[Request]:
        ended = []
        for request in requests:
            if request.outcome or not request.sequences:
                continue
            for sequence in request.sequences:
                if not sequence.finish_reason:
                    self._policy.dequeue(sequence)
                    self._seats.leave(sequence)
            if request in self._answered:
                self._answered.remove(request)
            ended.append(self._end(request, outcome, now))
        return ended + self._release_answered(now)

    def _end(
        self, request: Request, outcome: Literal["finished", "aborted", "failed"], now: float
    ) -> Request:
        self._requests -= 1
        request.outcome, request.ended_at = outcome, now
        if request.started_at is not None:
            own_seconds = request.prefill_seconds + request.decode_seconds
            since_start = self._busy_seconds - request.busy_seconds_at_start
            request.paused_seconds = max(0.0, round(since_start - own_seconds, 7))
        return request


def _make_policy(config: SchedulerConfig, targets: Targets) -> Policy:
    if config.policy == "static":
        return Static()
    if config.policy == "continuous":
        return Continuous()
    if config.policy == "waiting-ratio":
        return WaitingRatio(config.waiting_served_ratio, config.max_waiting_tokens)
    offline = config.preset == "offline"
    return Deadline(
        targets, keep_gap=not offline or config.gap is not None, keep_steps_short=not offline
    )
