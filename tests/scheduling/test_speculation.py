"""How many drafts the scheduler verifies, in simulation, where their cost and worth are known."""

import pytest

from paceline import Run, Traffic, simulate
from paceline.telemetry.drafting import drafting_in

BOUND_BY_MEMORY = "step=0.004,weight_read=0.064,prompt_token=0.008,decode_token=0.008"
BOUND_BY_MEMORY += ",draft_token=0.001"


def run(clients=1, cost=BOUND_BY_MEMORY, **settings):
    traffic = Traffic(clients=clients, requests=4 * clients, prompt_tokens=8, output_tokens=200)
    return simulate(traffic, cost=cost, steps=True, **settings)


def speedup(acceptance, **how):
    drafted, plain = run(acceptance=acceptance, **how), run(**how)
    return drafted.summary.output_tokens_per_second / plain.summary.output_tokens_per_second


def test_one_stream_gains_about_what_the_best_fixed_length_would():
    best = max((1 - 0.7 ** (n + 1)) / 0.3 / (1 + n / 68) for n in range(8))
    assert speedup(0.7) == pytest.approx(best, rel=0.1)


@pytest.mark.parametrize("acceptance", [0, 0.05, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("clients", [1, 6, 16])
def test_drafts_never_cost_speed(clients, acceptance):
    assert speedup(acceptance, clients=clients) >= 0.99


def test_drafts_shorten_as_rows_stop_being_free():
    def mean_length(clients):
        summary = run(clients, acceptance=0.6, gap=10).summary
        return summary.drafted_tokens / (200 * summary.requests - summary.accepted_tokens)

    assert mean_length(1) > 4 > mean_length(3) > 1
    assert mean_length(24) < 0.05


def test_the_gap_target_bounds_a_draft_that_would_pay():
    def longest_step(**gap):
        steps = run(acceptance=0.99, **gap).steps
        return max(step.end - step.start for step in steps if not step.prefill)

    assert longest_step(gap="100ms") <= 0.08 < 0.1 < longest_step(gap="1s")


def test_drafts_that_read_more_experts_are_shorter():
    experts = BOUND_BY_MEMORY + ",expert_share=0.95,expert_chance=0.06"
    drafted = [
        run(cost=c, acceptance=0.5).summary.drafted_tokens for c in (experts, BOUND_BY_MEMORY)
    ]
    assert 3 * drafted[0] < drafted[1]


def test_a_run_keeps_its_drafts_and_gives_back_the_rate_that_made_them(tmp_path):
    run(acceptance=0.7).save(tmp_path / "run.json")
    saved = Run.load(tmp_path / "run.json")
    assert drafting_in(saved.steps).acceptance == pytest.approx(0.7, abs=0.05)
    accepted = sum(accepted for step in saved.steps for _, accepted in step.drafts.values())
    assert saved.summary.accepted_tokens == accepted > 0
    assert [request.output_tokens for request in saved.requests] == [200] * 4
    assert run(acceptance=0.7, speculation=False).summary.drafted_tokens == 0
