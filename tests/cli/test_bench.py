"""`paceline bench` against a server with known service times.

A busy machine only adds time, so real times get lower bounds.
"""

import asyncio
import json
import os
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
from aiohttp import web

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
END = {"choices": [{"delta": {}, "finish_reason": "length"}]}


def token(text="a"):
    return {"choices": [{"delta": {"content": text}}]}


def usage(tokens):
    return {"choices": [], "usage": {"prompt_tokens": 8, "completion_tokens": tokens}}


class Known:
    """Serves one request at a time. `script` is events to send, and seconds between them."""

    def __init__(self):
        self.script = [token(), END, usage(1)]
        self.reply = lambda request, body: None  # a response here takes the script's place
        self.seen = []
        self._turn = asyncio.Lock()

    async def handle(self, request):
        body = await request.json()
        self.seen.append((request.path, body))
        if (response := self.reply(request, body)) is not None:
            return response
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async with self._turn:
            for item in self.script:
                if isinstance(item, float):
                    await asyncio.sleep(item)
                else:
                    await response.write(f"data: {json.dumps(item)}\r\n\r\n".encode())
        return response


@pytest.fixture
def known():
    server, loop, app = Known(), asyncio.new_event_loop(), web.Application()
    app.router.add_post("/{path:.*}", server.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield server
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def bench(paceline, known):
    def run(arguments, error=None):
        outcome = paceline(f"bench {known.url} {arguments} -o run.json")
        assert outcome.error == error
        return json.loads(Path("run.json").read_text()), " ".join(outcome.out.split())

    return run


def test_the_first_token_is_the_first_content_and_counts_come_from_usage(known, bench):
    known.script = [ROLE, 0.05, token("three whole tokens"), 0.04, token(), END, usage(4)]
    run, printed = bench("--clients 1 --requests 4")
    assert (run["source"], run["summary"]["requests"]) == ("bench", 4)
    for request in run["requests"]:
        assert request["output_tokens"] == 4
        assert request["ttft"] >= 0.05 and request["latency"] >= 0.09
        assert request["mean_gap"] == pytest.approx(request["max_gap"] / 3, abs=1e-5)
    assert min(request["latency"] for request in run["requests"]) < 0.18
    assert "shares the server's CPU" in printed


def test_accepted_drafts_are_no_gaps_and_waits_for_other_models_are_kept(known, bench):
    timing = {"queue_ms": 9, "prefill_ms": 1, "decode_ms": 1, "other_models_ms": 5, "load_ms": 4}
    timing |= {"drafted_tokens": 3, "accepted_tokens": 3}
    known.script = [token(), 0.04, *[token()] * 4, END, usage(5) | {"timing": timing}]
    run, _ = bench("--clients 1 --requests 1")
    [request] = run["requests"]
    assert run["summary"]["gap"]["p50"] == request["max_gap"]
    assert (request["other_models"], request["loading"]) == (0.005, 0.004)


def test_an_open_loop_shows_the_queue_of_a_slow_server(known, bench):
    known.script = [0.03, token(), END, usage(1)]
    run, printed = bench("--rate 200 --arrivals constant --requests 20")
    assert [r["arrival"] for r in run["requests"]] == pytest.approx([n / 200 for n in range(20)])
    assert run["summary"]["latency"]["max"] >= 20 * 0.03 - 19 / 200
    assert run["summary"]["overloaded"] and "Overloaded" in printed


def test_a_late_send_counts_as_waiting_and_is_owned_up_to(bench, monkeypatch):
    from paceline.capacity.loadgen.bodies import Bodies

    of = Bodies.of
    monkeypatch.setattr(Bodies, "of", lambda *given: time.sleep(0.04) or of(*given))
    run, printed = bench("--rate 1000 --arrivals constant --requests 5")
    assert run["requests"][-1]["ttft"] >= 5 * 0.04 - 0.004
    assert "was itself late" in printed


def test_it_finds_the_knee_of_a_known_server(known, bench):
    known.script = [0.02, token(), END, usage(1)]
    run, printed = bench("--latency 2s --arrivals constant --duration 500ms --think-time 10s")
    knee = run["knee"]
    assert knee["baseline"]["latency"][0] >= 0.02
    # It can do 50 a second at best, and fewer by as much as this machine is slow just now.
    assert 0.5 / knee["baseline"]["latency"][1] <= knee["capacity"] <= 52.5
    assert knee["sizing"]["rate"] == pytest.approx(0.7 * knee["capacity"])
    assert "overload" in printed and "p90 needs 50 requests" in printed and "Users" in printed


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Server-Timing": "queue;dur=12.5, inference;dur=30, total;dur=50"}, 0.0125),
        ({"Server-Timing": 'inference;desc="model";dur=30, total;dur=50'}, 0.02),
        ({"x-queue-time": "7", "x-inference-time": "30"}, 0.007),
    ],
)
def test_timing_headers_split_the_latency(known, bench, headers, wait):
    known.reply = lambda *_: web.json_response(usage(2), headers=headers)
    summary = bench("--clients 1 --requests 2 --no-stream")[0]["summary"]
    assert (summary["wait"]["p50"], summary["inference"]["p50"]) == (wait, 0.03)
    assert summary["ttft"]["p50"] is None


@pytest.mark.parametrize(
    ("script", "failure", "words"),
    [
        ([ROLE, token("a b c"), {"error": {"message": "no memory"}}], "error", "no memory"),
        ([token()], "error", "stopped before its answer had ended"),
        ([token(), 9.0], "timeout", "in time"),
        ([{"error": "busy", "error_type": "overloaded"}], "queue_full", "busy"),
    ],
)
def test_a_stream_that_goes_wrong_is_a_failed_request(known, paceline, script, failure, words):
    known.script = script
    timeout = "300ms" if failure == "timeout" else "30s"
    outcome = paceline(f"bench {known.url} --clients 2 --requests 2 --timeout {timeout} -o r.json")
    assert json.loads(Path("r.json").read_text())["summary"]["failures"] == {failure: 2}
    assert "every request failed" in outcome.error and words in outcome.error


def test_it_adapts_to_a_server_with_only_chat_and_no_extensions(known, bench):
    def strict(request, body):
        if request.path != "/v1/chat/completions":
            return web.Response(status=404)
        return web.Response(status=400) if "ignore_eos" in body else None

    known.reply, known.script = strict, [token(), token(), END]
    run, printed = bench("--clients 1 --requests 2")
    assert [request["output_tokens"] for request in run["requests"]] == [2, 2]
    assert "chunks are counted as tokens" in printed


def test_real_prompts_are_sent_and_never_stored_or_repeated(known, bench):
    Path("prompts.jsonl").write_text('{"prompt": "secret one"}\n{"turns": ["secret two"]}\n')
    bench("--prompts prompts.jsonl --clients 1 --requests 3")
    sent = [body["messages"][0]["content"] for _, body in known.seen[-3:]]
    assert [text.split()[-1] for text in sent] == ["one", "two", "one"]
    assert len(set(sent)) == 3
    assert "secret" not in Path("run.json").read_text()


def test_a_workload_keeps_its_lengths_and_shared_starts_and_stops_in_time(known, bench):
    Path("load.csv").write_text(
        "arrival,prompt_tokens,output_tokens,prefix_id,prefix_tokens\n"
        "50,30,7,p,20\n50.05,40,9,p,20\n5000,9,9,,\n"
    )
    _, printed = bench("load.csv --duration 1s")
    first, second = sorted((body["prompt"].split() for _, body in known.seen[-2:]), key=len)
    assert (len(first), len(second)) == (30, 40)
    assert first[:20] == second[:20] and first[20:30] != second[20:30]
    assert {body["max_tokens"] for _, body in known.seen[-2:]} == {7, 9}
    assert "--duration allowed 2 of the 3 requests" in printed


def test_ctrl_c_reports_what_it_has(known, bench):
    def interrupt(*_):
        if len(known.seen) == 5:  # after the probe and three requests
            known.script = [9.0]
            os.kill(os.getpid(), signal.SIGINT)

    known.reply = interrupt
    run, printed = bench("--clients 1 --requests 1000", error=130)
    assert run["summary"]["requests"] == 3
    assert "Interrupted after 3 replies" in printed


@pytest.mark.parametrize(
    ("reply", "arguments", "message"),
    [
        ({"status": 401}, "", "needs an API key"),
        ({"status": 403}, "--api-key wrong", "refused the API key"),
        ({"status": 404, "text": '{"error": {"message": "no model x"}}'}, "", "404: no model x"),
        ({"status": 307, "headers": {"Location": "/else"}}, "", "HTTP 307"),
        ({"text": "<html>\n</html>"}, "", "other than a stream"),
        ({"text": "data: nonsense\n\n"}, "", "'nonsense' where a JSON object belongs"),
        ({"text": 'data: {"token": {}}\n\n'}, "", "have no `choices`"),
        ({"text": "{}"}, "--questions 2", "no `answers`"),
        ({}, "--gap 1s --no-stream", "--gap needs streams"),
        ({}, "--rate 1,2", "--rate takes one value"),
        ({}, "--percentile 0.9", "--percentile must be from 1"),
        ({}, "--headroom 30", "--headroom must be"),
        ({}, "examples/seats-700.csv --ttft 1s", "all arrive together"),
        ({}, "-o no/run.json", "cannot write"),
    ],
)
def test_a_mistake_gets_one_line_and_no_figures(known, paceline, reply, arguments, message):
    known.reply = lambda *_: web.Response(**reply)
    outcome = paceline(f"bench {known.url} {arguments}")
    assert message in outcome.error
    assert "\n" not in outcome.error and outcome.out == ""


def test_a_url_that_leads_nowhere_gets_one_line(paceline):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        outcome = paceline(f"bench 127.0.0.1:{unused.getsockname()[1]}/v1")
    assert outcome.error.endswith("connection refused") and outcome.out == ""
    assert "is not a URL" in paceline("bench ftp://127.0.0.1").error
