"""Launches `paceline serve` as a user would, on a free loopback port.

with serve("HuggingFaceTB/SmolLM2-135M-Instruct", "--policy", "continuous") as server:
    replies = client.run(server.port, calls)
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import client
from paceline.settings import CONFIG_VARIABLE, OPTIONS

SERVE = (sys.executable, "-m", "paceline.cli.main", "serve")
_POLL_SECONDS = 0.02
_STOP_SECONDS = 10


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    launch_seconds: float  # from starting the process to its first token


def serve(model: str, *options: str, log: Path | None = None) -> AbstractContextManager[Server]:
    """A server whose `model` has answered once. Only `options` change its settings."""
    command = [*SERVE, model, "--port", "{port}", *options]
    return launch(command, log, lambda port: _answers(port, model))


@contextmanager
def launch(
    command: Sequence[str], log: Path | None = None, answers: Callable[[int], bool] | None = None
) -> Iterator[Server]:
    """The same for any server. `{port}` stands for its port. `answers` says whether it is ready
    on that port, by default from one of OpenAI's completions."""
    port = _free_port()
    command = [word.replace("{port}", str(port)) for word in command]
    settings = (*(option.variable for option in OPTIONS.values()), CONFIG_VARIABLE, "LLAMA_ARG_")
    environment = {name: v for name, v in os.environ.items() if not name.startswith(settings)}
    with tempfile.TemporaryDirectory() as data:
        log = log or Path(data, "log")
        environment["XDG_DATA_HOME"] = data  # or it would resume the user's own jobs
        began = time.perf_counter()
        with log.open("w") as out:
            process = subprocess.Popen(command, env=environment, stdout=out, stderr=out)
        try:
            while not (answers or _answers)(port):
                if process.poll() is not None:
                    raise RuntimeError(f"the server ended at launch:\n{log.read_text()}")
                time.sleep(_POLL_SECONDS)
            yield Server(port, process.pid, time.perf_counter() - began)
        finally:
            stop(process)


def stop(process: subprocess.Popen) -> None:
    """Ask a child process to end, and insist if it does not."""
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _answers(port: int, model: str = "benchmark") -> bool:
    # ik_llama.cpp goes on ignoring end tokens once any request has asked it to.
    first = client.completion("Hello", 1, model=model, ignore_eos=False)
    try:
        (reply,) = client.run(port, [client.Call(first)])
    except ConnectionError:
        return False
    if reply.error and not reply.error.startswith(("HTTP 0:", "HTTP 503:")):  # 0: it hung up
        raise RuntimeError(f"the server refused its first request: {reply.error}")
    return reply.error is None
