"""Random simulated runs, and what must be true of each one's diagnosis.

    python -m tests.telemetry.random_runs 10000 12000

checks that range of seeds, which is more than the tests have time for.
"""

import json
import re
import sys
from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce
from random import Random

from paceline.capacity.simulation.experiment import Experiment, prepared
from paceline.capacity.workloads.traffic import Traffic
from paceline.capacity.workloads.workload import Workload
from paceline.records import FULL_ATTENTION, CacheLayout
from paceline.scheduling import StepCost
from paceline.telemetry.profile import Profile

COSTS = (
    "step=0.005,prompt_token=0.001,decode_token=0.001,context_token=0.0000008",
    "step=0.02,prompt_token=0.0001,decode_token=0.0001",
    "step=0.002,prompt_token=0.004,decode_token=0.004,weight_read=0.03",
)
LAYOUTS = (
    *[FULL_ATTENTION] * 3,
    CacheLayout(window_tokens=64, window_blocks=3),
    CacheLayout(full_attention=False, window_tokens=64, window_blocks=1),
    CacheLayout(state_blocks=6),
)
SETTINGS = {
    "max_num_seqs": (1, 2, 4, 8),
    "kv_cache_tokens": (256, 512, 1024, 2048),
    "max_num_batched_tokens": (16, 64, 1024),
    "max_concurrent_requests": (2, 4, 12),
    "max_model_len": (200,),
    "ttft": (0.3, 3.0),
    "gap": (0.04, 0.25),
    "replicas": (2,),
}


@dataclass(frozen=True)
class Trial:
    workload: Workload
    profile: Profile
    settings: dict

    def run(self, **changes):
        return Experiment.of(self.workload, self.profile, **self.settings | changes).run(False)


def trial(seed):
    random = Random(seed)
    cost = StepCost.parse(random.choice(COSTS))
    prompt, output = random.choice((16, 100, 300)), random.choice((4, 12, 32))
    alone = (prompt + output) * cost.prompt_token + output * (cost.step + cost.weight_read)
    load = {"rate": random.choice((0.2, 0.6, 1, 2, 5)) / alone}
    traffic = Traffic(
        **load if random.random() < 0.8 else {"clients": random.choice((2, 6, 16))},
        arrivals=random.choice(("poisson", "poisson", "constant", "bursty")),
        requests=random.choice((12, 40, 60)),
        prompt_tokens=random.choice((prompt, f"exp:{prompt}")),
        **{"output_tokens": f"{output // 2}-{output * 3 // 2}"}
        if random.random() < 0.9
        else {"questions": 3},
    )
    workload = prepared(traffic, seed)
    if random.random() < 0.15:
        tiers = ("default", "default", "flex")
        calls = [replace(call, service_tier=random.choice(tiers)) for call in workload.calls]
        workload = replace(workload, calls=calls)
    settings = {name: random.choice(it) for name, it in SETTINGS.items() if random.random() < 0.25}
    settings["policy"] = random.choice(
        ("deadline", "deadline", "continuous", "waiting-ratio", "static")
    )
    settings["acceptance"] = random.choice((None, None, 0.3, 0.9))
    settings["noise"] = random.choice((0, 0, 0.15))
    return Trial(workload, Profile(cost, cache_layout=random.choice(LAYOUTS)), settings)


def check_against_the_figures(run):
    """Everything here is counted again from the requests, and not taken from the diagnosis."""
    summary, found = run.summary, run.summary.diagnosis
    judged = [r for r in run.requests if r.service_tier == "default"] or run.requests
    late = [r for r in judged if not r.failure and r.ttft > summary.ttft_target]
    jerky = [r for r in judged if (r.max_gap or 0) > summary.gap_target]
    missed = {r.id for r in (*late, *jerky, *(r for r in judged if r.failure))}
    failures = {r.failure for r in judged}
    assert (found.cause is None) == (not missed)
    if not missed:
        assert found.setting is None and " met the targets." in found.text
        return
    assert "nothing to change" not in found.text
    assert re.match(rf"{len(missed)} of {len(judged)} \D*missed|The only \D*missed", found.text)
    has_gaps = any(r.output_tokens for r in run.requests) or summary.failed == summary.requests
    assert ("were relaxed" in found.text) == any(
        getattr(summary, f"{name}_target") > default and run.settings[name] is None
        for name, default in [("ttft", 1), *[("gap", 0.1)] * has_gaps]
    )
    held = {r.waited_for for r in judged if r.id in missed or "queue_full" in failures}
    if found.cause == "seats":
        assert summary.peak_running == run.settings["max_num_seqs"] and "seats" in held
    if found.cause == "memory":
        assert "memory" in held or "too_long" in failures or summary.preemptions
    if found.cause == "interruptions":
        assert jerky
    if "queue full" in found.text:
        assert "queue_full" in failures
    if "arrive a second" in found.text:
        assert summary.tiers[judged[0].service_tier].overloaded
    if found.setting:
        assert found.value != run.settings.get(found.setting)


def named_figure(run, path):
    """A kind of failure that never happened has no key."""
    summary = json.loads(json.dumps(run.summary, default=vars))
    return reduce(lambda part, key: part.get(key, 0), path.split("."), summary)


def follow_the_advice(each, run):
    """The figure that the diagnosis names, before and after."""
    found = run.summary.diagnosis
    also = re.findall(r", and (?:use )?--([a-z-]+) (?:to )?(\w+)", found.text)
    more = {flag.replace("-", "_"): value for flag, value in also}
    after = each.run(**{found.setting: found.value}, **more)
    return named_figure(run, found.figure), named_figure(after, found.figure)


if __name__ == "__main__":
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        run = (each := trial(seed)).run()
        check_against_the_figures(run)
        found, outcome = run.summary.diagnosis, "no advice"
        if found.setting:
            before, after = follow_the_advice(each, run)
            outcome = "worse" if after > before else "better" if after < before else "the same"
            if outcome != "better":
                print(seed, outcome, found.figure, before, after, each.settings, found.text)
        counts[outcome, found.cause or "none", found.setting or ""] += 1
    for key, count in sorted(counts.items()):
        print(f"{count:6,}", *key)
