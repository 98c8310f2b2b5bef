"""The reasons that the scheduler records, against the steps that they explain."""

import pytest

from paceline import Traffic, simulate
from paceline.telemetry.reasons import step_reasons, why_queued

COST = "step=0.01,prompt_token=0.001,decode_token=0.001"


@pytest.mark.parametrize("policy", ["continuous", "static", "waiting-ratio", "deadline"])
def test_every_seat_and_every_wait_is_accounted_for(policy):
    traffic = Traffic(rate=8, requests=40, prompt_tokens=300, output_tokens=60)
    limits = {"max_num_seqs": 6, "kv_cache_tokens": 1700, "max_num_batched_tokens": 128}
    run = simulate(traffic, cost=COST, policy=policy, steps=True, **limits)
    changes = step_reasons(run)
    assert {step.held_by for step in run.steps} >= {"memory", None}
    for index, step in enumerate(run.steps):
        assert len({*step.prefill, *step.decode}) + len(step.left_out) == step.running
        _, queued, left_out = next(each for each in reversed(changes) if each.since <= index)
        assert queued == why_queued(step, run.settings)
        assert bool(queued) == bool(step.waiting)
        assert set(left_out) == set(step.left_out.values())
        if step.held_by == "memory" and policy != "waiting-ratio" and step.no_room:
            assert step.no_room.needs_tokens > step.no_room.free_tokens


def test_a_prompt_that_waits_for_its_twin_does_not_blame_a_full_step():
    rows = [{"id": id, "prompt_tokens": 64, "prefix_id": "a", "prefix_tokens": 64} for id in "AB"]
    rows = [row | {"arrival": 0, "output_tokens": 2} for row in rows]
    run = simulate(rows, cost=COST, policy="continuous", steps=True)
    assert run.steps[0].left_out == {"B": "shared_prefix"}
