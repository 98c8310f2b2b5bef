import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import pytest

from paceline.cluster.ray import shares
from paceline.cluster.ray.session import free_resources, ray_session
from paceline.errors import PacelineError
from paceline.jobs.results import ResultFile
from paceline.jobs.rows import request_rows
from paceline.jobs.source import Source
from paceline.settings import Settings
from tests.cluster.on_ray.processes import assert_only_loopback, freeze, needs_strace, traced
from tests.job_files import QUESTIONS, answers, jsonl, parsed, sampled_rows
from tests.models.gguf.writing import converted
from tests.serving import wait_until

pytestmark = pytest.mark.timeout(900)

ODD_ROWS = [
    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "n": 2},
    {"state": "Ugh", "questions": QUESTIONS},
    '{"prompt": "cut',
    {"custom_id": "id-0", "prompt": "again"},
    {"prompt": "long" * 600},
    '{"prompt": "Hi", "extra": %s}' % ("[" * 700 + "]" * 700),
]
ROWS = sampled_rows(200, tokens=240) + ODD_ROWS
BATCH = ("batch", "in.jsonl", "-o", "out.jsonl")
OUT = Path("out.jsonl")
PROGRESS = re.compile(r"^([\d,]+ of [\d,]+ rows|No replica is up).*\n", re.MULTILINE)


@pytest.fixture
def start(tiny_model, tmp_path, monkeypatch):
    """Starts a command as a shell would, with few seats so that it lasts, on relative paths."""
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


def midway(new_processes, results=OUT, raylet=None):
    """Give two workers: one that is frozen with chunks in hand, under `raylet`, and one at work.

    So however fast the machine is, the job cannot end until the test has had its turn.
    """
    both = []
    while len(both) < 2:
        both.append(wait_until(lambda: set(workers(new_processes())) - set(both)).pop())
        freeze(both[-1])  # or it might finish the job alone
    frozen, working = sorted(both, key=lambda worker: worker.ppid() != raylet)

    def run_for(worker, rows):
        before = rows_in(results)
        worker.resume()
        wait_until(lambda: rows_in(results) > before + rows)

    # More rows than the other can have under way: so Ray counts on this one, and keeps it full.
    run_for(frozen, 40)
    freeze(frozen)
    run_for(working, 10)
    return frozen, working


@needs_strace
def test_a_killed_worker_changes_nothing_and_ray_keeps_to_loopback(start, new_processes, scratch):
    job = start(*BATCH, "--replicas", "2", under=traced("calls"))
    midway(new_processes)[0].kill()
    spread = ending(job), contents(OUT)
    wait_until(lambda: not new_processes())  # strace is the last to go
    assert list(scratch.iterdir()) == []
    assert spread == alone(start)
    assert_only_loopback("calls")


def test_replicas_share_a_gguf_file(start):
    converted(Path("tiny")).write(Path("tiny.gguf"), lambda name: "Q4_0")
    Path("in.jsonl").write_text(jsonl(sampled_rows(8, tokens=4)))
    outcomes = []
    for replicas in (["--replicas", "2"], []):
        OUT.unlink()
        assert ending(start(*BATCH, "--model", "tiny.gguf", *replicas))[0] == 0
        outcomes.append(contents(OUT))
    assert outcomes[0] == outcomes[1]
    assert rows_in(OUT) == 8


def test_ctrl_c_leaves_nothing_running(start, new_processes, scratch):
    job = start(*BATCH, "--replicas", "2")
    frozen, _ = midway(new_processes)
    os.killpg(job.pid, signal.SIGINT)
    with contextlib.suppress(psutil.NoSuchProcess):
        frozen.resume()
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
    frozen, working = midway(new_processes)
    assert frozen.ppid() != working.ppid()  # each node's raylet starts its workers
    frozen.kill()
    assert f"({len(kept)} from an earlier run)" in ending(job)[1]
    wait_until(lambda: not workers(new_processes()))
    assert set(kept) < set(OUT.read_text().splitlines())
    assert contents(OUT) == alone(start)[1]


def test_a_job_waits_for_room_aloud_takes_several_passes_and_keeps_to_its_model(
    start, two_nodes, tiny_model, monkeypatch, caplog
):
    path = Path("in.jsonl")
    path.write_text(jsonl(sampled_rows(5)))
    source = Source(path, partial(request_rows, path))
    taken = []

    def free_cores():
        return sum(node.get("CPU", 0) for node in free_resources())

    def fill_the_cluster():
        from ray.util import placement_group

        taken.append(placement_group([{"CPU": 1}] * 2))
        wait_until(lambda: free_cores() == 0)

    def make_room(record):
        from ray.util import remove_placement_group

        if "No replica is up" in record.getMessage():
            remove_placement_group(taken.pop())
        return True

    monkeypatch.setattr(shares, "SILENT_SECONDS", 1)
    monkeypatch.setattr(shares._log, "filters", [make_room])
    with (
        ray_session(Settings(ray_address=two_nodes), on_joining=fill_the_cluster) as share,
        ResultFile(OUT, source.digest, source.count) as results,
    ):
        from paceline.cluster.data import jobs

        assert "room for 0 of the 1 replicas" in caplog.text
        monkeypatch.setattr(jobs, "PASS_CHUNKS", 3)
        numbers = count()  # idle nodes leave all the time, which is no reason to start afresh
        monkeypatch.setattr(jobs, "_lost_nodes", lambda: {next(numbers)})
        list(jobs.spread_job(source, results, "tiny", share))
        assert not taken and "A node has left" not in caplog.text

        monkeypatch.setattr(shares._log, "filters", [])
        with pytest.raises(PacelineError, match="has other weights"):
            list(jobs.spread_job(source, results, str(tiny_model(seed=1)), share))
        results.finish()
    assert contents(OUT) == alone(start)[1]


def test_decide_gives_the_same_table_though_a_node_dies(
    start, two_nodes, new_processes, second_raylet, kill_second_node
):
    lines = (f"Order {n} is {'very ' * 250}late,{n % 2}\n" for n in range(len(ROWS)))
    Path("in.csv").write_text("text,label\n" + "".join(lines) + ",1\n")
    decide = ("decide", "in.csv", "--column", "text", "--question", "Late?", "-o")
    wait_until(lambda: not workers(psutil.Process().children(recursive=True)))  # earlier tests'
    job = start(*decide, "spread.csv", "--replicas", "2", "--ray-address", two_nodes)
    midway(new_processes, Path("spread.csv.results.jsonl"), second_raylet)
    kill_second_node()
    status, report, said = ending(start(*decide, "alone.csv"))
    notice = "A node has left the cluster; its rows go to the others.\n"
    warning, failure = said.splitlines(keepends=True)
    assert ending(job) == (status, report, warning + notice + failure)
    assert "AUC" in report
    assert Path("spread.csv").read_text() == Path("alone.csv").read_text()
