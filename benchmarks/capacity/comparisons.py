"""How often a comparison calls noise a difference, and how often it misses a real one.

    python -m benchmarks.capacity.comparisons

False alarms are counted between runs of one setting. A difference counts as real if, over all the
seeds, the figure's mean moves by a fifth or more, and the same way in nineteen seeds of twenty.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from paceline import Run, Traffic, simulate
from paceline.capacity.analysis.compare import compare

COST = "step=0.005,prompt_token=0.001,decode_token=0.001"
CAPACITY = 8.5  # requests a second, at this cost and these lengths
LOADS = (0.3, 0.6, 0.85)
CHANGES: Sequence[dict[str, Any]] = (
    {"policy": "continuous"},
    {"max_num_seqs": 2},
    {"cost": "step=0.006,prompt_token=0.0012,decode_token=0.0012"},
)
_REAL, _REPEATABLE = 0.2, 0.95

Pair = tuple[Run, Run]


def run_at(load: float, seed: int, requests: int) -> Run:
    traffic = Traffic(
        rate=load * CAPACITY, requests=requests, prompt_tokens="48-144", output_tokens="6-18"
    )
    return simulate(traffic, cost=COST, noise=0.15, seed=seed)


def again(run: Run, seed: int, **changes: Any) -> Run:
    """The same requests, with other step noise."""
    return simulate(run, **{"cost": COST, "noise": 0.15, "seed": seed + 10**6, **changes})


def verdicts(pairs: Sequence[Pair]) -> Counter[str]:
    figures = (figure for pair in pairs for figure in compare(pair).figures)
    return Counter(change.verdict for figure in figures if (change := figure.changes[1]))


def verdicts_on_real_differences(pairs: Sequence[Pair]) -> Counter[str]:
    compared = [{each.label: each for each in compare(pair).figures} for pair in pairs]
    found: Counter[str] = Counter()
    for label in set.intersection(*map(set, compared)):
        figures = [each[label] for each in compared]
        first, other = ([figure.values[n] or 0 for figure in figures] for n in (0, 1))
        shift = fmean(other) - fmean(first)
        agree = [(b - a) * shift > 0 for a, b in zip(first, other, strict=True)]
        if abs(shift) >= _REAL * fmean(first) and fmean(agree) >= _REPEATABLE:
            for figure, agrees in zip(figures, agree, strict=True):
                change = figure.changes[1]
                assert change
                called = change.verdict in ("better", "worse")
                found[("found" if agrees else "backwards") if called else change.verdict] += 1
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--requests", type=int, default=200)
    arguments = parser.parse_args()
    for load in LOADS:
        runs = [run_at(load, seed, arguments.requests) for seed in range(arguments.seeds)]
        rows = {
            "same setting, same requests": verdicts([(r, again(r, n)) for n, r in enumerate(runs)]),
            "same setting, other requests": verdicts(list(pairwise(runs))),
            "real, same requests": Counter[str](),
            "real, other requests": Counter[str](),
        }
        for change in CHANGES:
            changed = [again(run, seed, **change) for seed, run in enumerate(runs)]
            for name, others in ("same", changed), ("other", changed[1:]):
                pairs = list(zip(runs, others, strict=False))
                rows[f"real, {name} requests"] += verdicts_on_real_differences(pairs)
        for name, found in rows.items():
            shares = (f"{it} {count / found.total():.1%}" for it, count in sorted(found.items()))
            print(f"load {load:.0%}, {name}: {found.total():,} figures: {', '.join(shares)}")


if __name__ == "__main__":
    main()
