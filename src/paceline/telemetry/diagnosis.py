"""Says what bound a run, who paid, and which one setting to change.

The scheduler notes what kept each request out of steps. That alone can mislead: when compute is
used up, the queue stands at whichever limit comes first, and raising that limit only moves it. So a
limit is blamed only if the step cost says that lifting it would get more done, or if the server has
time to spare.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.records import BLOCK_TOKENS
from paceline.scheduling import StepCost, Work
from paceline.scheduling.targets import PLANNED_SHARE
from paceline.telemetry.run import Budget, Cause, Diagnosis, RequestRecord, Service, Summary
from paceline.telemetry.words import figure, flag, percent, seconds, target

_NOTABLE = 0.1  # a share of requests, or of their time, that is worth a word
_WORTHWHILE_GAIN = 1.1  # in work done a second
_SATURATED = 0.9  # the share of the time spent in steps
_PLANNED_LOAD = 0.8  # of what a server can finish

_FAILURES = {
    "too_long": "were refused as too long",
    "timeout": "timed out",
    "error": "failed with an error",
}


def diagnose(
    summary: Summary,
    requests: Sequence[RequestRecord],
    settings: Mapping[str, Any],
    cost: StepCost | None,
    budget: Budget | None = None,
) -> Diagnosis:
    """`requests` are of one tier. Settings and cost are missing if a server does not tell them.

    A `budget` takes the place of the summary's targets.
    """
    served = [request for request in requests if request.failure is None]
    if failure := _failures(requests, settings):
        return failure
    if not served:
        return Diagnosis(cause=None, text="No request has finished, so there is nothing to judge.")
    service = summary.tiers[served[0].service_tier]
    case = _Case(summary, service, served, settings, cost, budget)
    found = case.diagnose()
    return replace(found, text=" ".join([found.text, *case.notes_on_targets()]))


def _failures(requests: Sequence[RequestRecord], settings: Mapping[str, Any]) -> Diagnosis | None:
    for failure, what in _FAILURES.items():
        failed = [request for request in requests if request.failure == failure]
        share = len(failed) / max(1, len(requests))
        if share < _NOTABLE or (failure == "timeout" and share < 1):
            continue  # some timeouts are a symptom, whose cause the other requests show
        paid = f"{percent(share)} of requests {what}."
        limits = {name: settings.get(name) for name in ("kv_cache_tokens", "max_model_len")}
        if failure != "too_long" or not any(limits.values()):
            return Diagnosis(cause="failures", text=f"{paid} The server's log has the cause.")
        setting = min(limits, key=lambda name: limits[name] or math.inf)
        longest = max(r.prompt_tokens + (r.wanted_tokens or 1) for r in failed)
        value = BLOCK_TOKENS * math.ceil(longest / BLOCK_TOKENS)
        text = f"Bound by memory: {paid} Raise {flag(setting)} to {value}."
        return Diagnosis(cause="memory", text=text, setting=setting, value=value, figure="failed")
    return None


@dataclass(frozen=True)
class _Case:
    summary: Summary
    service: Service  # of the tier that is judged
    served: Sequence[RequestRecord]
    settings: Mapping[str, Any]
    cost: StepCost | None
    budget: Budget | None

    def diagnose(self) -> Diagnosis:
        service, policy = self.service, self.settings.get("policy")
        goal = self._goal
        late = max(
            self._share_over("first_output", goal.ttft), self._share_over("latency", goal.latency)
        )
        jerky = self._share_over("max_gap", goal.gap)
        refused = self.service.failures.get("queue_full", 0) / self.service.requests
        waited = math.fsum(request.wait or 0 for request in self.served)
        paused = math.fsum(request.paused or 0 for request in self.served)
        held = (waited + paused) / (math.fsum(r.latency or 0 for r in self.served) or 1)
        wanted = service.requests - service.failures.get("aborted", 0)
        inside = sum(map(goal.admits, self.served))
        troubled = service.overloaded or 100 * inside < goal.percentile * wanted
        if not troubled and not (service.bound_by and held > 2 * _NOTABLE):
            return self._healthy(held)
        if refused > max(late, jerky) and not self._is_saturated:
            return self._short_queue(refused)
        if service.bound_by == "memory" and self._has_room(self._largest_batch):
            return self._memory()
        if service.bound_by == "seats" and policy != "static" and self._has_room(self._seats):
            return self._more_seats()
        if policy == "static" and service.bound_by and self._has_room(self._largest_batch):
            return self._static()
        if not service.overloaded and (jerky > late or (not troubled and paused > waited)):
            return self._interruptions(jerky)
        if service.bound_by == "policy" and (lazy := self._lazy_policy()):
            return lazy
        if service.bound_by == "step_budget" and (small := self._small_steps()):
            return small
        return self._compute()

    def notes_on_targets(self) -> Iterator[str]:
        summary, given = self.summary, self.settings
        relaxed = [
            f"{flag(name)} {target(in_force)}"
            for name, in_force, default in (
                ("ttft", summary.ttft_target, DEFAULT_TTFT_SECONDS),
                ("gap", summary.gap_target, DEFAULT_GAP_SECONDS),
            )
            if given and not (given.get(name) or self.budget) and in_force and in_force > default
        ]
        if relaxed:
            yield f"Steps are too slow for the default targets; in force: {', '.join(relaxed)}."
        if share := self._cost_of_gap():
            yield f"Keeping --gap {target(given['gap'])} costs about {share:.0%} of the throughput."

    def _cost_of_gap(self) -> float | None:
        """How much of its time a server with work queued spends beyond what full steps would."""
        summary, given = self.summary, self.settings
        busy = (summary.busy_share or 0) * (given.get("replicas") or 1)
        if not (self.cost and given.get("gap") and given.get("policy") == "deadline"):
            return None
        if self.service.bound_by != "policy" or (summary.busy_share or 0) < _SATURATED:
            return None
        batch = min(
            self._seats, max(1, round(_mean_present(summary) / (given.get("replicas") or 1)))
        )
        share = 1 - self._seconds_each(batch) * summary.requests_per_second / busy
        return share if share >= _NOTABLE else None

    def _healthy(self, held: float) -> Diagnosis:
        met = (
            "the budget holds"
            if self.budget
            else f"{percent(self.service.inside_targets)} met the targets"
        )
        text = f"Nothing bound it: {met}"
        if self.service.wait.mean is not None:
            text += f", and requests spent {percent(1 - held)} of their time in steps"
        return Diagnosis(cause=None, text=f"{text}. There is nothing to change.")

    def _short_queue(self, refused: float) -> Diagnosis:
        why = f"Admission is too strict: {percent(refused)} of requests found the queue full."
        limit = 2 * (self.settings.get("max_concurrent_requests") or 1)
        return self._advise("admission", why, "max_concurrent_requests", limit, "failed")

    def _more_seats(self) -> Diagnosis:
        why = f"Bound by seats: all {self._seats:,} were taken, and {self._who('seats')}."
        return self._advise("seats", why, "max_num_seqs", 2 * self._seats, "wait.mean")

    def _memory(self) -> Diagnosis:
        cache = self.settings.get("kv_cache_tokens") or 0
        why = f"Bound by memory: the cache was full, and {self._who('memory')}."
        if preemptions := self.service.preemptions:
            why = f"{why[:-1]}; preemptions, which redo work: {preemptions:,}."
        return self._advise("memory", why, "kv_cache_tokens", 2 * cache, "wait.mean")

    def _static(self) -> Diagnosis:
        why = (
            "Admission is too lazy: a static batch lets nobody in until it ends, and "
            f"{self._who(self.service.bound_by)}."
        )
        return self._advise("admission", why, "policy", "continuous", "ttft.mean")

    def _lazy_policy(self) -> Diagnosis | None:
        why = f"Admission is too lazy: {{}}, and {self._who('policy')}."
        policy, steps = self.settings.get("policy"), self.settings.get("max_waiting_tokens")
        if policy == "waiting-ratio" and steps and not self.service.overloaded:
            why = why.format(f"prompts wait for up to {steps} decode steps")
            return self._advise("admission", why, "max_waiting_tokens", steps // 4, "wait.mean")
        if self._cost_of_gap() and not (self.budget and self.budget.gap):
            gap = self.settings["gap"]
            why = why.format(f"a gap of {seconds(gap)} leaves steps little time for prompts")
            return self._advise("admission", why, "gap", 2 * gap, "ttft.mean")
        return None

    def _small_steps(self) -> Diagnosis | None:
        budget = self.settings.get("max_num_batched_tokens")
        if not budget or not self.cost:
            return None
        small, large = (self.cost.seconds(Work().with_chunk(0, n)) for n in (budget, 2 * budget))
        if 2 * small < _WORTHWHILE_GAIN * large:
            return None
        why = (
            f"Admission is too lazy: steps of {budget:,} tokens were full, and "
            f"{self._who('step_budget')}."
        )
        return self._advise("admission", why, "max_num_batched_tokens", 2 * budget, "ttft.mean")

    def _interruptions(self, jerky: float) -> Diagnosis:
        gaps, gap, given = self.service.gap, self._goal.gap, self.settings
        if gaps.p50 is None or not gap:
            return self._compute()
        if gaps.p50 > gap:
            return self._crowded(gaps.p50, gap)
        why = (
            f"Streams are interrupted too often: the usual gap is {seconds(gaps.p50)}, but "
            f"{percent(jerky)} of requests saw one over {seconds(gap)}, and the worst was "
            f"{seconds(gaps.max)}."
        )
        if given.get("policy") == "deadline":
            return self._compute()  # it lets the gap go only when it cannot keep up
        if given.get("policy") != "waiting-ratio":
            budget = given.get("max_num_batched_tokens") or 0
            value = self._tokens_within(gap, budget)
            if budget and value == budget:
                return self._compute()
            return self._advise("interruptions", why, "max_num_batched_tokens", value, "gap.max")
        if (gaps.p90 or 0) > 1.5 * gaps.p50:  # more than one token in ten follows a pause
            # Streams pause when either rule says so, so only the more eager one matters.
            steps, ratio = given["max_waiting_tokens"], given["waiting_served_ratio"]
            if steps < 10 and ratio * self._largest_batch > 1:
                return self._advise("interruptions", why, "max_waiting_tokens", 20, "gap.p90")
            if steps >= 10 and ratio < 1:
                return self._advise("interruptions", why, "waiting_served_ratio", 1.2, "gap.p90")
        return self._advise("interruptions", why, "policy", "deadline", "gap.max")

    def _crowded(self, usual_gap: float, gap: float) -> Diagnosis:
        why = (
            f"Bound by compute: even the usual gap, {seconds(usual_gap)}, is over the target of "
            f"{seconds(gap)}, so every stream paid."
        )
        streams = self.summary.batch_size.p50 or 0
        if streams < 2 or (self.cost and self._decode_seconds(1) > gap):
            text = f"{why} It takes a smaller model, a faster machine or a longer --gap."
            return Diagnosis(cause="compute", text=text)
        fewer = max(1, int(streams * PLANNED_SHARE * gap / usual_gap))
        return self._advise("compute", why, "max_num_seqs", fewer, "gap.p50")

    def _compute(self) -> Diagnosis:
        service, busy = self.service, self.summary.busy_share
        paid = (
            f"first tokens took {seconds(service.ttft.p90)} at p90"
            if service.ttft.p90 is not None and not self._goal.latency
            else f"answers took {seconds(service.latency.p90)} at p90"
        )
        if service.overloaded:
            paid = (
                f"{figure(service.arrival_rate or 0)} requests arrive a second and "
                f"{figure(service.requests_per_second)} finish, so later ones wait longer"
            )
        elif (service.gap.max or 0) > (self._goal.gap or math.inf):
            paid += f", and the longest gap was {seconds(service.gap.max)}"
        if refused := service.failures.get("queue_full"):
            paid += f"; {percent(refused / service.requests)} of requests found the queue full"
        if service.wait.mean is None:
            text = (
                f"The server does not say where its time goes; {paid}. "
                "If a lighter load is faster, raise its batch size or add replicas."
            )
            return Diagnosis(cause="unknown", text=text)
        waiting = service.wait.mean / (service.latency.mean or 1)
        if not service.overloaded and waiting < _NOTABLE and _mean_present(service) < 2:
            text = (
                f"Bound by compute: requests mostly ran alone, and still {paid}. It takes "
                "shorter prompts, a smaller model or more --threads."
            )
            return Diagnosis(cause="compute", text=text)
        if not self.settings and not service.bound_by:
            text = (
                f"Requests spent {percent(waiting)} of their time in the queue, and {paid}. The "
                "server does not say what held them: raise its batch size, or add replicas."
            )
            return Diagnosis(cause="unknown", text=text)
        load = (service.arrival_rate or 0) / (service.requests_per_second or 1)
        present = self.settings.get("replicas") or 1
        needed = math.ceil(present * load / _PLANNED_LOAD) if service.overloaded else 0
        servers = max(present + 1, needed)
        steps = "" if busy is None else f"steps filled {percent(busy)} of the time, and "
        text = f"Bound by compute: {steps}{paid}. Spread this load over {servers} replicas."
        return Diagnosis(
            cause="compute", text=text, setting="replicas", value=servers, figure="latency.mean"
        )

    def _advise(self, cause: Cause, why: str, setting: str, value: Any, helps: str) -> Diagnosis:
        """A server that does not tell its settings gets the direction without the value."""
        now = self.settings.get(setting)
        shown = target(value) if setting == "gap" else value
        if setting == "policy":
            advice = f"Use --policy {value}."
        elif not self.settings:
            verb = "Lower" if cause == "interruptions" else "Raise"
            advice, value = f"{verb} its equivalent of {flag(setting)}.", None
        else:
            advice = f"{'Lower' if now and value < now else 'Raise'} {flag(setting)} to {shown}."
        return Diagnosis(
            cause=cause, text=f"{why} {advice}", setting=setting, value=value, figure=helps
        )

    def _who(self, limit: str | None) -> str:
        held = [request for request in self.served if request.waited_for == limit]
        lost = fmean((request.wait or 0) + (request.paused or 0) for request in held)
        return (
            f"{len(held):,} of {len(self.served):,} requests lost {seconds(lost)} each to waiting"
        )

    def _share_over(self, name: str, limit: float | None) -> float:
        times = (getattr(request, name) for request in self.served)
        return sum((time or 0) > (limit or math.inf) for time in times) / len(self.served)

    @property
    def _goal(self) -> Budget:
        return self.budget or Budget(ttft=self.summary.ttft_target, gap=self.summary.gap_target)

    @property
    def _seats(self) -> int:
        return self.settings.get("max_num_seqs") or self._largest_batch

    @property
    def _largest_batch(self) -> int:
        if self.summary.peak_running:
            return self.summary.peak_running
        cache = self.settings.get("kv_cache_tokens") or 0
        tokens = fmean(request.prompt_tokens + request.output_tokens for request in self.served)
        return max(1, min(int(cache / tokens), self.settings.get("max_num_seqs") or 1))

    @property
    def _is_saturated(self) -> bool:
        return self.service.overloaded and (self.summary.busy_share or 1) > _SATURATED

    def _has_room(self, batch: int) -> bool:
        """Whether letting more in at once would do more than move the queue."""
        if not self.cost or not self._is_saturated:
            return True
        return self._seconds_each(batch) >= _WORTHWHILE_GAIN * self._seconds_each(2 * batch)

    def _seconds_each(self, batch: int) -> float:
        """The server's time that a typical request takes, in batches of this size."""
        assert self.cost
        prompt = round(fmean(r.prompt_tokens - r.cached_tokens for r in self.served))
        steps = fmean(max(1, request.output_tokens) for request in self.served)
        return self.cost.chunk_seconds(0, prompt) + steps * self._decode_seconds(batch) / batch

    def _decode_seconds(self, streams: int) -> float:
        assert self.cost
        context = fmean(r.prompt_tokens + r.output_tokens / 2 for r in self.served)
        return self.cost.seconds(Work().with_decodes(streams, round(streams * context)))

    def _tokens_within(self, gap: float, budget: int) -> int:
        """A step budget whose full step, beside the usual streams, keeps the gap."""
        if not self.cost:
            return budget // 2
        streams = round(self.summary.batch_size.p90 or 1)
        work = Work().with_decodes(streams, streams * self.served[0].prompt_tokens)
        chunk = self.cost.longest_chunk(work, 0, budget, PLANNED_SHARE * gap)
        return min(budget, streams + max(chunk, BLOCK_TOKENS))


def _mean_present(service: Service) -> float:
    """By Little's law."""
    return service.requests_per_second * (service.latency.mean or 0)
