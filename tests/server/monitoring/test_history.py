import json

import pytest

from paceline import simulate
from paceline.telemetry import history
from paceline.telemetry.run import run_of_document
from tests.serving import read_reply, wait_until

START = list(range(100, 140))


@pytest.fixture
def small(serve, tiny_model):
    return serve(tiny_model(), policy="continuous", max_num_seqs=1)


def recent(server, **query):
    return run_of_document(server.http.get("/run", params=query).json(), "the server")


def answer(server, prompt, **body):
    return server.complete(prompt, **{"max_tokens": 3, "ignore_eos": True, **body}).json()


def test_the_recent_past_is_a_run_with_no_text_that_replays(small):
    assert recent(small).summary.requests == 0
    replies = [answer(small, [*START, n], user="ann@example.com") for n in (1, 2)]
    replies += [answer(small, "private words")]
    text = small.http.get("/run").text
    assert "private" not in text and "ann@" not in text
    run = recent(small)
    assert [request.id for request in run.requests] == [reply["id"] for reply in replies]
    assert [request.user for request in run.requests] == ["user1", "user1", None]
    assert [request.prefix for request in run.requests] == [((1, 32),), ((1, 32),), ()]
    assert [step.prefill for step in run.steps[:4:3]] == [
        {replies[0]["id"]: 41},
        {replies[1]["id"]: 9},
    ]
    assert run.steps[2].finished == [replies[0]["id"]]
    assert run.requests[0].max_gap == pytest.approx(
        max(run.steps[n + 1].end - run.steps[n].end for n in (0, 1)), abs=1e-4
    )
    assert run.settings["max_num_seqs"] == 1 and run.measurement["cost"]
    again = simulate(run, cost="step=0.00001")
    assert [request.cached_tokens for request in again.requests] == [0, 32, 0]
    assert recent(small, steps=2).steps == run.steps[-2:]
    assert recent(small, last="0s").requests == []
    assert small.http.get("/run?last=soon").status_code == 400


def test_a_request_tells_its_story_while_open_and_after(small):
    small.gate.hold()
    first = small.send([1, 2], max_tokens=4, ignore_eos=True)
    small.gate.wait_until_held()
    second = small.send([3, 4], max_tokens=2, ignore_eos=True)
    wait_until(lambda: small.awaited == 2)
    small.gate.allow(1)
    running, waiting = wait_until(lambda: len(found := recent(small).open) == 2 and found)
    assert "still answering" in small.http.get(f"/requests/{running.id}").json()["story"]
    assert "still waiting" in small.http.get(f"/requests/{waiting.id}").json()["story"]
    small.gate.allow()
    read_reply(first)
    reply = json.loads(read_reply(second)[1])
    told = small.http.get(f"/requests/{reply['id']}").json()
    assert told["timing"]["queue_ms"] == pytest.approx(reply["timing"]["queue_ms"], abs=0.001)
    assert "every seat was taken" in told["story"]
    assert len(told["steps"]) == 2
    assert small.http.get("/requests/unknown").status_code == 404


def test_an_answer_that_a_static_batch_holds_says_so(serve, tiny_model):
    server = serve(tiny_model(), policy="static")
    server.gate.hold()
    sent = []
    for tokens in 1, 1, 9:  # the first is a batch of its own, behind which the others gather
        sent.append(server.send([3, 4], max_tokens=tokens, ignore_eos=True))
        wait_until(lambda: server.awaited == len(sent) and server.gate.waiting)
    server.gate.allow(3)
    server.gate.wait_until_held()
    stories = [server.http.get(f"/requests/{r.id}").json()["story"] for r in recent(server).open]
    assert "must stay until its batch ends" in stories[0] and "still answering" in stories[1]
    server.gate.allow()
    assert [read_reply(connection)[0] for connection in sent] == [200] * 3


def test_failed_and_abandoned_requests_are_kept_as_failures(small):
    small.gate.error = RuntimeError("broken")
    small.complete([1])
    small.gate.error = None
    small.gate.hold()
    with small.send([1], max_tokens=50, ignore_eos=True):
        small.gate.wait_until_held()
    wait_until(lambda: not small.awaited)
    small.gate.allow()
    wait_until(lambda: recent(small).summary.failures == {"error": 1, "aborted": 1})
    stories = [small.http.get(f"/requests/{r.id}").json()["story"] for r in recent(small).requests]
    assert "failed after" in stories[0] and "client left" in stories[1]


@pytest.mark.parametrize(("limit", "value"), [("MOST_REQUESTS", 2), ("MOST_BYTES", 16)])
def test_the_oldest_is_forgotten(serve, tiny_model, monkeypatch, limit, value):
    monkeypatch.setattr(history, limit, value)
    monkeypatch.setattr(history, "MOST_STEPS", 5)
    server = serve(tiny_model())
    ids = [answer(server, [n])["id"] for n in range(4)]
    run = recent(server)
    assert [request.id for request in run.requests] == ids[2:]
    assert len(run.steps) == 5
    assert server.http.get(f"/requests/{ids[0]}").status_code == 404


def test_requests_that_found_the_queue_full_are_counted_diagnosed_and_replayed(serve, tiny_model):
    server = serve(tiny_model(), max_concurrent_requests=1)
    server.gate.hold()
    first = server.send(START, max_tokens=2, ignore_eos=True)
    server.gate.wait_until_held()
    assert [server.complete([1, 2]).status_code for _ in range(3)] == [429] * 3
    server.gate.allow()
    read_reply(first)
    wait_until(lambda: not recent(server).open)
    run = recent(server)
    assert [request.failure for request in run.requests] == [None, *["queue_full"] * 3]
    assert run.summary.failures == {"queue_full": 3}
    assert run.summary.diagnosis.cause is not None
    again = simulate(run, cost="step=0.00001", max_concurrent_requests=4)
    assert [request.prompt_tokens for request in again.requests] == [len(START)] * 4
    assert "3 requests were refused unread" in again.simulation["notes"][0]
