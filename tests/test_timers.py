"""A server that stood still fails nobody for that time."""

import json
import signal
import socket
import sys
import time
from contextlib import ExitStack, closing

import psutil

from paceline.web.presets import PRESETS
from tests.serving import PATIENCE_SECONDS, Command, read_reply, wait_until

LIMIT_SECONDS = 4  # the simulator's process must have time to start on a busy machine
WITH_SHORT_LIMITS = f"""
import sys
from paceline.cli.main import main
from paceline.server.http import connection
from paceline.web import what_if
connection.IDLE_SECONDS = connection.STALL_SECONDS = {LIMIT_SECONDS}
what_if.MAX_SIMULATION_SECONDS = {LIMIT_SECONDS}
del sys.argv[1:4]  # the usual command, up to "serve"
main()
"""


def post(path, body, content_type="application/json"):
    head = f"POST {path} HTTP/1.1\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def test_a_pause_counts_against_no_client(tmp_path, tiny_model):
    completion = post("/v1/completions", '{"prompt": "hi", "max_tokens": 1}')
    field = "--b\r\nContent-Disposition: form-data; name="
    form = f"{field}purpose\r\n\r\nbatch\r\n{field}file; filename=a\r\n\r\nx\r\n--b--\r\n"
    upload = post("/v1/files", form, "multipart/form-data; boundary=b")
    question = {"preset": "static", "scripted": True, **PRESETS["static"].values}
    what_if = post("/ui/what-if", json.dumps(question))
    # Its reply is too large for the socket's buffers.
    long = {"n": 16, "prompt": "hi", "max_tokens": 600, "logprobs": 20, "ignore_eos": True}
    # Each request, and how much of it is sent before the pause.
    cuts = [(completion, 0), (completion, 10), (completion, -5), (upload, -5)]

    under = [sys.executable, "-c", WITH_SHORT_LIMITS]
    arguments = tiny_model(), "--threads", 1, "--data-dir", tmp_path
    with closing(Command(tmp_path, *arguments, under=under)) as server, ExitStack() as opened:

        def send(data):
            client = socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS)
            client.sendall(data)
            return opened.enter_context(client)

        unread = opened.enter_context(server.send(**long))
        unread.recv(1, socket.MSG_PEEK)
        clients = [send(request[:cut]) for request, cut in cuts]
        simulating = send(what_if)
        own = psutil.Process(server.process.pid)
        simulators = wait_until(lambda: [p for p in own.children() if "-m" in p.cmdline()[2:3]])
        for process in (own, *simulators):
            process.send_signal(signal.SIGSTOP)
        time.sleep(LIMIT_SECONDS + 0.1)
        for process in (own, *simulators):
            process.send_signal(signal.SIGCONT)

        assert server.http.get("/health").status_code == 200  # so overdue timers have had a turn
        for client, (request, cut) in zip(clients, cuts, strict=True):
            client.sendall(request[cut:])
        assert [read_reply(client)[0] for client in (*clients, unread, simulating)] == [200] * 6
