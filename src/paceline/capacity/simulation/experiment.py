"""One simulation from end to end: its checked inputs, and the run that comes out."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, Self

from paceline.capacity.simulation.proposer import SimulatedProposer
from paceline.capacity.simulation.simulator import Simulator
from paceline.capacity.workloads.traffic import Traffic, generate
from paceline.capacity.workloads.workload import Workload
from paceline.capacity.workloads.workload_files import (
    read_workload,
    workload_of_rows,
    workload_of_run,
)
from paceline.config import SCHEDULING_OPTIONS, SchedulerConfig
from paceline.constraints import Seed, Share, checked
from paceline.errors import PacelineError
from paceline.scheduling import Scheduler, StepCost, Work
from paceline.settings import Settings
from paceline.telemetry import words
from paceline.telemetry.diagnosis import diagnosed
from paceline.telemetry.drafting import Drafting
from paceline.telemetry.profile import Profile, choose_cost
from paceline.telemetry.run import Run
from paceline.telemetry.summary import summarize

_MOST_TOKENS = 10_000_000  # in one request
_MOST_SECONDS = 1e9  # beyond this a float cannot count microseconds
_SPELL_PERIOD_SECONDS = 6.0  # from one slow spell to the next
_DRIFT_SPREADS = 2  # standard deviations
_EACH_REPLICA = (
    "Each replica has these settings, and runs at this step cost. For replicas that share a "
    "machine, calibrate with the --threads of one."
)

FilePath = str | os.PathLike[str]


def simulate(
    workload: FilePath | Traffic | Run | Iterable[Mapping[str, Any]],
    *,
    cost: FilePath | Mapping[str, float] | None = None,
    noise: float = 0.0,
    acceptance: float | None = None,
    seed: int = 0,
    time_scale: float = 1.0,
    length_scale: float = 1.0,
    steps: bool = False,
    **settings: Any,
) -> Run:
    """Run the server's scheduler on a virtual clock, with no model.

    `workload` is a file, synthetic traffic, an earlier run, or mappings with a workload file's
    columns. `cost` is a profile's path, or terms as "step=1,prefill_step=2" or a mapping. Each step
    takes its cost times a random factor within `noise` of 1. `acceptance` is the chance that a
    draft token is right; without it there are no drafts. `steps` keeps a record of every step.
    The other keywords are the server's settings, such as `policy` and `max_num_seqs`.
    """
    source: Workload | Traffic
    if isinstance(workload, str | os.PathLike):
        source = read_workload(Path(workload))
    elif isinstance(workload, Run):
        source = workload_of_run(workload, "an earlier run")
    else:
        source = workload if isinstance(workload, Traffic) else workload_of_rows(workload)
    settings.update(noise=noise, seed=seed, time_scale=time_scale, length_scale=length_scale)
    profile = choose_cost(StepCost.from_terms(cost) if isinstance(cost, Mapping) else cost)
    return Experiment.of(source, profile, acceptance=acceptance, **settings).run_with_range(steps)


def prepared(
    source: Workload | Traffic,
    seed: int | str = 0,
    time_scale: float | str = 1.0,
    length_scale: float | str = 1.0,
) -> Workload:
    """The calls to make, for the simulator and the load generator alike."""
    number = checked("--seed", Seed, seed)
    workload = generate(source, number) if isinstance(source, Traffic) else source
    return workload.scaled(time_scale, length_scale)


@dataclass(frozen=True)
class Experiment:
    """Everything that decides a run. Making one finds any mistake before time is spent on it."""

    workload: Workload
    config: SchedulerConfig
    replicas: int
    profile: Profile
    noise: float
    seed: int

    @classmethod
    def of(
        cls,
        source: Workload | Traffic,
        profile: Profile,
        *,
        noise: float | str = 0.0,
        acceptance: float | str | None = None,
        seed: int | str = 0,
        time_scale: float | str = 1.0,
        length_scale: float | str = 1.0,
        **given: Any,
    ) -> Self:
        settings = Settings.from_env(**given)
        unset: dict[str, Any] = {
            name: limit for name, limit in profile.limits.items() if getattr(settings, name) is None
        }
        if profile.measured_on.get("device") == "cuda":
            unset["device"] = "cuda"  # for the seats and step budget that a server has there
        for switch in ("prefix_cache", "speculation"):
            if switch in profile.limits and given.get(switch) is None:
                unset[switch] = getattr(settings, switch) and profile.limits[switch]
        if acceptance is not None:
            rate = checked("--acceptance", Share, acceptance)
            drafting = replace(profile.drafting or Drafting(rate), acceptance=rate)
            profile = replace(profile, drafting=drafting)
        if settings.tunes_ratio:
            unset.pop("policy", None)
        number = checked("--seed", Seed, seed)
        return cls(
            prepared(source, number, time_scale, length_scale),
            replace(settings, **unset).resolved(),
            settings.replicas or 1,
            profile,
            checked("--noise", Share, noise),
            number,
        )

    def run(self, keep_steps: bool, progress: Callable[[int], object] = lambda _: None) -> Run:
        cost, layout = self.profile.cost, self.profile.cache_layout
        drafting = self.profile.drafting if self.config.speculation else None
        proposer = SimulatedProposer(drafting, Random(f"{self.seed} drafts")) if drafting else None
        schedulers = [Scheduler(self.config, cost, layout) for _ in range(self.replicas)]
        scheduler, several = schedulers[0], len(schedulers) > 1
        if several and keep_steps:
            raise PacelineError(
                "steps are kept for one replica only; leave out --steps or --replicas"
            )
        _check_size(self.workload, scheduler.max_length)
        step_seconds, outside = self._step_seconds(), self.profile.request_seconds
        simulator = Simulator(
            self.workload, schedulers, step_seconds, keep_steps, outside, proposer
        )
        requests = simulator.run(progress)
        open_loop = self.workload.clients is None
        settings = {name: getattr(self.config, name) for name in SCHEDULING_OPTIONS}
        settings |= {"replicas": len(schedulers)} if several else {}
        run = Run(
            source="simulated",
            settings=settings,
            simulation={
                "workload": self.workload.name,
                "notes": [*self.workload.notes, *[_EACH_REPLICA] * several],
                "cost": cost.as_given(),
                "cost_source": self.profile.origin,
                "cache_layout": asdict(layout),
                "drafting": drafting and asdict(drafting),
                "noise": self.noise,
                "seed": self.seed,
            },
            summary=summarize(requests, simulator.tally, scheduler.targets, open_loop),
            requests=requests,
            steps=simulator.steps,
        )
        return diagnosed(run)

    def run_with_range(
        self, keep_steps: bool, progress: Callable[[int], object] = lambda _: None
    ) -> Run:
        """Add what the figures would be if the machine were as much faster, or slower, as it was
        seen to be during its calibration. Near capacity a little of that goes a long way."""
        run, drift = self.run(keep_steps, progress), _DRIFT_SPREADS * self.profile.speed_spread
        if not (drift and run.simulation and run.summary.latency.mean):
            return run
        costs = (self.profile.cost.scaled(math.exp(sign * drift)) for sign in (-1, 1))
        ends = [
            replace(self, profile=replace(self.profile, cost=c)).run(False).summary for c in costs
        ]
        latency, ttft = ([getattr(end, name).mean for end in ends] for name in ("latency", "ttft"))
        run.simulation["notes"].append(
            f"The machine's speed drifts by up to {drift:.0%}, so the mean latency may be "
            f"{' to '.join(map(words.seconds, latency))}, and the mean first token "
            f"{' to '.join(map(words.seconds, ttft))}."
        )
        run.simulation["range"] = {"drift": round(drift, 4), "latency": latency, "ttft": ttft}
        return run

    def _step_seconds(self) -> Callable[[Work], float]:
        """What a step really takes. Slow spells come and go as a wave and not at random, so that
        a short run has its fair share of them."""
        cost, random, busy_seconds = self.profile.cost, Random(f"{self.seed} noise"), 0.0
        amplitude = min(math.sqrt(2) * self.profile.speed_spread, 0.9)

        def seconds(work: Work) -> float:
            nonlocal busy_seconds
            usual = cost.seconds(work)
            busy_seconds += usual
            spell = 1 + amplitude * math.sin(math.tau * busy_seconds / _SPELL_PERIOD_SECONDS)
            return usual * spell * random.uniform(1 - self.noise, 1 + self.noise)

        return seconds if self.noise or amplitude else cost.seconds


def _check_size(workload: Workload, max_length: int | None) -> None:
    """With no context to refuse it, a slip of the keyboard would use up this machine's memory."""
    for call in workload.calls:
        if call.arrival > _MOST_SECONDS:
            raise PacelineError(
                f"request {call.id!r} arrives after {call.arrival:.3g} seconds, which is decades; "
                "times are in seconds, and --time-scale multiplies them"
            )
        tokens = call.prompt_tokens + min(call.output_tokens, call.max_tokens)
        if min(tokens, max_length or tokens) > _MOST_TOKENS:
            raise PacelineError(
                f"request {call.id!r} has {tokens:,} tokens, and at most {_MOST_TOKENS:,} can be "
                "simulated; give --max-model-len to refuse it, or --length-scale to shorten it"
            )
