"""Each situation gets its diagnosis, and following the advice improves the figure that it names."""

from operator import attrgetter

import pytest

from paceline import Traffic, simulate
from paceline.capacity.analysis.knee import measure
from paceline.telemetry.run import Budget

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
    before = simulate(load, cost=cost, **settings).summary
    diagnosis = before.diagnosis
    assert (diagnosis.cause, diagnosis.setting) == (cause, setting), diagnosis.text
    assert str(diagnosis.value) in diagnosis.text or setting == "gap"
    after = simulate(load, cost=cost, **settings | {setting: diagnosis.value}).summary
    figure = attrgetter(diagnosis.figure)
    assert figure(after) < 0.9 * figure(before), diagnosis.text


def test_a_light_load_gets_no_advice():
    diagnosis = simulate(traffic(0.5), cost=CPU).summary.diagnosis
    assert (diagnosis.cause, diagnosis.setting) == (None, None)


def test_a_budget_takes_the_place_of_the_targets():
    run = simulate(traffic(1.5, 300, 80), cost=CPU, policy="continuous")
    assert run.summary.diagnosis.cause == "interruptions"
    assert measure(run, 0, Budget(ttft=60)).diagnosis.cause is None
    slow = measure(run, 0, Budget(latency=0.5)).diagnosis
    assert slow.cause == "compute" and "answers took" in slow.text


def test_background_work_that_waits_is_no_trouble():
    rows = [{"arrival": n, "prompt_tokens": 20, "output_tokens": 5} for n in range(10)]
    rows += [{"arrival": 0, "prompt_tokens": 300, "output_tokens": 5, "service_tier": "flex"}] * 40
    assert simulate(rows, cost=CPU).summary.diagnosis.cause is None


def test_it_says_who_paid():
    rows = [{"arrival": 0, "prompt_tokens": 1, "output_tokens": 2}] * 3
    run = simulate(rows, cost="step=1", policy="continuous", max_num_seqs=2)
    assert run.summary.diagnosis.text == (
        "Bound by seats: all 2 were taken, and 1 of 3 requests lost 2.00 s each to waiting. "
        "Raise --max-num-seqs to 4. Steps are too slow for the default targets; in force: "
        "--ttft 2s, --gap 1.25s."
    )
