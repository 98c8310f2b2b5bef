"""Each policy's capacity in simulation: the highest arrival rate at which 90% of requests are
inside both default targets. `deadline` runs untuned, and each other policy at its best settings.

    python -m benchmarks.scheduling.policies AzureLLMInferenceTrace_conv.csv
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

from paceline.capacity.simulation.planner import Planner, capacity_of
from paceline.capacity.workloads.workload_files import read_workload
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.telemetry.profile import choose_cost
from paceline.telemetry.run import Budget, Run

COST = "step=0.005,prompt_token=0.001,decode_token=0.001,context_token=0.0000008"
LENGTH_SCALE = 0.125
NOISE = 0.15
SEATS = (64, 32, 16, 8)
BUDGETS = (64, 96, 48, 384)
PRECISION = 1.01


def best_run(planner: Planner, policy: str) -> Run | None:
    """Each pair of settings is first tried just above the best so far, so most lose in one run."""
    best = None
    for seats, budget in [(None, None)] if policy == "deadline" else product(SEATS, BUDGETS):
        settings = {"policy": policy, "max_num_seqs": seats, "max_num_batched_tokens": budget}
        if capacity_of(best):
            best = planner.above(PRECISION * capacity_of(best), settings) or best
        else:
            best = planner.knee(settings, rate=4.0)
    return best if capacity_of(best) else None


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
    gap = {"gap" if arguments.gap == "max" else "mean_gap": DEFAULT_GAP_SECONDS}
    planner = Planner(
        workload.scaled(1, LENGTH_SCALE),
        choose_cost(COST),
        Budget(ttft=DEFAULT_TTFT_SECONDS, **gap),
        {"noise": NOISE, "seed": arguments.seed},
        PRECISION,
    )
    print(f"{len(workload.calls):,} requests, judged by TTFT and {arguments.gap} gap\n")
    print("| Policy | Requests/s | Seats | Step budget | TTFT p50 | TTFT p99 | Worst TTFT |")
    print("|---|---|---|---|---|---|---|")
    rates = {}
    for policy in arguments.policies.split(","):
        best = best_run(planner, policy)
        rates[policy] = capacity_of(best)
        if best is None:
            print(f"| {policy} | none | | | | | |", flush=True)
            continue
        settings, ttft = best.settings, best.summary.ttft
        print(
            f"| {policy} | {capacity_of(best):.2f} | {settings['max_num_seqs']} "
            f"| {settings['max_num_batched_tokens']} "
            f"| {ttft.p50:.2f} s | {ttft.p99:.1f} s | {ttft.max:.1f} s |",
            flush=True,
        )
    if (ours := rates.pop("deadline", None)) and (theirs := max(rates.values(), default=0)):
        print(f"\ndeadline takes {ours / theirs:.2f}x the load of the best other policy.")
        ttft = planner.at(theirs, {"policy": "deadline"}).summary.ttft
        print(
            f"At {theirs:.2f} requests/s its TTFT is {ttft.p50:.2f} s at p50, "
            f"{ttft.p99:.1f} s at p99 and {ttft.max:.1f} s at worst."
        )


if __name__ == "__main__":
    main()
