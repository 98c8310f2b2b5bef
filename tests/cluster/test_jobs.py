import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from paceline.cluster.session import ray_session
from paceline.errors import PacelineError
from paceline.jobs.results import ResultFile
from paceline.jobs.rows import request_rows
from paceline.jobs.source import Source
from paceline.settings import Settings
from tests import serving
from tests.job_files import QUESTIONS, answers, jsonl, parsed, sampled_rows
from tests.serving import wait_until

ODD_ROWS = [
    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "n": 2},
    {"state": "Ugh", "questions": QUESTIONS},
    '{"prompt": "cut',
    {"custom_id": "id-0", "prompt": "again"},
    {"prompt": "long" * 600},
    '{"prompt": "Hi", "extra": %s}' % ("[" * 700 + "]" * 700),
]
ROWS = sampled_rows(200, tokens=80) + ODD_ROWS
BATCH = ("batch", "in.jsonl", "-o", "out.jsonl")
OUT = Path("out.jsonl")
PROGRESS = re.compile(r"^[\d,]+ of [\d,]+ rows.*\n", re.MULTILINE)


@pytest.fixture
def start(tiny_model, tmp_path, monkeypatch):
    """Starts a command as a shell would, with few seats so that it lasts, on relative paths."""
    monkeypatch.setattr(serving, "PATIENCE_SECONDS", 200)  # Ray starts fifteen processes
    monkeypatch.chdir(tmp_path)
    Path("tiny").symlink_to(tiny_model())
    Path("in.jsonl").write_text(jsonl(ROWS))
    OUT.touch()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = []

    def start(name, *arguments, under=()):
        command = [*under, sys.executable, "-m", "paceline.cli.main", name, "--model", "tiny"]
        command += ["--threads", "1", "--max-num-seqs", "4", *arguments]
        started.append(subprocess.Popen(command, process_group=0, **pipes))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def scratch(monkeypatch):
    """The temporary folder and the home of the commands that the test starts."""
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setenv("HOME", folder)
        yield Path(folder)


def ending(process):
    """The exit status, and all that was said but progress and times."""
    out, err = process.communicate()
    return process.returncode, re.sub(r"Time: .*\n|\(\d+% from", "", out), PROGRESS.sub("", err)


def contents(path):
    text = Path(path).read_text()
    return answers(text), [(row["id"], row["error"], row["paceline"]) for row in parsed(text)]


def alone(start):
    """How the job ends on one process, and what it writes."""
    OUT.unlink()
    return ending(start(*BATCH)), contents(OUT)


def rows_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def workers(processes):
    """Those that have begun to load Paceline."""
    time.sleep(0.1)  # looking is slow, and callers poll
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            is_worker = "MapWorker" in " ".join(process.cmdline())
            if is_worker and "paceline/_native" in Path(f"/proc/{process.pid}/maps").read_text():
                found.append(process)
    return found


def midway(new_processes, results=OUT):
    """Wait until two workers are up and some rows are done, and give the workers."""
    first = wait_until(lambda: workers(new_processes()))[0]
    first.suspend()  # or it might finish the job alone
    both = wait_until(lambda: len(found := workers(new_processes())) == 2 and found)
    first.resume()
    before = rows_in(results)
    wait_until(lambda: rows_in(results) > before + 20)
    assert rows_in(results) < len(ROWS) - 20
    return both


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_killed_worker_changes_nothing_and_ray_keeps_to_loopback(start, new_processes, scratch):
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", "connect,sendto", "-o", "calls"]
    job = start(*BATCH, "--replicas", "2", under=strace)
    midway(new_processes)[0].kill()
    spread = ending(job), contents(OUT)
    assert (new_processes(), list(scratch.iterdir())) == ([], [])
    assert spread == alone(start)

    calls = Path("calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', calls))
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in calls  # a resolver on loopback would pass the question on


def test_ctrl_c_leaves_nothing_running(start, new_processes, scratch):
    job = start(*BATCH, "--replicas", "2")
    midway(new_processes)
    os.killpg(job.pid, signal.SIGINT)
    job.wait()
    assert (new_processes(), list(scratch.iterdir())) == ([], [])
    status, _, said = ending(job)
    assert status == 130
    assert re.fullmatch(rf"Stopped after \d+ of {len(ROWS)} rows.\n", said)


def test_a_killed_driver_leaves_nothing_and_resumes_on_two_nodes_where_a_worker_dies(
    start, new_processes, scratch, request
):
    job = start(*BATCH, "--replicas", "2")
    wait_until(lambda: rows_in(OUT))
    job.kill()
    job.wait()
    wait_until(lambda: time.sleep(0.1) or not (new_processes() or list(scratch.iterdir())))
    kept = OUT.read_text().splitlines()[: rows_in(OUT)]

    job = start(*BATCH, "--replicas", "2", "--ray-address", request.getfixturevalue("two_nodes"))
    first, second = midway(new_processes)
    assert first.ppid() != second.ppid()  # each node's raylet starts its workers
    second.kill()
    assert f"({len(kept)} from an earlier run)" in ending(job)[1]
    wait_until(lambda: not workers(new_processes()))
    assert set(kept) < set(OUT.read_text().splitlines())
    assert contents(OUT) == alone(start)[1]


def test_a_job_may_take_several_passes_and_keeps_to_its_model(
    start, two_nodes, tiny_model, monkeypatch
):
    path = Path("in.jsonl")
    path.write_text(jsonl(sampled_rows(5)))
    source = Source(path, partial(request_rows, path))
    settings = Settings(ray_address=two_nodes)
    with ray_session(settings) as share, ResultFile(OUT, source.digest, source.count) as results:
        from paceline.cluster import jobs

        monkeypatch.setattr(jobs, "PASS_CHUNKS", 3)
        list(jobs.spread_job(source, results, "tiny", share))
        with pytest.raises(PacelineError, match="has other weights"):
            list(jobs.spread_job(source, results, str(tiny_model(seed=1)), share))
        results.finish()
    assert contents(OUT) == alone(start)[1]


def test_decide_gives_the_same_table_though_a_node_dies(
    start, two_nodes, new_processes, kill_second_node
):
    lines = (f"Order {n} is {'very ' * 40}late,{n % 2}\n" for n in range(len(ROWS)))
    Path("in.csv").write_text("text,label\n" + "".join(lines) + ",1\n")
    decide = ("decide", "in.csv", "--column", "text", "--question", "Late?", "-o")
    job = start(*decide, "spread.csv", "--replicas", "2", "--ray-address", two_nodes)
    midway(new_processes, Path("spread.csv.results.jsonl"))
    kill_second_node()
    status, report, said = ending(start(*decide, "alone.csv"))
    notice = "A node has left the cluster; its rows go to the others.\n"
    warning, failure = said.splitlines(keepends=True)
    assert ending(job) == (status, report, warning + notice + failure)
    assert "AUC" in report
    assert Path("spread.csv").read_text() == Path("alone.csv").read_text()
