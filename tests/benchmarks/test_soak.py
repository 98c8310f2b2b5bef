"""Each of the soak's checks fails when, and only when, its own fault is in the record."""

import asyncio

import pytest

from benchmarks.harness.server import Server
from benchmarks.soak.__main__ import report
from benchmarks.soak.checks import CHECKS, Job, Reading, Record
from benchmarks.soak.exchange import Told, answer_digest, tell
from benchmarks.soak.load import Load
from benchmarks.soak.traffic import OTHER_MODELS, PRIVATE_WORD, Ask, Traffic

COMPLETED = 'requests_total{outcome="completed"}'


def line(id, status=200, **more):
    return {"level": "info", "message": "request", "id": id, "path": "/", "status": status, **more}


def readings(first_entries):
    """Memory grows by 4 MiB in the second half, and the history from `first_entries`."""
    return [Reading(at, (300 + at / 2) * 2**20, first_entries) for at in range(20)]


@pytest.fixture
def record():
    answered = Told(Ask("whole cache", "/"), 200, "a", answer="text")
    answered.drafted_tokens, answered.accepted_tokens = 3, 1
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
        history_entries=4004,
        metrics={
            **dict.fromkeys(("requests_open", "sequences_running", "sequences_waiting"), 0),
            "kv_cache_used_tokens": 0,
            "kv_cache_tokens": 640,
            "preemptions_total": 1,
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
    ("The load was hard", lambda r: setattr(r.told[0], "accepted_tokens", 0)),
    ("The load was hard", lambda r: setattr(r, "warm_up", 1)),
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


def test_an_ollama_stream_needs_one_last_line_and_may_have_keep_alives():
    def digest(*said):
        lines = ({"response": text, "done": False} if text != "." else last for text in said)
        return answer_digest([*lines])

    last = {"response": "", "done": True, "done_reason": "stop"}
    assert digest("a", ".") == digest("", "a", "", ".") != digest("b", ".")
    for said in ("a", "a..", ".a"):
        with pytest.raises(ValueError, match="endings"):
            digest(*said)


def test_the_other_models_and_ollamas_requests_are_compared_and_counted(application, smol):
    traffic = Traffic(seed=1)
    load = Load(Server(application.port, application.process.pid, 0), [smol.name, *OTHER_MODELS], 1)
    for kind in traffic.kinds[traffic.kinds.index("repetition") :]:
        ask = traffic.good(kind)
        first, again = (asyncio.run(tell(application.port, ask))[0] for _ in range(2))
        assert first.problem is None and first.answer == again.answer is not None, kind
        asyncio.run(load._look_back())
        assert load.record.engine_outcomes[first.id] == "completed"
    assert load.record.history_entries > load.record.counted("requests_total")["completed"] >= 14
