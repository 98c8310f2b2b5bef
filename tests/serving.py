"""Real servers for any test. pytest loads this file as a plugin.

`server` is one `paceline serve` process on the 135M model, shared by the whole run.
`application` is another, which has an embedder and a reranker beside that model.
`serve(model, **settings)` starts the same server on a thread, where a test can hold up its steps.
`serve_command(*arguments)` starts a process of the test's own.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import cached_property

import pytest

from tests.routes import spelled

PATIENCE_SECONDS = 60


def wait_until(condition):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def events(text):
    """The JSON events of a stream that ended properly."""
    *frames, done, rest = text.replace(": keep-alive\n\n", "").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(frame.startswith("data: ") for frame in frames)
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


class Served:
    """The ways to talk to a running server."""

    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def http(self):
        import httpx

        limits = httpx.Limits(max_connections=None)
        options = {"timeout": PATIENCE_SECONDS, "trust_env": False, "verify": False}
        return httpx.Client(base_url=self.url, limits=limits, **options)

    @cached_property
    def openai(self):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False, verify=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="lab", max_retries=0, http_client=http
        )

    @cached_property
    def anthropic(self):
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key="lab", max_retries=0, http_client=http
        )

    def complete(self, prompt, route="completions", **options):
        """POST a prompt to one of `ROUTES`, greedy unless told otherwise."""
        path, body = spelled(route, prompt, **options)
        return self.http.post(path, json=body)

    def send(self, prompt, route="completions", **options):
        """Like `complete`, but give the bare socket with the reply unread."""
        path, body = spelled(route, prompt, **options)
        data = json.dumps(body).encode()
        connection = socket.socket()
        connection.settimeout(PATIENCE_SECONDS)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def metrics(self):
        """Each sample's value, by its name and labels as written, less `paceline_`."""
        lines = self.http.get("/metrics").text.splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("paceline_"): float(value) for name, value in samples}

    def wait_for(self, name, value):
        wait_until(lambda: self.metrics().get(name) == value)


def read_reply(connection):
    """The status and the text of the reply on a socket from `Served.send`."""
    from http.client import HTTPResponse

    with connection, HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read().decode()


class Command(Served):
    """`paceline serve` in a process, on a free port unless the arguments name one."""

    def __init__(self, folder, *arguments, under=()):
        self._log = folder / "log"
        environment = os.environ | {"PACELINE_PORT": "0"}
        command = [*under, sys.executable, "-m", "paceline.cli.main", "serve", *map(str, arguments)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    @cached_property
    def port(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"Ready at http://127.0.0.1:(\d+)", self.log)

        return int(wait_until(announced)[1])

    def close(self):
        self.process.kill()
        self.process.wait()


class Gate:
    """Stands before the real runner, to hold steps back, let them through or make one raise."""

    def __init__(self, runner):
        self._runner = runner
        self._changed = threading.Condition()
        self._allowed = float("inf")
        self.waiting = False
        self.error = None  # raised in place of every step, while it is set
        self.steps = []  # for each step that ran, its rows' (start, count)

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def allow(self, steps=float("inf")):
        """Let this many more steps run, and hold the next."""
        with self._changed:
            self._allowed, self.waiting = steps, self.waiting and not steps
            self._changed.notify()

    def hold(self):
        self.allow(0)

    def wait_until_held(self):
        wait_until(lambda: self.waiting)

    def run(self, step):
        with self._changed:
            while not self._allowed:
                self.waiting = True
                self._changed.wait()
            self._allowed -= 1
        if self.error:
            raise self.error
        self.steps.append([(row.start, row.count) for row in step.rows])
        return self._runner.run(step)


class InProcess(Served):
    """A server on a thread of this process. It has no drafts, so that a step is one token.

    `model` may be several by their names. The gate is then the first one's, until it is unloaded.
    """

    def __init__(self, model, drain_seconds=PATIENCE_SECONDS, port=0, **settings):
        from paceline.engine.sharing.launch import launch_all
        from paceline.server.http.sockets import listen
        from paceline.server.process import Server
        from paceline.settings import ServedModel, Settings

        common = Settings(speculation=False, **settings)
        several = model if isinstance(model, dict) else {common.served_model_name: model}
        self.engines, self.summary = launch_all(
            [
                ServedModel(os.fspath(each), replace(common, served_model_name=name))
                for name, each in several.items()
            ]
        )
        self.engine = self.engines[0]
        self.gate = self.engine._loop.runner = Gate(self.engine._loop.runner)
        self._server = Server(self.engines, drain_seconds)
        listener = listen("127.0.0.1", port)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)  # quick to fill
        self.port = listener.getsockname()[1]
        runner = asyncio.Runner(loop_factory=self._server.config.get_loop_factory())
        self._loop = runner.get_loop()

        def run():
            with runner:
                runner.run(self._server.serve([listener]))

        self.thread = threading.Thread(target=run, daemon=True)
        self.thread.start()

    @property
    def awaited(self):
        """How many requests the HTTP side has yet to end, which it does without the engine."""
        return len(self._server._relay._inboxes)

    def signal(self):
        """Do what SIGTERM does."""
        with contextlib.suppress(RuntimeError):  # it has stopped already
            self._loop.call_soon_threadsafe(self._server.stop)

    def close(self):
        self.signal()
        self.signal()
        self.gate.allow()
        self.thread.join()
        self.engine.close()


@pytest.fixture(scope="session")
def server(smol, tmp_path_factory):
    with contextlib.closing(Command(tmp_path_factory.mktemp("server"), smol.name)) as command:
        yield command


@pytest.fixture(scope="session")
def application(smol, minilm, ms_marco, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("server"), (smol.name, minilm.name, ms_marco.name)
    with contextlib.closing(Command(folder, *models, "--data-dir", folder)) as command:
        yield command


@pytest.fixture
def serve_command(tmp_path_factory):
    with contextlib.ExitStack() as started:
        yield lambda *arguments: started.enter_context(
            contextlib.closing(Command(tmp_path_factory.mktemp("server"), *arguments))
        )


@pytest.fixture
def serve():
    with contextlib.ExitStack() as started:
        yield lambda model, **settings: started.enter_context(
            contextlib.closing(InProcess(model, **settings))
        )
