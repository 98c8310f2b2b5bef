"""An encoder keeps nothing between steps, so each of its texts is computed at once."""

import random

from paceline.records import NO_CACHE, Draw, Pooled
from paceline.scheduling import Request
from tests.scheduling.harness import Drive

COST = "step=0.001,prompt_token=0.001"


def texts(id, lengths, arrival=0.0, **more):
    branches = [range(length) for length in lengths]  # all start alike, and yet share nothing
    draws = [Draw(pooled=Pooled())] * len(lengths)
    return Request(id, [], draws, 1, arrival, branches=branches, is_decision=True, **more)


def test_a_query_passes_a_background_job_whose_steps_keep_to_the_target():
    lengths = random.Random(0).choices(range(20, 80), k=300)
    drive = Drive(COST, layout=NO_CACHE, ttft=0.2)
    job, query = drive.run(texts("job", lengths, background=True), texts("query", [10], 1.0))
    assert query.account.ended_at - query.arrival <= 0.2
    assert job.outcome == "finished"
    assert max(step.seconds for step in drive.steps) <= 0.1001
    assert drive.computed_prompt_tokens() == sum(lengths) + 10


def test_a_text_that_no_step_has_time_for_runs_alone():
    drive = Drive(COST, layout=NO_CACHE, ttft=0.2, max_model_len=500)
    drive.run(texts("job", [30, 30, 500, 30], background=True))
    assert [step.prefill["job"] for step in drive.steps] == [60, 500, 30]
