import asyncio
import json
import logging
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.server.http import logs
from tests.serving import events, wait_until


def test_a_request_gets_one_line_with_its_id_and_timing(server):
    reply = server.complete("one, two,", max_tokens=3).json()
    line = wait_until(lambda: re.search(f".* id={reply['id']} .*", server.log))[0]
    fields = dict(pair.split("=") for pair in line.split()[1:])
    assert server.log.count(reply["id"]) == 1
    assert (
        fields.items() >= {"path": "/v1/completions", "status": "200", "output_tokens": "3"}.items()
    )
    for name in ("queue_ms", "prefill_ms", "decode_ms", "ttft_ms"):
        assert float(fields[name]) == pytest.approx(reply["timing"][name], abs=0.06)
    assert float(fields["total_ms"]) >= reply["timing"]["total_ms"] - 0.06


def test_json_logs_tell_every_ending_and_no_text_or_key(serve_command, tiny_model):
    key, secret = "key-Zq81", "prompt-Xv27"
    options = ("--api-key", key, "--log-format", "json")
    origins = (
        "--cors-allow-origin",
        "https://a.example",
        "--cors-allow-origin",
        "https://b.example",
    )
    server = serve_command("--model-id", tiny_model(), *options, *origins)
    http = server.http
    wrong_key = http.get(f"/v1/models?key={key}", headers={"Authorization": f"Bearer {key}x"})
    http.headers["Authorization"] = f"Bearer {key}"
    whole = server.complete(secret, user=secret, stop=secret, logit_bias={"70": 100}, max_tokens=9)
    answer = whole.json()["choices"][0]["text"]
    stream = server.complete(secret, stream=True)
    quoted = server.complete(secret, temperature=secret)
    assert secret in quoted.text
    tgi = http.post("/generate", json={"inputs": secret, "parameters": {"max_new_tokens": 1}})
    question = {"model": "jev-latest", "state": secret, "questions": {secret: {"type": "noul"}}}
    decision = http.post("/v1/systemone", json=question)
    forged = http.get("/a%0Ab")
    endless = {"prompt": secret, "stream": True, "max_tokens": 2000, "n": 64, "ignore_eos": True}
    with http.stream("POST", "/v1/completions", json=endless) as left:
        pass
    wait_until(lambda: "aborted" in server.log)
    first_origin = http.get("/health", headers={"Origin": "https://a.example"})
    assert first_origin.headers["access-control-allow-origin"] == "https://a.example"
    metrics, run = http.get("/metrics"), http.get("/run")
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait() == 0

    lines = [json.loads(line) for line in server.log.splitlines()]
    told = [(r["id"], r["status"], r.get("outcome")) for r in lines if r["message"] == "request"]
    assert told == [
        (reply.headers["x-request-id"], status, outcome)
        for reply, status, outcome in (
            (wrong_key, 401, None),
            (whole, 200, "completed"),
            (stream, 200, "completed"),
            (quoted, 400, None),
            (tgi, 200, "completed"),
            (decision, 200, "completed"),
            (forged, 404, None),
            (left, 200, "aborted"),
        )
    ]
    assert events(stream.text)[0]["id"] == told[2][0]
    assert len(answer) == 9
    for private in (key, secret, answer):
        assert private not in server.log + metrics.text + run.text


@pytest.mark.parametrize("wanted", [True, False])
def test_the_request_log_can_be_turned_off(serve, tiny_model, caplog, wanted):
    caplog.set_level(logging.INFO, "paceline")
    server = serve(tiny_model(), request_log=wanted)
    assert server.http.get("/info").headers["x-request-id"]
    server.close()
    assert ("request" in caplog.messages) == wanted


@pytest.mark.parametrize("formatter", [logs.TextLines, logs.JsonLines])
def test_a_traceback_gives_the_place_and_quotes_no_request(caplog, formatter):
    secret = "prompt-Xv27"

    async def buggy():
        try:
            int(secret)
        except ValueError as error:
            raise ExceptionGroup(secret, [KeyError(secret), MemoryError("no room")]) from error

    async def serve_and_forget():
        await asyncio.wait([asyncio.create_task(buggy())])

    asyncio.run(serve_and_forget())
    (record,) = caplog.records
    assert secret in caplog.text
    line = formatter().format(record)
    assert secret not in line
    for words in ("in buggy", "int(secret)", "ValueError", "KeyError", "MemoryError: no room"):
        assert words in line


def test_a_log_that_nobody_reads_blocks_nothing_and_counts_its_losses(monkeypatch):
    monkeypatch.setattr(logs, "MAX_WAITING_LINES", 10)
    readable, writable = os.pipe()
    writer = logs.BackgroundWriter(writable)
    for _ in range(1000):  # far more than a pipe holds
        writer.handle(logging.makeLogRecord({"msg": "a" * 5000}))
    with open(readable) as pipe, ThreadPoolExecutor() as pool:
        reading = pool.submit(pipe.readlines)
        wait_until(writer._lines.empty)
        writer.handle(logging.makeLogRecord({"msg": "last"}))
        writer.finish()
        os.close(writable)
        lines = reading.result()
    kept = sum(line.startswith("a") for line in lines)
    assert sum(int(line.split()[0]) for line in lines if "dropped" in line) == 1000 - kept > 0
    assert lines[-1] == "last\n"
