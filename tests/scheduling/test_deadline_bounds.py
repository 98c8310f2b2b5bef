"""`deadline` against `continuous` in the simulator: ordinary hard loads, and seeded random ones."""

import random
import re
from collections import Counter
from itertools import accumulate

import pytest

from paceline import Traffic, simulate
from tests.scheduling.harness import SMALL_CPU, Drive, request

LARGE_MODEL = (
    "step=0.005,weight_read=0.06,prompt_token=0.004,decode_token=0.004,context_token=0.000008,"
    "attention_pair=0.000001"
)


def both(workload, cost=SMALL_CPU, **settings):
    return [
        simulate(workload, cost=cost, policy=it, **settings) for it in ("deadline", "continuous")
    ]


def assert_bounded(ours, theirs):
    worst = [run.summary.tiers["default"].ttft.max for run in (ours, theirs)]
    assert worst[0] <= 2 * worst[1] + ours.summary.ttft_target


def assert_in_order(run):
    first_tokens = [round(request.arrival + request.ttft, 6) for request in run.requests]
    assert first_tokens == sorted(first_tokens)


def random_cost(chance):
    """From a tiny model to 8B on a CPU, and from no overhead to a great deal."""
    token = 0.0002 * 100 ** chance.random()
    return {
        "step": token * chance.uniform(0, 12),
        "prefill_step": token * chance.choice([0, 0, 4]),
        "weight_read": token * chance.choice([0, 4, 15]),
        "prompt_token": token,
        "decode_token": token * chance.uniform(1, 1.5),
        "context_token": token * chance.uniform(0, 0.003),
        "attention_pair": token * chance.uniform(0, 0.0003),
    }


def random_load(chance, cost, equal=False):
    """Up to three kinds of request, at a half to three times what the machine can do."""
    prompts, answers = (10, 50, 100, 400, 2000), (1, 8, 50, 200)
    kinds = [(chance.choice(prompts), chance.choice(answers)) for _ in range(chance.randint(1, 3))]
    sizes = chance.choices(kinds[:1] if equal else kinds, k=chance.choice([20, 60, 150]))
    seconds = sum(a + b for a, b in sizes) / len(sizes) * cost["prompt_token"]
    pause = seconds / chance.choice([0.5, 0.7, 0.8, 0.9, 1, 1.2, 3, 1000])
    shape = chance.choice([0.1, 1, 1000])  # in bursts, Poisson or evenly
    arrivals = accumulate(pause * chance.gammavariate(shape, 1 / shape) for _ in sizes)
    users = [None] if equal else chance.choice([[None], [None], "ab", "aaaaaaab", range(1000)])
    return [
        {
            "arrival": at,
            "prompt_tokens": prompt,
            "output_tokens": answer,
            "user": chance.choice(users),
        }
        for at, (prompt, answer) in zip(arrivals, sizes, strict=True)
    ]


def test_equal_requests_at_once_are_served_in_order():
    rows = [{"arrival": 0, "prompt_tokens": 96, "output_tokens": 48}] * 500
    assert_in_order(simulate(rows, cost=SMALL_CPU))


def test_a_little_over_capacity_nobody_waits_much_longer_than_first_come_first_served():
    ours, theirs = both(Traffic(rate=7, requests=2500))
    assert theirs.summary.ttft.max > 10
    assert_bounded(ours, theirs)
    assert_in_order(ours)


def test_on_a_large_model_only_a_gap_that_was_given_costs_throughput():
    load = Traffic(clients=16, requests=32, prompt_tokens=2000, output_tokens=200)
    ours, theirs = (run.summary for run in both(load, LARGE_MODEL))
    assert ours.output_tokens_per_second >= 0.85 * theirs.output_tokens_per_second
    kept = simulate(load, cost=LARGE_MODEL, gap=0.12).summary
    assert kept.gap.max <= 0.12
    assert kept.output_tokens_per_second < 0.7 * theirs.output_tokens_per_second
    [told] = re.findall(r"Keeping --gap 120ms costs about (\d+)%", kept.diagnosis.text)
    lost = 1 - kept.output_tokens_per_second / theirs.output_tokens_per_second
    assert int(told) / 100 == pytest.approx(lost, abs=0.08)
    assert "costs" not in ours.diagnosis.text


def test_relaxed_targets_are_in_the_summary_and_the_diagnosis():
    slow = "step=0.01,prompt_token=0.01,decode_token=0.01"
    summary = simulate(Traffic(rate=0.1, requests=5), cost=slow).summary
    assert (summary.ttft_target, summary.gap_target) == (2.58, 0.225)
    assert "in force: --ttft 2.58s, --gap 225ms." in summary.diagnosis.text
    assert (
        "in force"
        not in simulate(Traffic(rate=1, requests=5), cost=SMALL_CPU).summary.diagnosis.text
    )


def test_agents_lose_little_by_naming_their_users():
    def agents(named):
        """Twelve of them, each sending its next turn, 300 tokens longer, when it has its answer."""
        drive, turns, sent = Drive(kv_cache_tokens=8000), Counter(), []

        def send(agent):
            prompt, user = [agent] * (1500 + 300 * turns[agent]), str(agent) if named else None
            sent.extend(
                drive.add(request(f"{agent} {turns[agent]}", prompt, 200, drive.now, user=user))
            )
            turns[agent] += 1

        for agent in range(12):
            send(agent)
        while step := drive.step():
            for agent in (int(id.split()[0]) for id in step.finished):
                if turns[agent] < 15:
                    send(agent)
        assert sum(each.account.preemptions for each in sent)
        return max(each.account.max_gap for each in sent), drive.now

    (stall, seconds), (usual_stall, usual_seconds) = agents(True), agents(False)
    assert stall <= 1.2 * usual_stall < 5
    assert seconds <= 1.05 * usual_seconds


@pytest.mark.parametrize("seed", range(10))
def test_equal_requests_are_served_in_order_of_arrival(seed):
    chance = random.Random(seed)
    cost = random_cost(chance)
    assert_in_order(simulate(random_load(chance, cost, equal=True), cost=cost, noise=0.15))


@pytest.mark.parametrize("seed", range(30))
def test_the_worst_first_token_is_bounded(seed):
    chance = random.Random(seed)
    cost = random_cost(chance)
    limits = chance.choice([{}, {}, {"max_num_seqs": 8}, {"kv_cache_tokens": 6000}])
    assert_bounded(*both(random_load(chance, cost), cost, **limits))


@pytest.mark.parametrize("seed", range(12))
def test_with_work_queued_throughput_is_near_the_best_and_never_gains_by_a_slower_step(seed):
    chance = random.Random(seed)
    cost = random_cost(chance)
    load = Traffic(
        clients=chance.choice([4, 16, 64]),
        requests=64,
        prompt_tokens=chance.choice([20, 100, "50-600", 2000]),
        output_tokens=chance.choice([4, 30, "10-100"]),
    )
    ours, theirs = (run.summary.requests_per_second for run in both(load, cost))
    assert ours >= 0.85 * theirs
    slower = chance.choice([[term] for term, value in cost.items() if value] + [list(cost)] * 3)
    for _ in range(3):
        cost |= {term: cost[term] * chance.uniform(1.05, 1.6) for term in slower}
        before, ours = ours, simulate(load, cost=cost).summary.requests_per_second
        assert ours <= 1.03 * before
