"""Does the simulator tell the truth? Calibrates, then runs the same workloads live and simulated.

    python -m benchmarks.capacity.truth

The profile comes from `paceline calibrate`'s two stages, once, at the start: made-up steps, then
made-up requests to a server of its own. Nothing from a live run reaches its prediction.

A shared machine's speed drifts. To show how much of the error that is, slices of the second stage
also take turns with the live runs, and each run is predicted again from those around it.
"""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean, median

from benchmarks.harness.server import serve
from paceline.capacity.calibration import steps as calibration
from paceline.capacity.calibration.rehearsal import Rehearsal, Served, as_served
from paceline.capacity.loadgen.load import LoadGenerator, find_knee
from paceline.capacity.loadgen.remote import Remote
from paceline.capacity.simulation.experiment import Experiment, prepared
from paceline.capacity.simulation.planner import Planner, capacity_of
from paceline.capacity.workloads.traffic import Traffic
from paceline.capacity.workloads.workload import Workload
from paceline.engine import sizing
from paceline.models import load_model
from paceline.records import BLOCK_TOKENS
from paceline.settings import Settings
from paceline.telemetry.profile import Profile
from paceline.telemetry.run import Budget, Run
from paceline.telemetry.words import flag, seconds

BUDGET = Budget(ttft=1.0)
NOISE = 0.15  # as `paceline plan` assumes
SLICE_SECONDS = 2.5
CHAT = Traffic(rate=1, prompt_tokens="32-160", output_tokens="16-64")
DECISIONS = Traffic(rate=1, prompt_tokens="80-200", questions=3)

FIGURES: dict[str, tuple[Callable[[Run], float], float]] = {  # with the most median error allowed
    "Latency": (lambda run: run.summary.latency.mean, 0.10),
    "Throughput": (lambda run: run.summary.requests_per_second, 0.10),
    "TTFT": (lambda run: run.summary.ttft.mean, 0.15),
}


@dataclass(frozen=True)
class Case:
    name: str
    load: float  # as a share of its simulated capacity
    settings: dict = field(default_factory=dict)
    traffic: Traffic = CHAT


CASES = (
    Case("deadline", 0.25),
    Case("deadline", 0.8),
    Case("continuous", 0.6, {"policy": "continuous"}),
    Case("waiting-ratio", 0.7, {"policy": "waiting-ratio"}),
    Case("static", 0.5, {"policy": "static"}),
    Case("tight cache", 0.8, {"policy": "continuous", "kv_cache_tokens": 448}),
    Case("decisions", 0.6, traffic=DECISIONS),
)


class Calibration:
    def __init__(self, alone: Profile, rehearsal: Rehearsal):
        self._alone, self._rehearsal = alone, rehearsal
        self.at_start = self.profile(rehearsal.run())

    def slice(self) -> Served:
        return self._rehearsal.run(SLICE_SECONDS)

    def profile(self, *slices: Served) -> Profile:
        steps = [step for each in slices for step in each.steps]
        outside = [seconds for each in slices for seconds in each.outside_seconds]
        return as_served(self._alone, Served(steps, outside))


@dataclass
class Trial:
    """One case's runs. Every round sends the same requests."""

    case: Case
    workload: Workload
    generator: LoadGenerator
    live: list[Run] = field(default_factory=list)
    predicted: list[Run] = field(default_factory=list)

    def simulate(self, profile: Profile) -> Run:
        experiment = Experiment.of(self.workload, profile, noise=NOISE, **self.case.settings)
        return experiment.run_with_range(False)

    def error(self, read: Callable[[Run], float], predicted: list[Run]) -> float:
        return fmean(map(read, predicted)) / fmean(map(read, self.live)) - 1


@contextlib.contextmanager
def generator_for(model: str, settings: dict, workload: Workload):
    options = [word for name, value in settings.items() for word in (flag(name), str(value))]
    with (
        serve(model, "--no-speculation", *options) as server,
        LoadGenerator(Remote(f"http://127.0.0.1:{server.port}"), workload) as generator,
    ):
        generator.run(workload.one_at_a_time(2), 10)
        yield generator


def workload_of(traffic: Traffic, seed: int) -> Workload:
    workload = prepared(traffic, seed)
    if traffic.questions:  # every decision begins with the chat template's system prompt
        calls = [replace(call, prefix=((1, BLOCK_TOKENS),)) for call in workload.calls]
        return replace(workload, calls=calls)
    return workload


def run_cases(
    model: str, calibrated: Calibration, cases: list[Case], rounds: int, duration: float
) -> list[Trial]:
    """The cases take turns, so that a slow spell spoils one run of each and not all of one."""
    with contextlib.ExitStack() as servers:
        trials = []
        for case in cases:
            workload = workload_of(case.traffic, seed=100 + CASES.index(case))
            planner = Planner(workload, calibrated.at_start, BUDGET, case.settings)
            rate = case.load * capacity_of(planner.knee({}))
            generator = servers.enter_context(generator_for(model, case.settings, workload))
            workload = workload.at_rate(rate, max(8, int(rate * duration)))
            trials.append(Trial(case, workload, generator))
        after = calibrated.slice()
        for trial in trials * rounds:
            trial.live.append(trial.generator.run(trial.workload, 10 * duration))
            assert not trial.live[-1].summary.failed, trial.generator.problems
            before, after = after, calibrated.slice()
            trial.predicted.append(trial.simulate(calibrated.profile(before, after)))
    return trials


def print_cases(trials: list[Trial], at_start: Profile) -> None:
    print("| Case | Load | Requests | " + " | Error | ".join([*FIGURES, "Latency's range |"]))
    print("|---" * (4 + 2 * len(FIGURES)) + "|")
    inside = 0
    for trial in trials:
        requests, once = sum(run.summary.requests for run in trial.live), trial.simulate(at_start)
        cells = [trial.case.name, f"{trial.case.load:.0%}", str(requests)]
        for name, (read, _) in FIGURES.items():
            value = fmean(map(read, trial.live))
            shown = f"{value:.2f}/s" if name == "Throughput" else seconds(value)
            cells += [shown, f"{trial.error(read, [once]):+.0%}"]
        least, most = once.simulation["range"]["latency"]
        inside += sum(least <= run.summary.latency.mean <= most for run in trial.live)
        print("| " + " | ".join([*cells, f"{seconds(least)} to {seconds(most)}"]) + " |")
    print(f"\n{inside} of {sum(len(t.live) for t in trials)} live runs were inside their range.")


def print_errors(trials: list[Trial], at_start: Profile) -> None:
    print("\n| Figure | Median error | Goal | Calibrated between runs | Live run to run |")
    print("|---|---|---|---|---|")
    once = [(trial, [trial.simulate(at_start)]) for trial in trials]
    repeats = [pair for trial in trials for pair in pairwise(trial.live)]
    for name, (read, goal) in FIGURES.items():
        errors = (
            [trial.error(read, predicted) for trial, predicted in once],
            [trial.error(read, trial.predicted) for trial in trials],
            [read(one) / read(other) - 1 for one, other in repeats],
        )
        first, *rest = (f"{median(map(abs, each)):.1%}" for each in errors)
        print("| " + " | ".join([name, first, f"{goal:.0%}", *rest]) + " |", flush=True)


def compare_knees(model: str, calibrated: Calibration, duration: float) -> None:
    workload, slices = workload_of(CHAT, 0), []

    def between_steps(title: str, total: int) -> Callable[[int], None]:
        slices.append(calibrated.slice())
        return lambda _: None

    with generator_for(model, {}, workload) as generator:
        measured = capacity_of(find_knee(generator, workload, BUDGET, duration, between_steps))
    slices.append(calibrated.slice())
    between = calibrated.profile(*slices[len(slices) // 2 :])  # the last steps decide
    planned, once = (
        capacity_of(Planner(workload, profile, BUDGET, {"noise": NOISE}).knee({}))
        for profile in (between, calibrated.at_start)
    )
    print(
        f"\nCapacity for a first token within 1 s at p90: bench {measured:.2f} a second, plan "
        f"{once:.2f} ({once / measured - 1:+.1%}; goal 15%; {planned:.2f} calibrated between runs)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=8, help="of each live run")
    parser.add_argument("--rounds", type=int, default=4, help="two or more")
    parser.add_argument("--knee-seconds", type=float, default=20, help="of each step of bench")
    parser.add_argument("--only", help="case names, and `knee`, with commas")
    given = parser.parse_args()
    names = given.only.split(",") if given.only else [*(case.name for case in CASES), "knee"]
    model = load_model(given.model)
    config, runner = sizing.open_fitted(model, Settings())
    with contextlib.closing(runner):
        alone = calibration.calibrate(model, config, runner)
    with Rehearsal(model, Settings(), alone.cost) as rehearsal:
        calibrated = Calibration(alone, rehearsal)
        print(f"Step cost alone: {alone.cost}\nWhile serving: {calibrated.at_start}\n")
        if cases := [case for case in CASES if case.name in names]:
            trials = run_cases(given.model, calibrated, cases, given.rounds, given.seconds)
            print_cases(trials, calibrated.at_start)
            print_errors(trials, calibrated.at_start)
        if "knee" in names:
            compare_knees(given.model, calibrated, given.knee_seconds)


if __name__ == "__main__":
    main()
