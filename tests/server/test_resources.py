"""Seats, memory and the queue, with clients that leave, stall or come all at once.

Steps are let through one at a time where the order matters, so nothing here depends on speed.
"""

import gc
import itertools
import json
import socket
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event, current_thread

import openai
import pytest

from paceline.scheduling import Request
from paceline.server import flow, relay
from tests.routes import ROUTES, STREAMING, error_message
from tests.serving import events, read_reply, wait_until

ABORTED = 'requests_total{outcome="aborted"}'
FAILED = 'requests_total{outcome="failed"}'
LONG = {"max_tokens": 1000, "ignore_eos": True}


def assert_idle(server):
    server.wait_for("requests_open", 0)
    for gauge in ("sequences_running", "sequences_waiting", "kv_cache_used_tokens"):
        server.wait_for(gauge, 0)


def streamed_text(text):
    return "".join(chunk["choices"][0]["text"] for chunk in events(text))


@pytest.mark.parametrize(
    ("route", "stream", "phase"),
    [
        *itertools.product(["completions"], [True, False], ["queued", "prefill", "decode"]),
        ("chat", True, "queued"),
        ("tgi", True, "decode"),
        ("tgi", False, "prefill"),
        ("decision", False, "prefill"),
    ],
)
def test_a_departed_client_frees_its_seat_at_the_next_step(serve, tiny_model, route, stream, phase):
    seats, steps = 1 if phase == "queued" else 2, 12 if phase == "decode" else 2
    server = serve(tiny_model(), max_num_seqs=seats, max_num_batched_tokens=16, policy="continuous")
    alone = server.complete("stay", max_tokens=40, ignore_eos=True).json()["choices"][0]["text"]
    server.gate.hold()
    stays = server.send("stay", max_tokens=40, ignore_eos=True, stream=True)
    server.gate.wait_until_held()
    leaves = server.send("x" * 100, route, stream=stream, **LONG)
    server.wait_for("requests_open", 2)
    server.gate.allow(steps)
    server.gate.wait_until_held()
    rows = server.gate.steps[-1]
    assert ("queued" if len(rows) == 1 else "prefill" if rows[1][0] < 100 else "decode") == phase

    leaves.close()
    wait_until(lambda: server.awaited == 1)
    server.gate.allow(1)  # the step that was already under way
    server.gate.wait_until_held()
    metrics = server.metrics()
    assert (metrics[ABORTED], metrics["sequences_running"], metrics["sequences_waiting"]) == (
        1,
        1,
        0,
    )
    assert metrics["kv_cache_used_tokens"] <= 32

    server.gate.allow()
    assert streamed_text(read_reply(stays)[1]) == alone
    assert_idle(server)


def test_a_client_that_leaves_halfway_through_its_body_is_no_error(serve, tiny_model, caplog):
    server = serve(tiny_model())
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
    server.wait_for('refusals_total{status="499"}', 1)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_past_the_limit_comes_a_429_that_waits_for_no_step(serve, tiny_model):
    server = serve(tiny_model(), max_concurrent_requests=16)
    server.gate.hold()
    forms = itertools.cycle(itertools.product(ROUTES, [True, False]))
    sent = list(itertools.islice(forms, 200))
    connections = [server.send("hi", route, max_tokens=2, stream=stream) for route, stream in sent]
    server.wait_for('refusals_total{status="429"}', 184)
    with pytest.raises(openai.RateLimitError, match="16") as refusal:
        server.openai.completions.create(model="lab", prompt="hi")
    assert refusal.value.response.headers["retry-after"] == "1"

    server.gate.allow()
    replies = list(map(read_reply, connections))
    assert Counter(status for status, _ in replies) == {200: 16, 429: 184}
    for (route, _), (status, text) in zip(sent, replies, strict=True):
        assert status == 200 or "16 requests" in error_message(route, text)
    assert server.complete("hi").status_code == 200


def test_a_reader_that_never_reads_is_dropped_and_delays_nobody(serve, tiny_model, monkeypatch):
    monkeypatch.setattr(relay, "MAX_UNREAD_TOKENS", 500)
    server = serve(tiny_model())
    silent = server.send("hi", stream=True, n=8, **LONG)
    assert server.complete("hello", max_tokens=50, ignore_eos=True).status_code == 200
    server.wait_for(ABORTED, 1)
    assert_idle(server)
    *chunks, last = events(read_reply(silent)[1])
    assert 500 <= len(chunks) < 4000
    assert "500 tokens behind" in last["error"]["message"]


@pytest.mark.parametrize(
    ("cache", "count", "prompt", "answer"), [(1024, 4, 180, 200), (128, 3, 40, 80)]
)
def test_a_full_cache_fails_nobody(serve, tiny_model, cache, count, prompt, answer):
    server = serve(tiny_model(), kv_cache_tokens=cache)
    options = {"max_tokens": answer, "ignore_eos": True, "logprobs": 0}

    def ask(at):
        return server.complete([10 + at] * prompt, **options).json()

    server.gate.hold()
    with ThreadPoolExecutor(count) as pool:
        pending = pool.map(ask, range(count))
        server.wait_for("requests_open", count)
        server.gate.allow()
        replies = list(pending)
    preemptions = sum(reply["timing"]["preemptions"] for reply in replies)
    assert 0 < preemptions <= 3 * count
    assert server.metrics()["preemptions_total"] == preemptions
    assert [reply["choices"] for reply in replies] == [ask(at)["choices"] for at in range(count)]


def test_flex_is_background_work_and_yields_its_place(serve, tiny_model):
    server = serve(tiny_model(), max_num_seqs=1)
    server.gate.hold()
    first = server.send([3], max_tokens=1)
    server.gate.wait_until_held()
    with ThreadPoolExecutor() as pool:
        flex = pool.submit(server.complete, [4] * 5, max_tokens=1, service_tier="flex")
        server.wait_for("requests_open", 2)
        usual = pool.submit(server.complete, [5] * 9, max_tokens=1)
        server.wait_for("requests_open", 3)
        server.gate.allow()
    assert read_reply(first)[0] == 200
    assert server.gate.steps[1:] == [[(0, 9)], [(0, 5)]]
    assert [r.result().json()["service_tier"] for r in (flex, usual)] == ["flex", "default"]


def test_one_busy_user_does_not_shut_out_another(serve, tiny_model):
    server = serve(tiny_model(), max_num_seqs=4)
    server.gate.hold()
    options = {"max_tokens": 50, "ignore_eos": True}
    connections = [server.send([4] * 5, user="busy", **options) for _ in range(20)]
    server.wait_for("requests_open", 20)
    connections.append(server.send([5] * 9, max_tokens=1, user="quiet"))
    server.wait_for("requests_open", 21)
    server.gate.allow()
    assert {read_reply(connection)[0] for connection in connections} == {200}
    assert any((0, 9) in step for step in server.gate.steps[:10])  # before any answer has ended


def test_nothing_is_kept_of_answers_aborts_or_errors(serve, tiny_model, monkeypatch):
    for bound in ("MOST_REQUESTS", "MOST_STEPS"):  # so that the warm-up fills the history too
        monkeypatch.setattr(f"paceline.telemetry.history.{bound}", 8)
    server = serve(tiny_model(), kv_cache_tokens=512)

    def objects_after(rounds):
        for at in rounds:
            prompt = [3 + at % 250, 3 + at // 250] * 20
            leaves = server.send(prompt, stream=True, **LONG)
            assert read_reply(server.send(prompt[1:], max_tokens=3, stream=at % 2 == 0))[0] == 200
            assert read_reply(server.send(prompt, top_p=7))[0] == 400
            leaves.close()
        assert_idle(server)
        server.gate.steps.clear()
        # A request's tokens must not wait for a collection, which goes by counts and not by bytes.
        assert sum(type(each) is Request for each in gc.get_objects()) - earlier < 5
        gc.collect()
        return len(gc.get_objects())

    gc.collect()
    earlier = sum(type(each) is Request for each in gc.get_objects())
    gc.disable()
    try:
        warm = objects_after(range(50))
        assert objects_after(range(50, 200)) - warm < 75  # one object for each round would be 150
    finally:
        gc.enable()


def test_health_answers_in_the_middle_of_a_step(serve, tiny_model):
    server = serve(tiny_model())
    server.gate.hold()
    prefill = server.send([5] * 1800, max_tokens=1)
    server.gate.wait_until_held()
    assert server.http.get("/health").json()["status"] == "ready"
    server.gate.allow()
    assert read_reply(prefill)[0] == 200


def test_a_step_that_raises_fails_only_its_own_requests(serve, tiny_model, caplog):
    server = serve(tiny_model(), max_num_seqs=2, policy="continuous")
    server.gate.hold()
    stream = server.send([5] * 40, stream=True, **LONG)
    server.wait_for("requests_open", 1)
    whole = server.send("b", **LONG)
    server.wait_for("requests_open", 2)
    queued = server.send([5] * 40, max_tokens=4)
    server.wait_for("requests_open", 3)
    server.gate.allow(3)
    server.gate.wait_until_held()
    server.gate.error = MemoryError("out of scratch space")
    server.gate.allow(1)
    server.gate.wait_until_held()
    server.gate.error = None
    server.gate.allow()

    *chunks, last = events(read_reply(stream)[1])
    assert (len(chunks), last["error"]["type"]) == (3, "server_error")
    assert (read_reply(whole)[0], read_reply(queued)[0]) == (500, 200)
    assert "out of scratch space" in caplog.text
    assert server.metrics()[FAILED] == 2
    assert server.http.get("/health").status_code == 200
    assert_idle(server)


@pytest.mark.parametrize("route", ROUTES)
def test_a_failed_request_is_told_in_its_routes_shape_and_can_be_looked_up(
    serve, tiny_model, route
):
    server = serve(tiny_model())
    server.gate.error = RuntimeError("broken")
    for stream in {False, route in STREAMING}:
        reply = server.complete("hi", route, stream=stream)
        assert reply.status_code == (200 if stream else 424 if route == "tgi" else 500)
        assert "step failed" in error_message(route, reply.text)
        story = server.http.get(f"/requests/{reply.headers['x-request-id']}").json()
        assert story["request"]["failure"] == "error"
    assert_idle(server)


def test_health_fails_while_every_step_does(serve, tiny_model):
    server = serve(tiny_model())
    server.gate.error = RuntimeError("broken")
    for _ in range(3):
        assert server.http.get("/health").status_code == 200
        with pytest.raises(openai.APIError, match="step"):
            list(server.openai.completions.create(model="lab", prompt="hi", stream=True))
    assert server.http.get("/health").status_code == 503
    server.gate.error = None
    assert server.complete("hi").status_code == 200
    assert server.http.get("/health").status_code == 200


def test_a_step_that_hangs_gives_503_until_it_returns(serve, tiny_model, monkeypatch):
    server = serve(tiny_model())
    server.gate.hold()
    running = server.send("a", stream=True)
    server.gate.wait_until_held()
    queued = server.send("b")
    server.wait_for("requests_open", 2)
    with monkeypatch.context() as patch:
        patch.setattr("paceline.engine.watchdog.STALL_SECONDS", 0.01)
        patch.setattr("paceline.engine.watchdog.GIVE_UP_FACTOR", 10**6)
        assert "no progress" in events(read_reply(running)[1])[0]["error"]["message"]
        assert read_reply(queued)[0] == 503
        assert server.http.get("/health").status_code == server.complete("c").status_code == 503

    server.gate.allow()
    server.wait_for(FAILED, 2)
    assert server.http.get("/health").status_code == server.complete("c").status_code == 200
    assert_idle(server)


def test_a_long_prompt_is_tokenised_while_others_are_served(serve, tiny_model, monkeypatch):
    server = serve(tiny_model())
    encode, began, go_on = server.engine.model.tokenizer.encode, Event(), Event()

    def slow_encode(text, *how):
        if len(text) > 1000:
            began.set()
            go_on.wait()
        return encode(text, *how)

    monkeypatch.setattr(server.engine.model.tokenizer, "encode", slow_encode)
    long = server.send("é" * 1001, max_tokens=1)
    began.wait()
    try:
        assert server.complete("hi").status_code == 200
    finally:
        go_on.set()
    assert read_reply(long)[0] == 200


@pytest.mark.parametrize("stream", [True, False])
def test_many_logprobs_are_written_beside_the_event_loop_and_a_token_at_a_time(
    serve, tiny_model, monkeypatch, stream
):
    server, written = serve(tiny_model()), []

    def to_json(value):
        text = json.dumps(value)
        written.append((current_thread().name, len(text)))
        return text

    for module in ("protocols.wire", "protocols.openai.replies"):
        monkeypatch.setattr(f"paceline.{module}.to_json", to_json)
    reply = server.complete([5] * 200, echo=True, logprobs=20, max_tokens=1, stream=stream)
    (document,) = events(reply.text) if stream else [reply.json()]
    assert len(document["choices"][0]["logprobs"]["top_logprobs"]) == 201
    assert all(thread.startswith("paceline-reply") for thread, _ in written)
    assert stream or max(size for _, size in written) < len(reply.text) / 10


def test_work_that_waits_for_a_thread_is_dropped_when_its_client_leaves(
    serve, tiny_model, monkeypatch
):
    server, go_on = serve(tiny_model()), Event()
    compiled = []
    monkeypatch.setattr(server.engine.compiler, "_compile", compiled.append)
    workers = [flow._text_worker, *[server.engine.compiler._workers] * 2]
    for worker in workers:
        worker.submit(go_on.wait)
    try:
        for route in ROUTES:
            server.send("long " * 500, route).close()
        server.send("hi", response_format={"type": "json_object"}).close()
        server.wait_for('refusals_total{status="499"}', len(ROUTES) + 1)
    finally:
        go_on.set()
    server.engine.compiler._workers.shutdown()
    assert compiled == []


def test_behind_a_backlog_of_prompts_a_stream_goes_on_and_a_leavers_body_is_let_go(
    serve, tiny_model, monkeypatch
):
    server, go_on, waiting = serve(tiny_model()), Event(), []
    real = flow.text_work

    def noting(request, work, long, **how):
        waiting.extend([weakref.ref(work)] * long)
        return real(request, work, long, **how)

    monkeypatch.setattr(flow, "text_work", noting)
    flow._text_worker.submit(go_on.wait)
    try:
        with server.send("long " * 1000):
            [work] = wait_until(lambda: waiting)
        wait_until(lambda: gc.collect() >= 0 and work() is None)
        reply = server.complete("a", max_tokens=30, logprobs=20, n=16, stream=True)
        assert reply.text.endswith("data: [DONE]\n\n")
    finally:
        go_on.set()
