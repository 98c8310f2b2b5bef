"""Connections that are silent, slow, deaf or too many. The limits are shortened, not the clock."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import pytest

from paceline.server import process
from paceline.server.http import connection
from paceline.server.routes.batches import MAX_UPLOADS
from tests.serving import PATIENCE_SECONDS, read_reply, wait_until

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


@pytest.fixture
def connect():
    with contextlib.ExitStack() as opened:

        def to(server, data=b""):
            client = socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS)
            client.sendall(data)
            return opened.enter_context(client)

        yield to


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n".encode()


def everything(client):
    """What the server sends before it closes."""
    return b"".join(iter(lambda: client.recv(65536), b""))


def connections(server):
    return len(server._server.server_state.connections)


def test_a_silent_connection_is_closed(serve, tiny_model, connect, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.3)
    server = serve(tiny_model())
    new, used = connect(server), connect(server, HEALTH)
    half = connect(server, b"GET /health HTTP/1.1\r\nX-Slow: a")
    refused = connect(server, head("/generate", 10**9) + b"more")
    assert everything(new) == b""
    assert everything(used).count(b"HTTP/1.1 ") == 1
    assert read_reply(half)[0] == 408
    assert [part[:3] for part in everything(refused).split(b"HTTP/1.1 ")] == [b"", b"413"]
    wait_until(lambda: connections(server) == 0)


@pytest.mark.parametrize("start", [b"GET /health HTTP/1.1\r\nX-Slow: ", head("/generate", 10**6)])
def test_a_trickle_earns_no_more_time(serve, tiny_model, connect, monkeypatch, start):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.2)
    client = connect(serve(tiny_model()), start)
    with pytest.raises(ConnectionError):
        for _ in range(3000):
            client.sendall(b"a")
            time.sleep(0.01)


def test_a_stalled_body_gets_408_in_its_routes_shape(serve, tiny_model, connect, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.05)
    status, text = read_reply(connect(serve(tiny_model()), head("/generate", 99) + b"{"))
    assert (status, json.loads(text)["error"]) == (408, "the request was sent too slowly")


def test_stalled_uploads_get_408_and_give_up_their_places(serve, tiny_model, connect, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.05)
    server = serve(tiny_model())
    form = b"Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 99\r\n\r\n--b"
    for _ in range(MAX_UPLOADS + 1):
        assert read_reply(connect(server, b"POST /v1/files HTTP/1.1\r\n" + form))[0] == 408


def test_a_steady_body_and_a_slow_answer_may_take_longer(serve, tiny_model, connect, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.5)
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.5)
    server = serve(tiny_model())
    server.gate.hold()
    queued = server.send("hi")
    body = b'{"prompt": "hi"}'
    steady = connect(server, head("/v1/completions", len(body) + 40 * 1024) + body)
    for _ in range(40):
        steady.sendall(b" " * 1024)
        time.sleep(0.025)
    server.gate.allow()
    assert read_reply(queued)[0] == read_reply(steady)[0] == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_that_is_never_read_is_given_up(serve, tiny_model, monkeypatch, stream):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(connection, "IDLE_SECONDS", 10 * PATIENCE_SECONDS)
    server = serve(tiny_model())
    with server.send("hi", stream=stream, max_tokens=600, logprobs=20, ignore_eos=True) as deaf:
        deaf.recv(1)
        wait_until(lambda: connections(server) == 0 and server.awaited == 0)


def test_headers_and_trailers_are_bounded(serve, tiny_model, connect):
    server = serve(tiny_model())
    cookie = b"GET /health HTTP/1.1\r\nCookie: "
    assert read_reply(connect(server, cookie + b"a" * 60_000 + b"\r\n\r\n"))[0] == 200
    assert read_reply(connect(server, cookie + b"a" * 66_000))[0] == 431
    chunked = b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: "
    endless = connect(server, chunked)
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            endless.sendall(b"a" * 65536)


def test_pipelined_requests_are_left_for_another_connection(serve, tiny_model, connect):
    server = serve(tiny_model())
    body = b'{"prompt": "hi", "max_tokens": 2}'
    request = head("/v1/completions", len(body)) + body
    reply = everything(connect(server, request * 100))
    assert reply.count(b"HTTP/1.1 200") == reply.count(b"connection: close") == 1

    server.gate.hold()
    leaves = connect(server, request * 2)
    wait_until(lambda: server.awaited == 1)
    leaves.close()
    wait_until(lambda: server.awaited == 0)


def test_a_full_house_drops_the_longest_silent_and_never_a_busy_one(
    serve, tiny_model, connect, monkeypatch
):
    monkeypatch.setattr(process, "connection_limit", lambda _: 3)
    server = serve(tiny_model())
    server.gate.hold()
    busy = [server.send("hi")]
    wait_until(lambda: server.awaited == 1)
    oldest, newer = connect(server), connect(server)
    wait_until(lambda: connections(server) == 3)
    for dropped in (oldest, newer):
        busy.append(server.send("hi"))
        assert read_reply(dropped)[0] == 503
        wait_until(lambda: server.awaited == len(busy))
    refusal = everything(connect(server))
    assert b"retry-after: 1" in refusal
    assert b"3 connections open" in refusal
    server.gate.allow()
    assert [read_reply(client)[0] for client in busy] == [200] * 3


def test_unfinished_bodies_share_one_bound_on_memory(serve, tiny_model, connect, monkeypatch):
    monkeypatch.setattr(connection, "MAX_HELD_BYTES", 25_000)
    server = serve(tiny_model())
    body = b'{"prompt": "hi"}'.ljust(10_000)
    start = head("/v1/completions", len(body) + 1) + body
    oldest = connect(server, start)
    for _ in range(5):  # those that have been answered hold nothing
        assert server.http.post("/v1/completions", content=body).status_code == 200
    newer = [connect(server, start), connect(server, start)]
    assert read_reply(oldest)[0] == 503
    for client in newer:
        client.sendall(b" ")
        assert read_reply(client)[0] == 200


def test_the_limit_is_raised_as_far_as_the_files_allowed():
    code = (
        "from resource import *;"
        "from paceline.server.http.connection import connection_limit as limit;"
        "setrlimit(RLIMIT_NOFILE, (256, 1024)); print(limit(512), getrlimit(RLIMIT_NOFILE)[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"896", b"1024"]
