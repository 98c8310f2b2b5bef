"""Turns the commonest reason for a miss into a cause, and one setting to change.

A limit that held requests can still mislead: when compute is used up, the queue stands at whichever
limit comes first, and raising that limit only moves it. So a limit is blamed only if the step cost
says that lifting it would get more done, or if the server has time to spare.
"""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from paceline.records import BLOCK_TOKENS
from paceline.scheduling import Work
from paceline.scheduling.targets import PLANNED_SHARE
from paceline.telemetry.diagnosis.case import Case
from paceline.telemetry.diagnosis.caveats import NOTABLE_COST_OF_GAP
from paceline.telemetry.diagnosis.misses import Miss, Reason, by_reason, seconds_held
from paceline.telemetry.run import Cause, Diagnosis
from paceline.telemetry.words import figure, flag, percent, plural, seconds, target

_WORTHWHILE_GAIN = 1.1  # in work done a second
_PLANNED_LOAD = 0.8  # of what a server can finish
_TIMES = {"ttft": "a first token", "gap": "a gap", "mean_gap": "a mean gap", "latency": "an answer"}


def explain(case: Case) -> Diagnosis:
    """With no miss it is overload that fails a budget, and that is put down to the load."""
    reasons = by_reason(case)
    reason: Reason = max(reasons, key=lambda each: len(reasons[each])) if reasons else "load"
    return _Explanation(case, reasons.get(reason, [])).of(reason)


@dataclass(frozen=True)
class _Explanation:
    case: Case
    misses: list[Miss]  # those with the commonest reason

    def of(self, reason: Reason) -> Diagnosis:
        case, found = self.case, None
        match reason:
            case "too_long":
                found = self._too_long()
            case "failed":
                found = self._failed()
            case "contention":
                found = self._contention()
            case "own_work":
                found = self._own_work()
            case "long_gap":
                found = self._long_gaps()
            case "queue_full" if not case.is_saturated:
                found = self._short_queue()
            case "queue_full" if case.service.bound_by in ("seats", "memory", "other_model"):
                found = self._limit(case.service.bound_by)
            case "seats" | "memory" | "policy" | "step_budget" | "other_model" | "loading":
                found = self._limit(reason)
        return found or self._load()

    # Requests that were not served.

    def _failed(self) -> Diagnosis:
        timed_out = all(miss.request.failure != "error" for miss in self.misses)
        what = "timed out" if timed_out else "failed with an error"
        text = f"{self._share} of requests {what}. The server's log has the cause."
        return Diagnosis(cause="failures", text=text)

    def _too_long(self) -> Diagnosis:
        case, why = self.case, f"{self._share} of requests were refused as too long."
        longest = max(r.prompt_tokens + (r.wanted_tokens or 1) for r, *_ in self.misses)
        needs = {"kv_cache_tokens": case.cache_tokens_for(longest), "max_model_len": longest}
        short = [name for name, need in needs.items() if (case.settings.get(name) or need) < need]
        if not short:
            return Diagnosis(cause="failures", text=f"{why} The server's log has the cause.")
        if len(short) > 1:  # the tighter one comes first
            context = case.cache_tokens_for(case.settings["max_model_len"])
            short = short[::-1] if context <= case.settings["kv_cache_tokens"] else short
        also = "".join(f", and {flag(name)} to {needs[name]}" for name in short[1:])
        why, setting = f"Bound by memory: {why}", short[0]
        return self._advise("memory", why, setting, needs[setting], "failures.too_long", also)

    def _short_queue(self) -> Diagnosis:
        why = f"Admission is too strict: {self._share} of requests found the queue full."
        doubled = 2 * (self.case.settings.get("max_concurrent_requests") or 1)
        limit = max(doubled, self.case.peak_demand)
        return self._advise("admission", why, "max_concurrent_requests", limit, "failed")

    # Requests that a limit held back.

    def _limit(self, limit: Reason) -> Diagnosis | None:
        case = self.case
        if limit == "step_budget":
            return self._small_steps()
        if limit in ("other_model", "loading"):
            return self._loading() if limit == "loading" else self._other_models()
        if not self._gains_from_more_than(case.seats if limit == "seats" else case.largest_batch):
            return None
        if limit == "memory":
            return self._memory()
        if case.policy == "static" and limit == "policy":
            if case.fills_its_batches:
                return None
            if (case.settings.get("kv_cache_tokens") or math.inf) < 2 * case.mean_cache_tokens:
                return self._memory()  # no policy could run two at once
            why = f"a static batch lets nobody in until it ends, and {self._who_paid}"
            return self._lazy(why, "policy", "continuous", "ttft.mean")
        return self._more_seats() if limit == "seats" else self._lazy_policy()

    def _gains_from_more_than(self, batch: int) -> bool:
        """Whether letting more in at once would do more than move the queue."""
        case = self.case
        if not (case.cost and case.served):
            return True
        if not case.is_saturated:  # newcomers would pass others' answers, though not their prompts
            return case.seconds_each(batch) >= _WORTHWHILE_GAIN * case.mean_prompt_seconds
        return case.seconds_each(batch) >= _WORTHWHILE_GAIN * case.seconds_each(2 * batch)

    def _other_models(self) -> Diagnosis:
        text = (
            f"Other models had the threads, and {self._what_took_long}. "
            "Give this model a server of its own, or send the others' work as background."
        )
        return Diagnosis(cause="other_models", text=text)

    def _loading(self) -> Diagnosis:
        text = (
            f"The model was not in memory, and {self._what_took_long}. "
            "Raise --max-memory until the models fit together, or serve fewer."
        )
        return Diagnosis(cause="loading", text=text)

    def _more_seats(self) -> Diagnosis:
        seats = self.case.seats
        taken = {1: "the only one was", 2: "both were"}.get(seats, f"all {seats:,} were")
        taken = taken if self.case.settings else "all were"
        why = f"Bound by seats: {taken} taken, and {self._who_paid}."
        also, cache = "", self.case.settings.get("kv_cache_tokens")
        if cache and cache < 2 * seats * self.case.mean_cache_tokens:
            also += f", and --kv-cache-tokens to {2 * cache}"
        if self.case.policy == "static":  # whose larger batches would hold their members longer
            also += ", and use --policy continuous"
        return self._advise("seats", why, "max_num_seqs", 2 * seats, "wait.mean", also)

    def _memory(self) -> Diagnosis:
        cache = self.case.settings.get("kv_cache_tokens") or 0
        why = f"Bound by memory: the cache was full, and {self._who_paid}."
        if preemptions := self.case.service.preemptions:
            why += f" Work was redone after {plural(preemptions, 'preemption')}."
        helps = "preemptions" if all("gap" in miss.name for miss in self.misses) else "wait.mean"
        too_large = {
            need: "failures.too_long" if r.failure else "cut_short"
            for r in self.case.run.requests
            if r.failure == "too_long" or r.is_cut_short
            if (need := self.case.cache_tokens_for(r.prompt_tokens + (r.wanted_tokens or 1)))
            > cache
        }
        if cache and too_large:  # serving those in full is more work, and can lengthen the waits
            why += " Some were too large for it even alone."
            helps = too_large[max(too_large)]
        return self._advise("memory", why, "kv_cache_tokens", max([2 * cache, *too_large]), helps)

    def _lazy_policy(self) -> Diagnosis | None:
        case, steps = self.case, self.case.settings.get("max_waiting_tokens")
        if case.policy == "waiting-ratio" and steps and not case.service.overloaded:
            why = f"prompts wait for up to {plural(steps, 'decode step')}, and {self._who_paid}"
            return self._lazy(why, "max_waiting_tokens", steps // 4, "wait.mean")
        if case.cost_of_gap >= NOTABLE_COST_OF_GAP and not (case.has_budget and case.goal.gap):
            gap = case.settings["gap"]
            why = f"a gap of {target(gap)} leaves little time for prompts, and {self._who_paid}"
            return self._lazy(why, "gap", 2 * gap, "ttft.mean")
        return None

    def _small_steps(self) -> Diagnosis | None:
        budget, cost = self.case.step_tokens, self.case.cost
        if not budget or not cost:
            return None
        small, large = (cost.seconds(Work().with_chunk(0, n)) for n in (budget, 2 * budget))
        if 2 * small < _WORTHWHILE_GAIN * large:
            return None
        why = f"steps of {plural(budget, 'token')} were full, and {self._what_took_long}"
        return self._lazy(why, "max_num_batched_tokens", 2 * budget, "ttft.max")

    def _lazy(self, why: str, setting: str, value: Any, helps: str) -> Diagnosis:
        return self._advise("admission", f"Admission is too lazy: {why}.", setting, value, helps)

    # Streams whose tokens came too far apart.

    def _long_gaps(self) -> Diagnosis | None:
        case, gaps, gap = self.case, self.case.service.gap, self.misses[0].limit
        if gaps.p50 is None or case.service.overloaded:
            return None
        if gaps.p50 > gap:
            return self._crowded(gaps.p50, gap)
        if case.policy == "deadline":
            return None  # it lets the gap go only when it cannot keep up
        why = (
            f"Streams are interrupted too often: the usual gap is {seconds(gaps.p50)}, but "
            f"{plural(len(self.misses), 'request')} saw one over {seconds(gap)}, and the worst was "
            f"{seconds(max(miss.seconds for miss in self.misses))}."
        )
        if case.policy != "waiting-ratio":
            value = self._tokens_within(gap)
            if case.step_tokens and value == case.step_tokens:
                return None
            return self._advise("interruptions", why, "max_num_batched_tokens", value, "gap.max")
        is_often = (gaps.p90 or 0) > 1.5 * gaps.p50  # over one token in ten follows a pause
        # Rarer pauses have more prompts in each, so they help only if a pause is mostly overhead.
        if (
            is_often
            and case.cost
            and case.pause_seconds(2) < _WORTHWHILE_GAIN * case.pause_seconds(1)
        ):
            # Streams pause when either rule says so, so only the more eager one matters.
            steps, ratio = (
                case.settings[s] for s in ("max_waiting_tokens", "waiting_served_ratio")
            )
            if steps < 10 and ratio * case.largest_batch > 1:
                return self._advise("interruptions", why, "max_waiting_tokens", 20, "gap.p90")
            if steps >= 10 and ratio < 1:
                return self._advise("interruptions", why, "waiting_served_ratio", 1.2, "gap.p90")
        return self._advise("interruptions", why, "policy", "deadline", "gap.max")

    def _tokens_within(self, gap: float) -> int:
        """A step budget whose full step, beside the usual streams, keeps the gap."""
        case, budget = self.case, self.case.step_tokens
        if not case.cost:
            return budget // 2
        streams = round(case.summary.batch_size.p90 or 1)
        chunk = case.cost.longest_chunk(case.streams(streams), 0, budget, PLANNED_SHARE * gap)
        return min(budget, streams + max(chunk, BLOCK_TOKENS))

    def _crowded(self, usual_gap: float, gap: float) -> Diagnosis:
        why = f"Bound by compute: even the usual gap, {seconds(usual_gap)}, is over {seconds(gap)}."
        streams = self.case.summary.batch_size.p50 or 0
        if streams < 2 or (self.case.cost and self.case.decode_seconds(1) > gap):
            text = f"{why} It takes a smaller model, a faster machine or a longer --gap."
            return Diagnosis(cause="compute", text=text)
        fewer = max(1, int(streams * PLANNED_SHARE * gap / usual_gap))
        return self._advise("compute", why, "max_num_seqs", fewer, "gap.p50")

    # Work that simply took too long.

    def _contention(self) -> Diagnosis:
        text = (
            f"The machine is busy: {self._what_took_long}, and would have been in time with the "
            "CPUs to itself. Give the server CPUs of its own."
        )
        return Diagnosis(cause="contention", text=text)

    def _own_work(self) -> Diagnosis:
        request, name, took, _ = max(self.misses, key=lambda miss: miss.seconds / miss.limit)
        prompt = f"a prompt of {plural(request.prompt_tokens, 'token')}"
        what, shorter = {
            "ttft": (f"{prompt} had its first token after", "shorter prompts, "),
            "latency": (f"{prompt} and an answer of {request.output_tokens:,} took", "less text, "),
        }.get(name, ("a stream had a gap of", ""))
        if request.questions:
            what = f"a request of {plural(request.prompt_tokens, 'token')} took"
            shorter = "smaller requests, "
        text = (
            f"Bound by compute: {what} {seconds(took)}, and is too slow even with the server to "
            f"itself. It takes {shorter}a smaller model or more --threads."
        )
        return Diagnosis(cause="compute", text=text)

    def _load(self) -> Diagnosis:
        case, service, paid = self.case, self.case.service, self._what_took_long
        if service.overloaded:
            paid = (
                f"{figure(service.arrival_rate or 0)} requests arrive a second and "
                f"{figure(service.requests_per_second)} finish"
            )
            if refused := service.failures.get("queue_full"):
                paid += (
                    f". Of all requests, {percent(refused / len(case.judged))} found the queue full"
                )
        if service.wait.mean is None or not (case.settings or service.bound_by):
            text = (
                f"The server does not say what held them; {paid}. "
                "If a lighter load is faster, raise its batch size or add replicas."
            )
            return Diagnosis(cause="unknown", text=text)
        busy = case.summary.busy_share
        shared = "requests shared the server"
        shared = f"steps filled {percent(busy)} of the time" if busy and busy > 0.5 else shared
        why = f"Bound by compute: {shared}, and {paid}."
        if case.holds:
            return Diagnosis(cause="compute", text=f"{why} So few do not call for another replica.")
        load = (service.arrival_rate or 0) / (service.requests_per_second or math.inf)
        needed = math.ceil(case.replicas * load / _PLANNED_LOAD) if service.overloaded else 0
        helps = "failed" if "queue_full" in case.summary.failures else "latency.mean"
        return self._advise("compute", why, "replicas", max(case.replicas + 1, needed), helps)

    # Words.

    def _advise(
        self, cause: Cause, why: str, setting: str, value: Any, helps: str, also: str = ""
    ) -> Diagnosis:
        """A server that does not tell its settings gets the direction without the value."""
        case, now = self.case, self.case.settings.get(setting)
        shown = target(value) if setting == "gap" else value
        if setting == "replicas":
            advice = f"Spread this load over {value} replicas"
        elif setting == "policy":
            advice = f"Use --policy {value}"
        elif not case.settings:
            verb = "Lower" if cause == "interruptions" else "Raise"
            advice, value = f"{verb} its equivalent of {flag(setting)}", None
        else:
            advice = f"{'Lower' if now and value < now else 'Raise'} {flag(setting)} to {shown}"
        if self.misses and all(miss.request.failure == "queue_full" for miss in self.misses):
            helps = "failed"
        is_shared = helps.startswith(("fail", "cut"))  # tiers share the queue and the cache
        if len(case.summary.tiers) > 1 and not is_shared:
            helps = f"tiers.{case.tier}.{helps}"
        text = f"{why} {advice}{also}."
        return Diagnosis(cause=cause, text=text, setting=setting, value=value, figure=helps)

    @property
    def _share(self) -> str:
        return percent(len(self.misses) / len(self.case.judged))

    @property
    def _who_paid(self) -> str:
        held = [miss for miss in self.misses if not miss.request.failure]
        if not held:
            return f"{self._share} of requests were turned away or gave up"
        lost = seconds(fmean(map(seconds_held, held))) + " each" * (len(held) > 1)
        return f"{plural(len(held), 'request')} lost {lost} to waiting"

    @property
    def _what_took_long(self) -> str:
        timed = [miss for miss in self.misses if not miss.request.failure]
        if not timed:
            return self._who_paid
        worst = max(timed, key=lambda miss: miss.seconds / miss.limit)
        what = _TIMES["latency" if worst.request.questions else worst.name]
        return f"{what} took {seconds(worst.seconds)}"
