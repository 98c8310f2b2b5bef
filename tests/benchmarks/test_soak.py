"""Each of the soak's checks fails when, and only when, its own fault is in the record."""

import pytest

from benchmarks.soak.__main__ import report
from benchmarks.soak.checks import CHECKS, Job, Reading, Record
from benchmarks.soak.exchange import Told, answer_digest
from benchmarks.soak.traffic import PRIVATE_WORD, Ask

COMPLETED = 'requests_total{outcome="completed"}'


def line(id, status=200, **more):
    return {"level": "info", "message": "request", "id": id, "path": "/", "status": status, **more}


def readings(first_entries):
    """Memory grows by 4 MiB in the second half, and the history from `first_entries`."""
    return [Reading(at, (300 + at / 2) * 2**20, first_entries) for at in range(20)]


@pytest.fixture
def record():
    answered = Told(Ask("whole cache", "/"), 200, "a", answer="text")
    return Record(
        kinds=("whole cache",),
        told=[
            answered,
            Told(Ask("mistake", "/"), 429, "b"),
            Told(Ask("chat", "/", leaves="at once"), left=True),
            Told(Ask("mistake", "/"), 404, "d"),
        ],
        log=[
            line("a", outcome="completed"),
            line("b", 429),
            line("d", 404),
            line("c", 499, outcome="aborted"),
        ],
        jobs=[Job("completed", 1, [Told(Ask("job row", "/"), 200, "0", answer="text")], 1)],
        engine_outcomes={"a": "completed", "c": "aborted", "row": "completed"},
        health_seconds=[0.01] * 200 + [5],
        readings=readings(first_entries=0),  # no more than a history that is filling
        metrics={
            **dict.fromkeys(("requests_open", "sequences_running", "sequences_waiting"), 0),
            "kv_cache_used_tokens": 0,
            "kv_cache_tokens": 640,
            "preemptions_total": 1,
            "step_seconds_count": 5000,
            COMPLETED: 2,
            'requests_total{outcome="aborted"}': 1,
            'refusals_total{status="429"}': 1,
        },
        solo=[(answered, Told(answered.ask, answer="text"))],
    )


ONCE = "Every request ends once"
FAULTS = [
    (None, lambda r: None),
    ("The load was hard", lambda r: r.metrics.update(preemptions_total=0)),
    ("The load was hard", lambda r: setattr(r.told[3], "ask", Ask("chat", "/"))),
    ("No 500", lambda r: r.log.append({"level": "info", "message": "", "status": 500})),
    ("No 500", lambda r: r.log.append({"level": "info", "message": "", "outcome": "failed"})),
    ("No 500", lambda r: r.told.append(Told(Ask("errand", "/health", leaves="in headers"), 503))),
    ("No 500", lambda r: r.log.append({"level": "error", "message": "Traceback"})),
    ("No 500", lambda r: r.log.append({"level": "info", "message": PRIVATE_WORD})),
    (ONCE, lambda r: setattr(r.told[1], "problem", "TimeoutError()")),
    (ONCE, lambda r: r.log.append(r.log[0])),
    (ONCE, lambda r: r.log.pop()),
    (ONCE, lambda r: r.log[0].update(outcome="aborted")),
    (ONCE, lambda r: r.metrics.update({COMPLETED: 3})),
    (ONCE, lambda r: r.engine_outcomes.update(a="aborted", c="completed")),
    (ONCE, lambda r: setattr(r.jobs[0], "good_rows", 2)),
    ("Answers equal solo runs", lambda r: setattr(r.solo[0][1], "answer", "other")),
    ("/health is quick", lambda r: r.health_seconds.extend([0.1] * 3)),
    ("Memory is flat", lambda r: setattr(r, "readings", readings(first_entries=4000))),
    ("Every block is free", lambda r: r.metrics.update(kv_cache_used_tokens=16)),
]


@pytest.mark.parametrize(("name", "spoil"), FAULTS)
def test_a_fault_fails_its_own_check(record, name, spoil):
    spoil(record)
    assert {each for each, check in CHECKS.items() if check(record)[1]} == {name} - {None}
    assert report(record, timed=True) == (name is None)
    assert report(record, timed=False) == (name in (None, "/health is quick"))


@pytest.mark.parametrize("endings", [[], [None], ["stop", "stop"], ["stop", None]])
def test_an_answer_needs_one_ending_and_nothing_after_it(endings):
    with pytest.raises(ValueError, match="answer"):
        answer_digest([{"choices": [{"index": 0, "finish_reason": each}]} for each in endings])
