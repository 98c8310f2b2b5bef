import sys
from itertools import pairwise
from random import Random

import pytest

from paceline import Traffic, simulate

POLICIES = ("deadline", "continuous", "waiting-ratio", "static")
COST = "step=0.005,prompt_token=0.001,decode_token=0.001,context_token=0.0000008"


def row(arrival=0, prompt=1, output=1, **others):
    return {"arrival": arrival, "prompt_tokens": prompt, "output_tokens": output, **others}


def test_one_seat_with_poisson_arrivals_waits_as_queueing_theory_says():
    """With a fixed service time s at utilisation u, the mean wait is s u / (2 (1 - u))."""
    traffic = Traffic(rate=0.6, requests=5000, prompt_tokens=1, output_tokens=1)
    summary = simulate(traffic, cost="step=1", policy="continuous", max_num_seqs=1).summary
    assert summary.wait.mean == pytest.approx(0.75, rel=0.1)
    assert summary.busy_share == pytest.approx(0.6, rel=0.05)
    law = summary.littles_law
    assert law.counted_in_system == pytest.approx(law.in_system, rel=0.01)


def test_every_cost_term_is_charged():
    cost = {
        "step": 1e4,
        "prefill_step": 1e5,
        "prompt_token": 1e3,
        "decode_token": 1e2,
        "context_token": 1,
        "attention_pair": 0.01,
    }
    [request] = simulate([row(prompt=3, output=2)], cost=cost, policy="continuous").requests
    assert (request.ttft, request.max_gap) == (113_000.06, 10_103.04)


def test_a_closed_loop_sends_only_after_each_reply():
    traffic = Traffic(clients=2, think_time="2s", arrivals="constant", requests=6, output_tokens=3)
    run = simulate(traffic, cost="step=1", policy="continuous")
    assert [request.arrival for request in run.requests] == [2, 2, 7, 7, 12, 12]


def test_a_client_that_finds_the_queue_full_waits_before_its_next_request():
    traffic = Traffic(clients=2, requests=4, output_tokens=5)
    run = simulate(traffic, cost="step=1", max_concurrent_requests=1)
    assert [(r.arrival, r.failure) for r in run.requests] == [
        (0, None),
        (0, "queue_full"),
        (1, "queue_full"),
        (2, "queue_full"),
    ]


def test_what_can_never_fit_is_refused_and_the_rest_is_served():
    rows = [row(prompt=n, output=9) for n in (300, 256, 255, 1)] + [row(output=9, max_tokens=4)]
    run = simulate(rows, cost=COST, kv_cache_tokens=256)
    assert [request.failure for request in run.requests] == ["too_long"] * 2 + [None] * 3
    assert [request.output_tokens for request in run.requests] == [0, 0, 1, 9, 4]
    assert (run.summary.failed, run.summary.inside_targets) == (2, 0.6)


def test_a_run_in_which_nothing_fits_still_has_a_summary():
    summary = simulate([row(prompt=99)], cost=COST, max_model_len=50).summary
    assert (summary.failed, summary.steps, summary.latency.mean) == (1, 0, None)


@pytest.mark.parametrize("cache", [None, 4096])
def test_only_the_shared_start_is_found_in_the_cache(cache):
    shared = {"prefix_id": "system", "prefix_tokens": 70}
    rows = [row(0, 100, **shared), row(5, 100, **shared), row(10, 100), row(15, 100)]
    rows.append(row(20, 100, prefix_id="other", prefix_tokens=70))

    def cached(**settings):
        run = simulate(rows, cost=COST, kv_cache_tokens=cache, **settings)
        return [request.cached_tokens for request in run.requests]

    assert cached() == [0, 64, 0, 0, 0]
    assert cached(prefix_cache=False) == [0] * 5


def test_noise_is_bounded_seeded_and_unknown_to_the_policy():
    rows = [row(0, 1, 60), row(0.001, 400)]

    def steps(**options):
        return simulate(rows, cost=COST, steps=True, **options).steps

    def seconds(steps):
        return [step.end - step.start for step in steps]

    exact, noisy = steps(), steps(noise=0.15)
    assert exact[0].prefill == noisy[0].prefill
    ratios = [a / b for a, b in zip(seconds(noisy[-20:]), seconds(exact[-20:]), strict=True)]
    assert 0.849 < min(ratios) < 0.95
    assert 1.05 < max(ratios) < 1.151
    # A policy that knew would shorten its slow steps, and never exceed what it plans for.
    assert max(seconds(noisy)) > 1.02 * max(seconds(exact))
    assert noisy == steps(noise="15%") != steps(noise=0.15, seed=1)


def random_rows(seed):
    random = Random(seed)
    return [
        row(
            round(random.uniform(0, 3), 2),
            random.randint(20, 300),
            random.randint(1, 60),
            prefix_id=random.choice("ab"),
            prefix_tokens=random.choice([0, 20]),
            service_tier=random.choice(["default", "default", "flex"]),
            user=random.choice(["ann", "bo"]),
        )
        for _ in range(40)
    ]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(3))
def test_requests_and_summary_agree_with_the_steps(policy, seed):
    settings = {"kv_cache_tokens": 640, "max_num_seqs": 5, "max_model_len": 280}
    run = simulate(random_rows(seed), cost=COST, policy=policy, noise=0.1, steps=True, **settings)
    assert all(earlier.end <= later.start for earlier, later in pairwise(run.steps))
    for request in run.requests:
        own = [s for s in run.steps if request.id in s.prefill or request.id in s.decode]
        ends = [s.end for s in run.steps if request.id in s.finished]
        if request.failure:
            assert (own, ends) == ([], [])
            continue
        assert request.arrival + request.wait == pytest.approx(own[0].start)
        assert [request.arrival + request.latency] == pytest.approx(ends)
        assert request.output_tokens == min(request.wanted_tokens, 280 - request.prompt_tokens)
        assert request.preemptions == sum(s.preempted.count(request.id) for s in run.steps)
    assert run.summary.gap.max == max(request.max_gap or 0 for request in run.requests)
    assert run.summary.peak_kv_tokens == max(step.kv_tokens for step in run.steps) <= 640
    assert sum(tier.requests for tier in run.summary.tiers.values()) == 40


@pytest.mark.parametrize(
    ("arrivals", "load", "overloaded"),
    [(kind, load, load > 1) for kind in ("constant", "poisson", "bursty") for load in (0.7, 2)],
)
def test_overload_is_told_from_a_queue_that_comes_and_goes(arrivals, load, overloaded):
    traffic = Traffic(rate=load, arrivals=arrivals, requests=1000, prompt_tokens=1, output_tokens=1)
    for seed in range(2):
        run = simulate(traffic, cost="step=1", policy="continuous", max_num_seqs=1, seed=seed)
        assert run.summary.overloaded == overloaded


def lines_run(function):
    """A measure of work that, unlike time, is the same on every machine."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("policy", POLICIES)
def test_work_grows_in_proportion_to_the_requests_however_long_the_queue(policy):
    def work(requests):
        traffic = Traffic(rate=100, requests=requests, prompt_tokens="20-200", output_tokens=2)
        return lines_run(lambda: simulate(traffic, cost=COST, policy=policy, max_num_seqs=8))

    assert work(800) < 12 * work(80)


def test_a_decision_computes_its_text_once_and_is_answered_by_its_last_question():
    rows = [{"id": "d", "arrival": 0, "prompt_tokens": 70, "questions": 3}]
    run = simulate(rows, cost="prompt_token=1", policy="continuous", steps=True)
    [request] = run.requests
    assert sum(step.prefill["d"] for step in run.steps) == request.prompt_tokens == 70 + 3 * 24
    assert (request.ttft, request.latency, request.output_tokens) == (142, 142, 0)
    assert simulate(run, cost="prompt_token=1", policy="continuous").requests == run.requests
