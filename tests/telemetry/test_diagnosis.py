"""Each situation gets its diagnosis, and following the advice improves the figure that it names."""

from dataclasses import replace
from pathlib import Path

import pytest

from paceline import Traffic, simulate
from paceline.capacity.analysis.knee import measure
from paceline.capacity.simulation.experiment import Experiment
from paceline.capacity.workloads.workload_files import workload_of_rows
from paceline.records import CacheLayout
from paceline.scheduling import StepCost, Targets
from paceline.telemetry.diagnosis import diagnose, diagnosed
from paceline.telemetry.findings import findings_of
from paceline.telemetry.profile import Profile
from paceline.telemetry.run import Budget, RequestRecord
from paceline.telemetry.summary import Tally, summarize
from tests.telemetry import random_runs

EXAMPLES = Path(__file__).parents[2] / "examples"
CPU = "step=0.005,prompt_token=0.001,decode_token=0.001"  # batching gains little
GPU = "step=0.02,prompt_token=0.0001,decode_token=0.0001"  # batching is nearly free


def traffic(rate, prompt=96, output=24, requests=80):
    return Traffic(rate=rate, prompt_tokens=prompt, output_tokens=output, requests=requests)


RATIO = {"policy": "waiting-ratio"}
SITUATIONS = {
    "few seats": (traffic(12), GPU, {"max_num_seqs": 4}, "seats", "max_num_seqs"),
    "small cache": (traffic(12), GPU, {"kv_cache_tokens": 512}, "memory", "kv_cache_tokens"),
    "prompts that never fit": (
        traffic(1, "50-400"), GPU, {"kv_cache_tokens": 256}, "memory", "kv_cache_tokens",
    ),
    "too much work": (traffic(20), CPU, {}, "compute", "replicas"),
    "too much work for two replicas": (traffic(40), CPU, {"replicas": 2}, "compute", "replicas"),
    "too much work, queued at the seats": (
        traffic(20), CPU, {"policy": "continuous", "max_num_seqs": 16}, "compute", "replicas",
    ),
    "too many streams for the gap": (
        traffic(7, 8, 200), CPU, {"policy": "continuous", "gap": "30ms", "ttft": "60s"},
        "compute", "max_num_seqs",
    ),
    "static batches": (traffic(4, 96, 80), GPU, {"policy": "static"}, "admission", "policy"),
    "a high ratio": (
        traffic(4, 30, 150), GPU, {"waiting_served_ratio": 2, "max_waiting_tokens": 100},
        "admission", "max_waiting_tokens",
    ),
    "tiny steps": (
        traffic(3, 400), GPU, {"policy": "continuous", "max_num_batched_tokens": 16},
        "admission", "max_num_batched_tokens",
    ),
    "a tight gap": (traffic(3, 400), GPU, {"gap": "27ms"}, "admission", "gap"),
    "a short queue": (
        traffic(2), GPU, {"max_concurrent_requests": 2}, "admission", "max_concurrent_requests",
    ),
    "long prompts beside streams": (
        traffic(1.5, 300, 80), CPU, {"policy": "continuous"},
        "interruptions", "max_num_batched_tokens",
    ),
    "a low ratio": (
        traffic(8, 20, 150), GPU + ",prefill_step=0.04", {"waiting_served_ratio": 0, "gap": "50ms"},
        "interruptions", "waiting_served_ratio",
    ),
    "few waiting tokens": (
        traffic(8, 20, 150), GPU + ",prefill_step=0.04", {"max_waiting_tokens": 1, "gap": "50ms"},
        "interruptions", "max_waiting_tokens",
    ),
    "rare long pauses": (traffic(1, 300, 200), CPU, RATIO, "interruptions", "policy"),
}  # fmt: skip


@pytest.mark.parametrize("name", SITUATIONS)
def test_following_the_advice_improves_the_named_figure(name):
    load, cost, settings, cause, setting = SITUATIONS[name]
    before = simulate(load, cost=cost, **settings)
    diagnosis = before.summary.diagnosis
    assert (diagnosis.cause, diagnosis.setting) == (cause, setting), diagnosis.text
    assert str(diagnosis.value) in diagnosis.text or setting == "gap"
    after = simulate(load, cost=cost, **settings | {setting: diagnosis.value})
    figures = [random_runs.named_figure(run, diagnosis.figure) for run in (before, after)]
    assert figures[1] < 0.9 * figures[0], diagnosis.text


def test_on_random_runs_it_agrees_with_the_figures_and_its_advice_does_no_harm():
    advised = set()
    for seed in *range(80), 469, 532, 620, 1853, 2148, 3017:  # rare kinds, where advice can do harm
        run = (trial := random_runs.trial(seed)).run()
        random_runs.check_against_the_figures(run)
        if setting := run.summary.diagnosis.setting:
            before, after = random_runs.follow_the_advice(trial, run)
            assert after <= before, (seed, run.summary.diagnosis.text)
            advised.add(setting)
    assert len(advised) >= 6


def test_a_light_load_gets_no_advice():
    diagnosis = simulate(traffic(0.5), cost=CPU).summary.diagnosis
    assert (diagnosis.cause, diagnosis.setting) == (None, None)


def test_a_budget_takes_the_place_of_the_targets():
    run = simulate(traffic(1.5, 300, 80), cost=CPU, policy="continuous")
    assert run.summary.diagnosis.cause == "interruptions"
    assert measure(run, 0, Budget(ttft=60)).diagnosis.cause is None
    slow = measure(run, 0, Budget(latency=0.5)).diagnosis
    assert slow.cause == "compute" and "missed the budget" in slow.text


def test_background_work_that_waits_is_no_trouble():
    rows = [{"arrival": n, "prompt_tokens": 20, "output_tokens": 5} for n in range(10)]
    rows += [{"arrival": 0, "prompt_tokens": 300, "output_tokens": 5, "service_tier": "flex"}] * 40
    assert simulate(rows, cost=CPU).summary.diagnosis.cause is None


def test_it_says_who_paid():
    rows = [{"arrival": 0, "prompt_tokens": 1, "output_tokens": 2}] * 3
    run = simulate(rows, cost="step=1", policy="continuous", max_num_seqs=2)
    assert run.summary.diagnosis.text == (
        "1 of 3 requests missed the targets. Bound by seats: both were taken, and 1 request lost "
        "2.00 s to waiting. Raise --max-num-seqs to 4. The targets were relaxed, because steps are "
        "too slow for the defaults, which 0% of requests met; in force: --ttft 2s, --gap 1.25s."
    )


def row(arrival, prompt=8, output=2):
    return {"arrival": arrival, "prompt_tokens": prompt, "output_tokens": output}


def test_a_brief_wait_for_a_seat_is_not_blamed_for_a_long_prompt():
    run = simulate([row(0), row(0), row(0), row(5, 1200)], cost=CPU, max_num_seqs=2)
    found = run.summary.diagnosis
    assert run.summary.bound_by == "seats"
    assert (found.cause, found.setting) == ("compute", None)
    assert "1 of 4 requests missed" in found.text and "a prompt of 1,200 tokens" in found.text


def test_waiting_inside_the_targets_gets_no_advice():
    summary = simulate(EXAMPLES / "shared-prefix.csv", cost=CPU).summary
    assert summary.bound_by and summary.wait.mean > 0.2
    assert summary.diagnosis.text == "All 6 requests met the targets. There is nothing to change."


@pytest.mark.parametrize(
    ("layout", "cache"),
    [
        (CacheLayout(), 1008),
        (CacheLayout(window_tokens=32, window_blocks=3), 1008 + 3 * 80),
        (CacheLayout(state_blocks=40), 1008 + 2 * 640),
    ],
)
def test_the_advised_cache_is_the_least_that_holds_the_request(layout, cache):
    def run(tokens):
        workload, profile = workload_of_rows([row(0, 990, 10)]), Profile(StepCost.parse(GPU))
        given = {"kv_cache_tokens": tokens, "max_num_batched_tokens": 32}
        return Experiment.of(workload, replace(profile, cache_layout=layout), **given).run(False)

    assert run(512).summary.diagnosis.value == cache
    assert run(cache).requests[0].output_tokens == 10
    assert run(cache - 16).requests[0].output_tokens < 10


def as_if_live(*outcomes, cpu_taken=None, **more):
    """Requests ten seconds apart that took 50 ms, unless their outcomes say otherwise."""
    usual = {"prompt_tokens": 8, "output_tokens": 5, "wait": 0.0, "ttft": 0.02, "latency": 0.05}
    requests = [
        RequestRecord(id=str(n), arrival=10 * n, **usual | outcome)
        for n, outcome in enumerate(outcomes)
    ]
    summary = summarize(requests, Tally(cpu_taken=cpu_taken), Targets(1.0, 0.1))
    run = simulate([row(0)], cost=CPU)
    return diagnosed(replace(run, requests=requests, summary=summary, **more))


def test_a_client_that_leaves_is_no_miss_unless_it_was_kept_waiting():
    left = {"failure": "aborted", "latency": None, "ended_after": 2.0, "output_tokens": 55}
    summary = as_if_live({}, left).summary
    assert (summary.inside_targets, summary.diagnosis.cause) == (1, None)
    assert summary.output_tokens_per_second == 5
    summary = as_if_live({}, left | {"ttft": None}).summary
    assert summary.inside_targets == 0.5
    assert "1 of 2 requests missed" in summary.diagnosis.text


@pytest.mark.parametrize(("ttft", "cause"), [(0.5, None), (1.5, "contention"), (9, "compute")])
def test_other_processes_are_always_named_and_blamed_only_if_they_explain_the_miss(ttft, cause):
    found = as_if_live({"ttft": ttft, "latency": 9.5}, cpu_taken=0.5).summary.diagnosis
    assert found.cause == cause
    assert "Other processes took the CPU for 50%" in found.text
    assert "nothing to change" not in found.text


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        ({"ttft": 1.5, "latency": 1.6, "wait": 1.4, "other_models": 1.4}, "other_models"),
        ({"max_gap": 0.4, "latency": 0.5, "paused": 0.39, "other_models": 0.39}, "other_models"),
        ({"ttft": 3, "latency": 3.1, "wait": 2.9, "loading": 2.9}, "loading"),
        ({"ttft": 3, "latency": 3.1, "wait": 0.1, "loading": 0.1}, "compute"),
        ({"ttft": 3, "latency": 9, "paused": 2.5, "other_models": 2.5}, "compute"),
    ],
)
def test_other_models_and_loading_are_blamed_only_if_they_explain_the_miss(outcome, cause):
    limit = "loading" if "loading" in outcome else "other_model"
    found = as_if_live({}, outcome | {"waited_for": limit}).summary.diagnosis
    assert found.cause == cause, found.text
    assert ("other models' steps" in found.text) == (limit == "other_model")


def test_texts_to_embed_have_no_gaps_and_do_not_attend_to_each_other():
    texts = {"prompt_tokens": 6400, "questions": (100,) * 64, "output_tokens": 0}
    slow = texts | {"ttft": 30, "latency": 30, "inference": 30}

    def embedding(prompt_token):
        cost = {"prompt_token": prompt_token, "attention_pair": 1e-6}
        return as_if_live(slow, slow, texts, simulation={"cost": cost})

    crowded, too_large = embedding(1e-5), embedding(1e-3)
    assert crowded.summary.diagnosis.cause == "compute"
    assert "6,400 tokens took 30.0 s, and is too slow even" in too_large.summary.diagnosis.text
    assert "an answer took 30.0 s" in crowded.summary.diagnosis.text
    findings = findings_of(crowded)
    assert [gauge.label for gauge in findings.tiers[0][1]] == ["Answer"]
    assert findings.tiles[2].label == "Prompt tokens a second"


def test_requests_that_are_stuck_spoil_the_verdict_before_they_end():
    stuck = RequestRecord(id="stuck", arrival=1, prompt_tokens=8, output_tokens=0)
    run = as_if_live({}, open=[stuck], simulation=None, measurement={"now": 30})
    assert diagnose(run).text == (
        "The only request met the targets. "
        "Not yet counted: 1 request with no first token after 1.00 s."
    )
