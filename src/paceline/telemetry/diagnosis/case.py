"""A run as the diagnosis sees it: who is judged, who missed, and what the step cost predicts."""

from functools import cached_property
from statistics import fmean

from paceline.records import BLOCK_TOKENS
from paceline.scheduling import StepCost, Work
from paceline.scheduling.memory import CacheManager
from paceline.telemetry.profile import cache_layout
from paceline.telemetry.run import Run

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
        each = fmean(self.cache_tokens_for(r.prompt_tokens + r.output_tokens) for r in self.served)
        return max(1, min(int(cache / (each or 1)), self.settings.get("max_num_seqs") or 1))

    @property
    def preempts_only_for_memory(self) -> bool:
        """With several users, `deadline` also takes a seat from one who has most of them."""
        return len({request.user for request in self.judged}) < 2 or self.policy != "deadline"

    @property
    def is_saturated(self) -> bool:
        return self.service.overloaded and (self.summary.busy_share or 1) > SATURATED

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
        prompt = round(fmean(r.prompt_tokens - r.cached_tokens for r in self.served))
        steps = fmean(max(1, request.output_tokens) for request in self.served)
        return self.cost.chunk_seconds(0, prompt) + steps * self.decode_seconds(batch) / batch

    def decode_seconds(self, streams: int) -> float:
        assert self.cost
        return self.cost.seconds(self.streams(streams))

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
