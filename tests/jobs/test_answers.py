from itertools import count, islice

import pytest

from paceline.errors import StepFailed
from paceline.jobs import answers
from paceline.jobs.answers import answer_rows
from paceline.jobs.calls import seed_of
from paceline.jobs.rows import COMPLETIONS, DECISIONS, JobRow
from tests.serving import wait_until


def rows(prompts, **body):
    for n, prompt in enumerate(prompts, 1):
        yield JobRow(n, n, str(n), COMPLETIONS, {"prompt": prompt, "max_tokens": 1, **body})


def run(engine, given, max_sequences=8):
    return [result for some in answer_rows(given, engine, max_sequences) for result in some]


def test_rows_with_the_same_start_run_together(tiny_model, serve):
    engine = serve(tiny_model(), kv_cache_tokens=256, max_num_seqs=1).engine  # two starts fit
    prompts = [[10 + n % 8] * 96 + [100 + n] for n in range(32)]
    results = run(engine, rows(prompts))
    cached = sum(r.body["usage"]["prompt_tokens_details"]["cached_tokens"] for r in results)
    assert cached == (32 - 8) * 96  # in the file's order, each would be evicted before its turn


def test_a_seed_of_minus_one_is_each_rows_own(engine):
    given = rows(["a"] * 3, seed=-1, max_tokens=12, temperature=5, ignore_eos=True)
    first, again = (
        {r.body["choices"][0]["text"] for r in run(engine, some)} for some in [[*given]] * 2
    )
    assert len(first) == 3
    assert first == again


def test_the_batch_stays_full_while_rows_remain(engine):
    run(engine, rows(map(str, range(40)), max_tokens=20, ignore_eos=True))
    sizes = [len(step) for step in engine._loop.runner.steps]
    assert sum(sizes) / len(sizes) > 3.6  # of 4 seats


def test_input_is_read_only_a_little_ahead(engine, monkeypatch):
    monkeypatch.setattr(answers, "SORTED_ROWS", 16)
    endless = count()
    job = answer_rows(rows(map(str, endless)), engine, 8)
    done = sum(map(len, islice(job, 30)))
    job.close()
    assert 0 < done < next(endless) <= done + 16 + 8 + 2
    wait_until(lambda: engine.open_requests == 0)


def test_a_failed_step_is_tried_again(engine):
    gate = engine._loop.runner
    gate.error = RuntimeError("once")
    gate.allow(1)
    job = answer_rows(rows(["a"]), engine, 8)
    while not engine.stats.failed_steps:
        assert next(job) == []
    gate.error = None
    gate.allow()
    assert [result.status for some in job for result in some] == [200]


def test_a_grammar_that_fails_midway_fails_only_its_row(engine):
    endless = {
        "type": "object",
        "properties": {"a": {"$ref": "#/prefixItems/1"}},
        "required": ["a"],
    }
    schema = {"type": "array", "prefixItems": [{"enum": [1, 2]}, endless], "minItems": 2}
    bad = rows(["a"], max_tokens=40, response_format={"type": "json_object", "schema": schema})
    results = run(engine, [*bad, *islice(rows("abc"), 1, None)], max_sequences=1)
    assert [result.status for result in results] == [400, 200, 200]
    assert engine.stats.requests["failed"] == 1  # it was not refused at once


def test_a_broken_engine_stops_the_job_and_fails_no_row(engine):
    engine._loop.runner.error = RuntimeError("always")
    with pytest.raises(StepFailed, match="line 1"):
        for some in answer_rows(rows(["a"]), engine, 8):
            assert some == []


def test_a_seed_comes_from_the_id_and_body_and_never_changes():
    def seed(id, body):
        return seed_of(JobRow(1, 1, id, COMPLETIONS, body))

    assert seed("a", {"prompt": "x", "n": 2}) == seed("a", {"n": 2, "prompt": "x"}) == SEED
    assert SEED not in (seed("b", {"prompt": "x", "n": 2}), seed("a", {"prompt": "y", "n": 2}))


SEED = 0x988C3F3C9F3E0AC9  # the start of the SHA-256 of ["a",{"n":2,"prompt":"x"}]


def test_rows_with_one_question_ask_about_the_blank_text_once(engine):
    questions = {"q": {"type": "choice", "criteria": {"a": None, "b": None}}}
    bodies = [{"state": f"Text {n}", "questions": questions} for n in range(4)]
    rows = [JobRow(n, n, str(n), DECISIONS, body) for n, body in enumerate(bodies, 1)]
    results = [result for some in answer_rows(rows, engine, 8) for result in some]
    assert [result.status for result in results] == [200] * 4
    assert sum(engine.stats.request_prompt_tokens.counts) == 4 + 1
