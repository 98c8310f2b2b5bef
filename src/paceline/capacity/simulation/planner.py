"""Searches the settings for the highest knee, in simulation.

For each policy it varies one setting at a time. A candidate is first tried just above the best rate
so far, so most lose in one run, and only a winner is searched in full.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from paceline.capacity.analysis.knee import BASELINE_REQUESTS, Search, measure
from paceline.capacity.simulation.experiment import Experiment
from paceline.capacity.workloads.workload import Workload
from paceline.config import PolicyName
from paceline.telemetry.profile import Profile
from paceline.telemetry.run import Budget, Run
from paceline.telemetry.summary import percentile
from paceline.telemetry.words import figure, seconds, target

POLICIES: tuple[str, ...] = get_args(PolicyName)  # the default comes first, and wins a tie
CHOICES: Mapping[str, Sequence[Any]] = {
    "max_num_batched_tokens": (1024, 192, 96, 64, 32),
    "max_num_seqs": (128, 256, 32, 16, 8, 4),
}
_LEAST_CACHE_TOKENS = 1024
_DOUBLINGS = 10
_WORTH_STALLS = 1.1  # the gain in capacity for which a plan gives up a gap that nobody asked for


def capacity_of(run: Run | None) -> float:
    return run.knee.capacity if run and run.knee else 0.0


@dataclass(frozen=True)
class Plan:
    best: Run  # with the least cache that keeps its capacity, unless the cache was given
    by_policy: dict[str, Run | None]  # None for one that cannot reach half of the best
    as_it_is: Run  # with no setting changed

    def noting(self, note: str) -> "Plan":
        assert self.best.knee
        knee = replace(self.best.knee, notes=[*self.best.knee.notes, note])
        return replace(self, best=replace(self.best, knee=knee))


@dataclass(frozen=True)
class Planner:
    workload: Workload
    profile: Profile
    budget: Budget
    given: Mapping[str, Any] = field(default_factory=dict)  # settings, noise and seed
    precision: float = 1.04
    on_run: Callable[[], object] = lambda: None

    def plan(self, choices: Mapping[str, Sequence[Any]]) -> Plan:
        """Search `choices`, which take the place of the usual ones. What is `given` stays.

        Someone who names no gap still expects streams to flow, so the default gap is kept unless
        that costs capacity.
        """
        plan = self._plan(choices, self.knee({}))
        gap, most = plan.as_it_is.summary.gap_target, capacity_of(plan.best)
        smooth = replace(self, budget=replace(self.budget, gap=gap))
        if self.budget.gap or not (gap and most) or measure(plan.best, most, smooth.budget).holds:
            return plan
        kept = smooth._plan(choices, plan.as_it_is).best
        within, rate = f"every gap within {seconds(gap)}", f"{figure(capacity_of(kept))} a second"
        if most <= _WORTH_STALLS * capacity_of(kept):
            best = self.knee(kept.settings, capacity_of(kept) / 4)
            note = f"These settings were chosen to keep {within} too, which they do up to {rate}."
            return replace(plan, best=best).noting(note)
        gaps = [request.max_gap or 0 for request in self.budget.judged(plan.best.requests)]
        stall = (
            f"{seconds(percentile(gaps, self.budget.percentile))} at p{self.budget.percentile:g}"
        )
        other = f"Keeping {within} would serve {rate}: plan with --gap {target(gap)} for that."
        other = other if capacity_of(kept) else f"No settings keep {within}."
        return plan.noting(f"The budget names no gap, and streams stall for {stall}. {other}")

    def _plan(self, choices: Mapping[str, Sequence[Any]], as_it_is: Run) -> Plan:
        knobs = {k: v for k, v in {**CHOICES, **choices}.items() if k not in self.given}
        policies = knobs.pop("policy", None) or [self.given.get("policy")]
        if "policy" not in {**self.given, **choices}:
            policies = POLICIES
        # A cache that is not given is found last, so until then it must not get in the way.
        roomy = replace(self, profile=self.profile.without("kv_cache_tokens"))
        first = {name: values[0] for name, values in choices.items() if name != "policy"}
        by_policy: dict[str, Run | None] = {}
        best = None
        for policy in policies:
            start = {**first, "policy": policy}
            found = roomy.tuned(start, knobs, at_least=capacity_of(best) / 2)
            by_policy[found.settings["policy"] if found else policy] = found
            if best is None or capacity_of(found) > self.precision * capacity_of(best):
                best = found
        assert best
        if capacity_of(best):
            cache = best.settings["kv_cache_tokens"] or roomy._least_cache(best)
            # From a quarter of the rate, so that the steps show the whole curve.
            best = roomy.knee({**best.settings, "kv_cache_tokens": cache}, capacity_of(best) / 4)
        return Plan(best, by_policy, as_it_is)

    def knee(self, settings: Mapping[str, Any], rate: float | None = None) -> Run:
        """The whole search for one choice of settings, from a baseline up."""
        baseline = self._run(self.workload.one_at_a_time(BASELINE_REQUESTS), settings)
        rate = rate or 1 / (baseline.summary.latency.mean or 1)
        run = self._search(settings, rate / 64).run(rate, baseline)
        assert run
        return run

    def tuned(
        self, settings: Mapping[str, Any], knobs: Mapping[str, Sequence[Any]], at_least: float = 0.0
    ) -> Run | None:
        """The best knee from `settings` and one pass over `knobs`. None if under `at_least`."""
        best = self.above(at_least, settings) if at_least else self.knee(settings)
        for name, values in knobs.items():
            for value in values:
                if best and _changes_nothing(best, name, value):
                    continue
                candidate = {**settings, name: value}
                floor = max(at_least, self.precision * capacity_of(best))
                run = self.above(floor, candidate) if floor else self.knee(candidate)
                if capacity_of(run) > capacity_of(best):
                    best, settings = run, candidate
        return best

    def above(self, floor: float, settings: Mapping[str, Any]) -> Run | None:
        """The knee, if it is at `floor` or above."""
        run = replace(self._search(settings, floor), growth=1.3).run(floor)
        return run if capacity_of(run) else None

    def at(self, rate: float, settings: Mapping[str, Any]) -> Run:
        return self._run(self.workload.at_rate(rate), settings)

    def _search(self, settings: Mapping[str, Any], lowest_rate: float) -> Search:
        return Search(
            lambda rate: self.at(rate, settings),
            self.budget,
            self.precision,
            lowest_rate,
            most_steps=40,
        )

    def _run(self, workload: Workload, settings: Mapping[str, Any]) -> Run:
        run = Experiment.of(workload, self.profile, **{**self.given, **settings}).run(False)
        self.on_run()
        return run

    def _least_cache(self, best: Run) -> int | None:
        """In powers of two, from one that holds all that ran at once. More can pay, as prefixes."""
        longest = max(request.prompt_tokens + request.output_tokens for request in best.requests)
        needed = max(best.summary.peak_kv_tokens or 0, longest + 1, _LEAST_CACHE_TOKENS)
        for doublings in range(_DOUBLINGS):
            cache = 1 << ((needed - 1).bit_length() + doublings)
            run = self.at(capacity_of(best), {**best.settings, "kv_cache_tokens": cache})
            if measure(run, capacity_of(best), self.budget).holds:
                return cache
        return None


def _changes_nothing(run: Run, name: str, value: Any) -> bool:
    """Seats beyond those that were used would stand empty."""
    used, seats = run.summary.peak_running or 0, run.settings["max_num_seqs"]
    spare_seats = name == "max_num_seqs" and used < seats and used <= int(value)
    return spare_seats or run.settings[name] == value
