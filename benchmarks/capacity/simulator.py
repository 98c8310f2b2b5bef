"""How long a trace takes to simulate, and whether ten times the requests take ten times as long.

    python -m benchmarks.capacity.simulator AzureLLMInferenceTrace_conv.csv [--policy deadline]

Times are CPU seconds on one core. "Tenth" is the first tenth of the trace, and "x10" is that tenth
ten times in a row, so that the two differ in nothing but length.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import get_args

from paceline.capacity.simulation.experiment import Experiment
from paceline.capacity.workloads.workload_files import read_workload
from paceline.config import PolicyName
from paceline.telemetry.profile import DEFAULT_COST, choose_cost

LOADS = {
    "as recorded": {},
    "fitted to a CPU": {"length_scale": 0.125, "time_scale": 2},
}


def timed(workload, **options):
    start = time.process_time()
    run = Experiment.of(workload, choose_cost(DEFAULT_COST), **options).run(keep_steps=False)
    return time.process_time() - start, run.summary


def repeated(workload, times):
    period = workload.calls[-1].arrival
    calls = [
        replace(call, id=f"{turn}/{call.id}", arrival=call.arrival + turn * period)
        for turn in range(times)
        for call in workload.calls
    ]
    return replace(workload, calls=calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--policy", action="append", choices=get_args(PolicyName))
    parser.add_argument("--load", action="append", choices=LOADS)
    arguments = parser.parse_args()

    start = time.process_time()
    whole = read_workload(arguments.trace)
    print(f"Read {len(whole.calls):,} requests in {time.process_time() - start:.1f} s.\n")
    tenth = replace(whole, calls=whole.calls[: max(1, len(whole.calls) // 10)])
    print("| Load | Policy | Whole trace | Tenth | x10 | Ratio | Peak queue at x10 |")
    print("|---|---|---|---|---|---|---|")
    for load in arguments.load or LOADS:
        for policy in arguments.policy or get_args(PolicyName):
            options = {"policy": policy, **LOADS[load]}
            seconds, _ = timed(whole, **options)
            short = sorted(timed(tenth, **options)[0] for _ in range(3))[1]
            long, summary = timed(repeated(tenth, 10), **options)
            print(
                f"| {load} | {policy} | {seconds:.1f} s | {short:.2f} s | {long:.1f} s "
                f"| {long / short:.1f} | {summary.peak_waiting:,} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
