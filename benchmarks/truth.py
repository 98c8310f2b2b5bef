"""Does the simulator tell the truth? Calibrates, then runs the same workloads live and simulated.

    python -m benchmarks.truth

The step cost is fitted to made-up steps alone. A shared machine's speed drifts, so a few more
made-up steps are timed just before and after each live run, and the cost is scaled by how long
they took. Nothing from a live run reaches its prediction. The errors without that scaling are
printed too.
"""

import argparse
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from benchmarks.server import serve
from paceline.capacity.experiment import Experiment, prepared
from paceline.capacity.load import LoadGenerator, find_knee
from paceline.capacity.planner import Planner, capacity_of
from paceline.capacity.profile import Profile
from paceline.capacity.remote import Remote
from paceline.capacity.run import Budget, Run
from paceline.capacity.traffic import Traffic
from paceline.capacity.words import flag, seconds
from paceline.capacity.workload import Workload
from paceline.engine import calibration, sizing
from paceline.models import load_model
from paceline.records import BLOCK_TOKENS, Draw, Row, Step
from paceline.runners import Runner
from paceline.scheduling import StepCost
from paceline.settings import Settings

BUDGET = Budget(ttft=1.0)
NOISE = 0.15  # as `paceline plan` assumes
PROBE_SECONDS = 0.8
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


class Machine:
    """A calibration, and a way to tell how much slower or faster the machine has since become."""

    def __init__(self, model, settings: Settings, runner: Runner, calibration_seconds: float):
        self._runner = runner
        during: list[float] = []

        def probe_now_and_then(done: float) -> None:
            if done * 10 >= len(during) + 1:
                during.append(self._one_round())

        self.profile = calibration.calibrate(
            model, settings, runner, probe_now_and_then, calibration_seconds
        )
        self._usual = median(during)

    def slowdown(self) -> float:
        rounds = [self._one_round()]
        while sum(rounds) < PROBE_SECONDS:
            rounds.append(self._one_round())
        return fmean(rounds) / self._usual

    def slowed(self, factor: float) -> Profile:
        terms = {name: factor * value for name, value in self.profile.cost.terms().items()}
        return replace(self.profile, cost=StepCost(**terms))

    def _one_round(self) -> float:
        steps = [[_row(128, 1, n) for n in range(streams)] for streams in (1, 1, 2, 2, 4, 4, 8)]
        began = time.perf_counter()
        for rows in [*steps, [_row(0, 64, 0)]]:
            self._runner.run(Step(rows))
        return time.perf_counter() - began


def _row(start: int, count: int, number: int) -> Row:
    blocks = (start + count - 1) // BLOCK_TOKENS + 1
    table = list(range(number * blocks, (number + 1) * blocks))
    return Row(number, [0] * (start + count), start or count, start, count, table, Draw())


@dataclass(frozen=True)
class Pair:
    live: Run
    predicted: Run
    unscaled: Run  # predicted from the calibration alone
    slowdown: float


@contextlib.contextmanager
def generator_for(model: str, settings: dict, workload: Workload):
    options = [word for name, value in settings.items() for word in (flag(name), str(value))]
    with (
        serve(model, *options) as server,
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


def run_case(model: str, machine: Machine, case: Case, seed: int, duration: float) -> list[Pair]:
    """The same requests twice, which shows how far one live run is from the next."""
    workload, pairs = workload_of(case.traffic, seed), []
    with generator_for(model, case.settings, workload) as generator:
        planner = Planner(workload, machine.slowed(machine.slowdown()), BUDGET, case.settings)
        rate = case.load * capacity_of(planner.knee({}))
        workload = workload.at_rate(rate, max(8, int(rate * duration)))
        slowdowns = [machine.slowdown()]
        for _ in range(2):
            live = generator.run(workload, 10 * duration)
            assert not live.summary.failed, generator.problems
            slowdowns.append(machine.slowdown())
            slowdown = fmean(slowdowns[-2:])
            predictions = (
                Experiment.of(workload, machine.slowed(by), noise=NOISE, **case.settings).run(False)
                for by in (slowdown, 1.0)
            )
            pairs.append(Pair(live, *predictions, slowdown))
    return pairs


def print_case(case: Case, pairs: list[Pair]) -> None:
    for pair in pairs:
        live = pair.live.summary
        cells = [case.name, f"{case.load:.0%}", str(live.requests), f"{pair.slowdown:.2f}"]
        for name, (read, _) in FIGURES.items():
            value = read(pair.live)
            shown = f"{value:.2f}/s" if name == "Throughput" else seconds(value)
            cells += [shown, f"{read(pair.predicted) / value - 1:+.0%}"]
        print("| " + " | ".join(cells) + " |", flush=True)


def print_errors(results: list[list[Pair]]) -> None:
    print("\n| Figure | Median error | Goal | Without scaling | Live run to run |")
    print("|---|---|---|---|---|")
    pairs = [pair for each in results for pair in each]
    for name, (read, goal) in FIGURES.items():
        scaled = median(abs(read(p.predicted) / read(p.live) - 1) for p in pairs)
        unscaled = median(abs(read(p.unscaled) / read(p.live) - 1) for p in pairs)
        spread = median(abs(read(a.live) / read(b.live) - 1) for a, b in results)
        print(f"| {name} | {scaled:.1%} | {goal:.0%} | {unscaled:.1%} | {spread:.1%} |", flush=True)


def compare_knees(model: str, machine: Machine, duration: float) -> None:
    workload, slowdowns = workload_of(CHAT, 0), []

    def between_steps(title: str, total: int) -> Callable[[int], None]:
        slowdowns.append(machine.slowdown())
        return lambda _: None

    with generator_for(model, {}, workload) as generator:
        measured = capacity_of(find_knee(generator, workload, BUDGET, duration, between_steps))
    slowdowns.append(machine.slowdown())
    slowdown = fmean(slowdowns[len(slowdowns) // 2 :])  # the last steps are those that decide
    scaled, unscaled = (
        capacity_of(Planner(workload, machine.slowed(by), BUDGET, {"noise": NOISE}).knee({}))
        for by in (slowdown, 1.0)
    )
    print(
        f"\nCapacity for a first token within 1 s at p90: bench {measured:.2f} a second, plan "
        f"{scaled:.2f} ({scaled / measured - 1:+.1%}; goal 15%; {unscaled:.2f} without scaling)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=12, help="of each live run")
    parser.add_argument("--calibration-seconds", type=float, default=20)
    parser.add_argument("--only", help="case names, and `knee`, with commas")
    arguments = parser.parse_args()
    names = arguments.only.split(",") if arguments.only else [*(c.name for c in CASES), "knee"]
    model = load_model(arguments.model)
    settings, runner = sizing.open_fitted(model, Settings())
    with contextlib.closing(runner):
        machine = Machine(model, settings, runner, arguments.calibration_seconds)
        print(f"Step cost: {machine.profile.cost}\n")
        print("| Case | Load | Requests | Slowdown | " + " | Error | ".join([*FIGURES, ""]).strip())
        print("|---" * (4 + 2 * len(FIGURES)) + "|")
        results = []
        for seed, case in enumerate(CASES, 1):
            if case.name in names:
                results.append(run_case(arguments.model, machine, case, seed, arguments.seconds))
                print_case(case, results[-1])
        if results:
            print_errors(results)
        if "knee" in names:
            compare_knees(arguments.model, machine, arguments.seconds * 1.25)


if __name__ == "__main__":
    main()
