"""Each policy's capacity in simulation: the highest arrival rate at which 90% of requests are
inside both default targets. `deadline` runs untuned, and each other policy at its best settings.

    python -m benchmarks.scheduling.policies AzureLLMInferenceTrace_conv.csv
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product, repeat
from pathlib import Path

from paceline.capacity.simulation.planner import Planner, capacity_of
from paceline.capacity.workloads.workload_files import read_workload
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.machine import granted_cpus
from paceline.telemetry.profile import choose_cost
from paceline.telemetry.run import Budget, Run

COST = "step=0.005,prompt_token=0.001,decode_token=0.001,context_token=0.0000008"
LENGTH_SCALE = 0.125
NOISE = 0.15
OTHERS = ("continuous", "waiting-ratio", "static")
SEATS = (64, 32, 16, 8)
BUDGETS = (64, 96, 48, 384)
PRECISION = 1.01


def knee(planner: Planner, settings: dict, floor: float = 0.0) -> Run | None:
    """With a `floor` the first run is at that rate, so settings below it lose in one."""
    return planner.above(floor, settings) if floor else planner.knee(settings, rate=4.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("trace", type=Path, help="the Azure conversation trace, or any workload")
    parser.add_argument("--requests", type=int, help="use only the first so many")
    parser.add_argument("--gap", choices=("max", "mean"), default="max", help="of each request")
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
    ours, *others = [{"policy": "deadline"}] + [
        {"policy": policy, "max_num_seqs": seats, "max_num_batched_tokens": budget}
        for policy, seats, budget in product(OTHERS, SEATS, BUDGETS)
    ]
    search = partial(knee, replace(planner, on_run=int))  # a lambda cannot go to another process
    with ProcessPoolExecutor(granted_cpus()) as pool:
        deadline, first = pool.map(search, [ours, others[0]])
        better = pool.map(search, others[1:], repeat(PRECISION * capacity_of(first)))
        best = max([first, *better], key=capacity_of)
    usual = planner.at(capacity_of(deadline), {"policy": "continuous"})
    rows = {
        "deadline": (deadline, capacity_of(deadline)),
        f"the best other: {best.settings['policy']}": (best, capacity_of(best)),
        "continuous, untuned, at deadline's rate": (usual, capacity_of(deadline)),
    }
    print("| Policy | Requests/s | Seats, step budget | Inside | TTFT p50 | p99 | Worst |")
    print("|---" * 7 + "|")
    for name, (run, rate) in rows.items():
        settings, ttft = run.settings, run.summary.ttft
        print(
            f"| {name} | {rate:.2f} | {settings['max_num_seqs']}, "
            f"{settings['max_num_batched_tokens']} | {run.summary.inside_targets:.0%} "
            f"| {ttft.p50:.2f} s | {ttft.p99:.1f} s | {ttft.max:.1f} s |"
        )
    bound = 2 * usual.summary.ttft.max + DEFAULT_TTFT_SECONDS
    print(f"\ndeadline takes {capacity_of(deadline) / capacity_of(best):.2f}x the best's load.")
    print(f"The bound on its worst first token is {bound:.1f} s.")


if __name__ == "__main__":
    main()
