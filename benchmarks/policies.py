"""Each policy's capacity in simulation: the highest arrival rate at which 90% of requests are
inside both default targets. `deadline` runs untuned, and each other policy at its best settings.

    python -m benchmarks.policies AzureLLMInferenceTrace_conv.csv
"""

import argparse
import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path

from paceline.capacity.experiment import Experiment
from paceline.capacity.profile import choose_cost
from paceline.capacity.run import Run
from paceline.capacity.workload import Workload
from paceline.capacity.workload_files import read_workload
from paceline.settings import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS

COST = "step=0.005,prompt_token=0.001,decode_token=0.001,context_token=0.0000008"
LENGTH_SCALE = 0.125
NOISE = 0.15
GOAL = 0.9
SEATS = (64, 32, 16, 8)
BUDGETS = (64, 96, 48, 384)
PRECISION = 1.01
LOWEST_RATE = 0.1


@dataclass(frozen=True)
class Capacity:
    rate: float = 0.0  # requests a second
    settings: dict | None = None
    run: Run | None = None


@dataclass(frozen=True)
class Search:
    workload: Workload
    gap_field: str  # which of a request's gaps must be inside the target
    seed: int

    def attempt(self, rate: float, settings: dict) -> Capacity | None:
        calls = self.workload.calls
        own_rate = (len(calls) - 1) / (calls[-1].arrival - calls[0].arrival)
        how = {"time_scale": own_rate / rate, "length_scale": LENGTH_SCALE, "seed": self.seed}
        experiment = Experiment.of(self.workload, choose_cost(COST), noise=NOISE, **how, **settings)
        run = experiment.run(keep_steps=False)
        inside = sum(
            request.failure is None
            and request.ttft <= DEFAULT_TTFT_SECONDS
            and (getattr(request, self.gap_field) or 0) <= DEFAULT_GAP_SECONDS
            for request in run.requests
        )
        return Capacity(rate, settings, run) if inside >= GOAL * len(calls) else None

    def improve(self, best: Capacity, settings: dict) -> Capacity:
        """`best`, or the capacity with `settings` if that is higher. Most lose in one run."""
        passed, failed_rate = None, math.inf
        rate = best.rate * PRECISION or 4.0
        while rate >= max(best.rate * PRECISION, LOWEST_RATE):
            if attempt := self.attempt(rate, settings):
                passed = attempt
            else:
                failed_rate = rate
            if passed is None:
                rate /= 2
            elif failed_rate / passed.rate <= PRECISION:
                break
            else:
                rate = min(1.3 * passed.rate, math.sqrt(passed.rate * failed_rate))
        return passed or best

    def capacity(self, policy: str) -> Capacity:
        best = Capacity()
        if policy == "deadline":
            return self.improve(best, {"policy": policy})
        for seats, budget in itertools.product(SEATS, BUDGETS):
            settings = {"policy": policy, "max_num_seqs": seats, "max_num_batched_tokens": budget}
            best = self.improve(best, settings)
        return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("trace", type=Path, help="the Azure conversation trace, or any workload")
    parser.add_argument("--requests", type=int, help="use only the first so many")
    parser.add_argument("--gap", choices=("max", "mean"), default="max", help="of each request")
    parser.add_argument("--policies", default="deadline,continuous,waiting-ratio,static")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    workload = read_workload(arguments.trace)
    workload = replace(workload, calls=workload.calls[: arguments.requests])
    search = Search(workload, f"{arguments.gap}_gap", arguments.seed)
    print(f"{len(workload.calls):,} requests, judged by TTFT and {arguments.gap} gap\n")
    print("| Policy | Requests/s | Seats | Step budget | TTFT p50 | TTFT p99 | Worst TTFT |")
    print("|---|---|---|---|---|---|---|")
    rates = {}
    for policy in arguments.policies.split(","):
        best = search.capacity(policy)
        rates[policy] = best.rate
        if best.run is None:
            print(f"| {policy} | under {LOWEST_RATE} | | | | | |", flush=True)
            continue
        settings, ttft = best.run.settings, best.run.summary.ttft
        print(
            f"| {policy} | {best.rate:.2f} | {settings['max_num_seqs']} "
            f"| {settings['max_num_batched_tokens']} "
            f"| {ttft.p50:.2f} s | {ttft.p99:.1f} s | {ttft.max:.1f} s |",
            flush=True,
        )
    if (ours := rates.pop("deadline", None)) and (theirs := max(rates.values(), default=0)):
        print(f"\ndeadline takes {ours / theirs:.2f}x the load of the best other policy.")
        if same_load := search.attempt(theirs, {"policy": "deadline"}):
            ttft = same_load.run.summary.ttft
            print(
                f"At {theirs:.2f} requests/s its TTFT is {ttft.p50:.2f} s at p50, "
                f"{ttft.p99:.1f} s at p99 and {ttft.max:.1f} s at worst."
            )


if __name__ == "__main__":
    main()
