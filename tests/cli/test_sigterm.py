"""SIGTERM ends every command when it is a container's first process."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil
import pytest

from tests.serving import PATIENCE_SECONDS, Command

AS_PID_1 = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module", autouse=True)
def pid_namespaces():
    if sys.platform != "linux" or subprocess.call([*AS_PID_1, "true"]):
        pytest.skip("a pid namespace cannot be made here")


@contextlib.contextmanager
def first_process(*arguments, **options):
    with subprocess.Popen([*AS_PID_1, sys.executable, *arguments], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def terminated(unshare):
    """Signals from outside the namespace, as a container's runtime does, and gives the status."""
    (first,) = psutil.Process(unshare.pid).children()
    first.terminate()
    return unshare.wait(20)


@pytest.mark.parametrize(
    "command",
    [
        "serve some/model --port 0",
        "batch in.jsonl -o out.jsonl --model some/model",
        "decide in.csv -o out.csv --column text --question Urgent? --model some/model",
        "calibrate some/model",
        "bench {url} --clients 1",
    ],
    ids=lambda command: command.split()[0],
)
def test_while_a_download_or_a_server_is_awaited(command, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "hi"}\n')
    (tmp_path / "in.csv").write_text("text\nhi\n")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE_SECONDS)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        hub = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        arguments = ["-m", "paceline.cli.main", *command.format(url=url).split()]
        with (
            first_process(*arguments, cwd=tmp_path, env=os.environ | hub) as process,
            silent.accept()[0],
        ):
            assert terminated(process) == 143


def test_while_the_main_thread_is_in_native_code():
    program = """
import ctypes
from paceline.cli.sigterm import exit_on_sigterm
exit_on_sigterm()
ctypes.CDLL(None).system(b"echo waiting; sleep 600")
"""
    with first_process("-c", program, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert terminated(process) == 143


def test_a_server_that_is_ready_still_drains(tiny_model, tmp_path):
    with contextlib.closing(Command(tmp_path, tiny_model(), under=AS_PID_1)) as server:
        assert server.complete("hi", max_tokens=1).status_code == 200
        assert terminated(server.process) == 0
