"""Launch, idleness and shutdown."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from paceline.server import flow
from tests.routes import ROUTES, STREAMING, error_message
from tests.serving import events, read_reply, wait_until


def test_start_up_says_what_it_chose(server):
    assert server.http.head("/health").status_code == 200
    for words in (
        "on the CPU",
        "threads",
        "int8",
        "64 seats",
        "cache",
        "fit at once",
        "deadline",
        " ms",
    ):
        assert words in server.log


def test_an_idle_server_never_wakes(server, request):
    server.complete("hi", max_tokens=2, stream=True)
    for _ in range(4):  # connections that are kept alive, each with a timer in another phase
        request.addfinalizer(socket.create_connection(("127.0.0.1", server.port)).close)
        time.sleep(0.6)
    process = psutil.Process(server.process.pid)

    def wakings():
        return sum(psutil.Process(t.id).num_ctx_switches().voluntary for t in process.threads())

    def slept_through():
        before = wakings(), process.cpu_times()
        time.sleep(1.1)
        return (wakings(), process.cpu_times()) == before

    assert any(slept_through() for _ in range(5))  # at first, timers are still running down


def test_a_busy_event_loop_accepts_many_connections_in_one_turn(serve, tiny_model):
    server = serve(tiny_model())
    assert server.http.get("/health").status_code == 200

    async def accepted_in_three_turns():
        with contextlib.ExitStack() as clients:
            for _ in range(12):  # this holds up the loop, as a turn full of work would
                clients.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            for _ in range(3):
                await asyncio.sleep(0)
            return len(server._server.server_state.connections) - 1

    assert asyncio.run_coroutine_threadsafe(accepted_in_three_turns(), server._loop).result() == 12


def test_the_command_line_loads_nothing_heavy_before_it_must():
    code = "import sys, paceline, paceline.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"fastapi", "numpy", "pydantic", "tokenizers", "torch"} & set(loaded)


def assert_one_line(command, words):
    assert command.process.wait() == 1
    (line,) = command.log.splitlines()
    assert words in line


def test_a_port_in_use_is_found_before_the_model(serve_command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line(
            serve_command(tmp_path, "--port", port), f"port {port} on 127.0.0.1 is in use"
        )


def test_a_bad_model_or_setting_is_one_line(serve_command, tiny_model, tmp_path):
    empty = serve_command(tmp_path)
    greedy = serve_command(tiny_model(), "--kv-cache-tokens", 2**31 - 1)
    assert_one_line(empty, "config.json")
    assert_one_line(greedy, "give at most")


def test_sigterm_lets_running_and_queued_answers_finish(serve_command, tiny_model):
    server = serve_command(tiny_model(), "--max-num-seqs", 4)
    options = {"max_tokens": 2000, "ignore_eos": True, "stream": True}
    connections = [server.send([5 + at], **options) for at in range(6)]
    for connection in connections:
        connection.recv(1, socket.MSG_PEEK)  # a stream's head is sent once it has a place
    server.process.send_signal(signal.SIGTERM)
    for status, text in map(read_reply, connections):
        assert status == 200
        endings = [chunk["choices"][0]["finish_reason"] for chunk in events(text)]
        assert endings == [None] * 1999 + ["length"]
    assert server.process.wait() == 0
    assert "open requests have 25 s to finish" in server.log
    assert "Traceback" not in server.log


def test_a_drain_refuses_newcomers(serve, tiny_model):
    server = serve(tiny_model())
    server.gate.hold()
    running = server.send("a", max_tokens=3, ignore_eos=True, stream=True)
    server.gate.wait_until_held()
    server.signal()
    wait_until(lambda: server.http.get("/health").status_code == 503)
    for route in ROUTES:
        late = server.complete("b", route, stream=True)
        assert late.status_code == 503
        assert "shutting down" in error_message(route, late.text)
    server.gate.allow()
    assert len(events(read_reply(running)[1])) == 3
    server.thread.join()


def test_a_drain_waits_for_a_long_reply_that_is_still_being_written(serve, tiny_model, monkeypatch):
    monkeypatch.setattr("paceline.server.process._LAST_WORDS_SECONDS", 0.2)
    server, written = serve(tiny_model()), threading.Event()
    flow._reply_worker.submit(written.wait)
    try:
        connection = server.send("a", max_tokens=30, logprobs=20, ignore_eos=True)
        server.wait_for('requests_total{outcome="completed"}', 1)
        server.signal()
        server.thread.join(0.6)
        assert server.thread.is_alive()
    finally:
        written.set()
    assert read_reply(connection)[0] == 200
    server.thread.join()


@pytest.mark.parametrize(("drain_seconds", "signals"), [(0.05, 1), (600, 2)])
def test_at_the_deadline_or_a_second_signal_the_rest_are_told(
    serve, tiny_model, drain_seconds, signals
):
    server = serve(tiny_model(), drain_seconds=drain_seconds)
    server.gate.hold()
    sent = {(r, s): server.send("a", r, stream=s) for r in ROUTES for s in {False, r in STREAMING}}
    server.wait_for("requests_open", len(sent))
    for _ in range(signals):
        server.signal()
    for (route, stream), connection in sent.items():
        status, text = read_reply(connection)
        assert status == (200 if stream else 503)
        assert "shut down before" in error_message(route, text)
    server.thread.join()


def test_a_silent_client_cannot_hold_up_the_exit(serve, tiny_model, monkeypatch):
    monkeypatch.setattr("paceline.server.process._LAST_WORDS_SECONDS", 0.05)
    server = serve(tiny_model())
    with contextlib.closing(socket.create_connection(("127.0.0.1", server.port))) as silent:
        silent.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        assert server.http.get("/health").status_code == 200
        server.signal()
        server.thread.join(30)
        assert not server.thread.is_alive()
