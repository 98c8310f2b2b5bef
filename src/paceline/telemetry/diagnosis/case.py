"""A run as the diagnosis sees it: who is judged, who missed, and what the step cost predicts."""

import math
from functools import cached_property
from itertools import accumulate
from statistics import fmean
from typing import Literal

from paceline.records import BLOCK_TOKENS
from paceline.scheduling import StepCost, Work
from paceline.scheduling.memory import CacheManager
from paceline.telemetry.profile import cache_layout
from paceline.telemetry.run import RequestRecord, Run

SATURATED = 0.9  # the share of the time spent in steps


class Case:
    """Settings and cost are missing if a server does not tell them."""

    def __init__(self, run: Run) -> None:
        self.run, self.summary, self.settings, self.goal = run, run.summary, run.settings, run.goal
        self.has_budget = run.has_budget
        self.judged = self.goal.judged(run.requests)
        self.served = [request for request in self.judged if not request.failure]
        self.missed = [request for request in self.judged if not self.goal.admits(request)]
        self.tier = self.judged[0].service_tier if self.judged else "default"
        self.service = run.summary.tiers.get(self.tier, run.summary)
        self.holds = self.goal.holds(self.judged) and not self.service.overloaded
        self.cost = StepCost.from_terms(terms) if (terms := run.about.get("cost")) else None
        self.policy = self.settings.get("policy")
        self.replicas: int = self.settings.get("replicas") or 1
        self.step_tokens: int = self.settings.get("max_num_batched_tokens") or 0

    def cache_tokens_for(self, tokens: int) -> int:
        """What a sequence of this length takes of `--kv-cache-tokens`. A sliding window takes less
        than its length, and a recurrent state the same at any length."""
        return BLOCK_TOKENS * self._memory.most_blocks(tokens)

    @cached_property
    def mean_cache_tokens(self) -> int:
        each = [self.cache_tokens_for(r.prompt_tokens + r.output_tokens) for r in self.served]
        return BLOCK_TOKENS * math.ceil(fmean(each or [0]) / BLOCK_TOKENS)

    @cached_property
    def _memory(self) -> CacheManager:
        return CacheManager(cache_layout(self.run.about), None, self.step_tokens or 1)

    @property
    def seats(self) -> int:
        return self.settings.get("max_num_seqs") or self.largest_batch

    @cached_property
    def largest_batch(self) -> int:
        if self.summary.peak_running:
            return self.summary.peak_running
        cache = self.settings.get("kv_cache_tokens") or 0
        fit = cache // (self.mean_cache_tokens or 1)
        return max(1, min(fit, self.settings.get("max_num_seqs") or 1))

    @property
    def peak_demand(self) -> int:
        """The most requests that would have been open at once, had the queue had room for all."""
        usual, changes = self.summary.latency.mean or 0, list[tuple[float, int]]()
        for request in self.run.requests:
            end = request.arrival + usual if request.failure == "queue_full" else request.ended_at
            changes += [(request.arrival, 1), (end, -1)]
        return max(accumulate(change for _, change in sorted(changes)), default=0)

    @property
    def preempts_only_for_memory(self) -> bool:
        """With several users, `deadline` also takes a seat from one who has most of them."""
        return len({request.user for request in self.judged}) < 2 or self.policy != "deadline"

    @property
    def is_saturated(self) -> bool:
        busy = (self.summary.busy_share or 1) + self.share_lost_to("other_models")
        return self.service.overloaded and busy > SATURATED

    def share_lost_to(self, wait: Literal["other_models", "loading"]) -> float:
        """Of the time that the served requests took."""
        total = sum(request.latency or 0 for request in self.served)
        return sum(getattr(request, wait) for request in self.served) / total if total else 0.0

    @property
    def fills_its_batches(self) -> bool:
        """Whether even the largest batches would take all of the time to serve what was served."""
        if not (self.cost and self.served):
            return False
        each_second = self.summary.requests_per_second / self.replicas
        return each_second * self.seconds_each(self.largest_batch) > SATURATED

    def seconds_each(self, batch: int) -> float:
        """The server's time that a typical request takes, in batches of this size."""
        assert self.cost
        steps = fmean(max(1, r.output_tokens - r.accepted_tokens) for r in self.served)
        drafts = fmean(request.drafted_tokens for request in self.served) * self.cost.decode_token
        return self.mean_prompt_seconds + drafts + steps * self.decode_seconds(batch) / batch

    def least_seconds_each(self) -> float:
        """What no schedule could serve a typical request in less than."""
        cost = self.cost
        assert cost

        def answer_seconds(request: RequestRecord) -> float:
            steps = max(1, request.output_tokens - request.accepted_tokens)
            decoding = cost.decode_seconds(request.prompt_tokens + request.output_tokens // 2)
            accepted = request.accepted_tokens * cost.decode_token
            return steps * cost.step / self.seats + (steps - 1) * decoding + accepted

        return self.mean_prompt_seconds + fmean(map(answer_seconds, self.served))

    @cached_property
    def mean_prompt_seconds(self) -> float:
        return fmean(map(self.prompt_seconds, self.served))

    def prompt_seconds(self, request: RequestRecord) -> float:
        """What its prompt adds to steps. A question or a text does not attend to the others."""
        assert self.cost
        count, in_all = len(request.questions), sum(request.questions)
        common = request.prompt_tokens - in_all
        cached = min(common, request.cached_tokens)
        left = max(0, in_all - (request.cached_tokens - cached))
        each = self.cost.chunk_seconds(common, left // count) if count else 0.0
        return self.cost.chunk_seconds(cached, common - cached) + count * each

    def decode_seconds(self, streams: int) -> float:
        assert self.cost
        return self.cost.seconds(self.streams(streams))

    def pause_seconds(self, prompts: int) -> float:
        """The steps that read this many typical prompts, and do nothing else."""
        assert self.cost
        tokens = prompts * fmean(request.prompt_tokens for request in self.served)
        steps = math.ceil(tokens / (self.step_tokens or tokens or 1))
        reading = max(steps * self.cost.weight_read, prompts * self.mean_prompt_seconds)
        return steps * self.cost.overhead(0) + reading

    def streams(self, count: int) -> Work:
        context = fmean(r.prompt_tokens + r.output_tokens / 2 for r in self.served)
        return Work().with_decodes(count, round(count * context))

    @cached_property
    def cost_of_gap(self) -> float:
        """How much of its time a server with work queued spends beyond what full steps would, to
        keep a `--gap` that was given."""
        summary, busy = self.summary, self.summary.busy_share or 0
        if not (self.cost and self.settings.get("gap") and self.policy == "deadline"):
            return 0.0
        if self.service.bound_by != "policy" or busy < SATURATED or not self.served:
            return 0.0
        each_second = summary.requests_per_second / self.replicas
        present = round(each_second * (summary.latency.mean or 0))  # by Little's law
        return 1 - self.seconds_each(min(self.seats, max(1, present))) * each_second / busy
