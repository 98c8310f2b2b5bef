import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from paceline.errors import PacelineError
from paceline.jobs import report
from paceline.jobs.results import ResultCounts
from paceline.jobs.rows import request_rows
from paceline.jobs.source import Source
from tests.job_files import QUESTIONS, SAMPLES, answers, jsonl, parsed, sampled_rows
from tests.serving import wait_until

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "seed": 5}


@pytest.fixture
def batch(paceline, tiny_model):
    def run(rows=None, output="out.jsonl", options=""):
        if rows is not None:
            Path("in.jsonl").write_text(jsonl(rows))
        return paceline(f"batch in.jsonl -o {output} --model {tiny_model()} --threads 1 {options}")

    return run


@pytest.fixture
def start(tiny_model):
    """Starts the same job as `batch` in a process, with few seats so that it lasts."""
    command = [sys.executable, "-m", "paceline.cli.main", "batch", "in.jsonl", "-o", "out.jsonl"]
    command += ["--model", tiny_model(), "--threads", "1", "--max-num-seqs", "2"]
    return lambda: subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_every_form_of_line_gets_what_the_server_replies(batch, serve, tiny_model):
    text, decision = {"prompt": "Once", "temperature": 0}, {"state": "Ugh", "questions": QUESTIONS}
    envelope = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}
    outcome = batch([envelope, "", CHAT | {"stream": True}, text | {"id": 7}, decision])
    assert outcome.error is None
    assert outcome.line("Rows:") == "4 answered, 0 failed."

    http = serve(tiny_model()).http
    chat = http.post("/v1/chat/completions", json=CHAT).json()["choices"]
    assert answers(Path("out.jsonl").read_text()) == [
        ("a", chat),
        ("row-2", chat),
        ("7", http.post("/v1/completions", json=text).json()["choices"]),
        ("row-4", http.post("/v1/systemone", json=decision | {"model": "x"}).json()["answers"]),
    ]


def test_a_bad_row_gets_an_error_with_its_line_and_the_rest_finish(batch):
    good = {"custom_id": "good", "prompt": "Hi"}
    bad = {
        '{"prompt": "cut': "not valid JSON",
        "12 monkeys": "expected a JSON object",
        '{"a":' * 5000: "too large",
        '{"prompt": "Hi", "max_tokens": -2}': "max_tokens",
        '{"prompt": "Hi", "top_p": NaN}': "top_p",
        '{"text": "Hi"}': "needs messages, prompt, input, query or questions",
        '{"url": "/v1/moderations", "body": {}}': "url must be one of",
        '{"method": "GET", "body": {}}': "method must be POST",
        '{"custom_id": [], "prompt": "Hi"}': "custom_id must be a string",
        '{"custom_id": "good", "prompt": "again"}': "'good' is already an earlier row's",
        '{"state": "Hi", "questions": {"q": {"type": "essay"}}}': "questions.q",
        '{"prompt": "%s"}' % ("long" * 600): "2400 tokens",
    }
    for _ in range(2):  # a rerun has nothing to do, but the job has still not succeeded
        outcome = batch([good, "", *bad, {"prompt": "last \ud83d"}])
        assert "12 of 14 rows failed; the first is on line 3: not valid JSON" in outcome.error
        first, *errors, last = rows = parsed(Path("out.jsonl").read_text())
        assert (first["error"], last["error"]) == (None, None)
        assert len({row["custom_id"] for row in rows}) == 14
        for line, (row, cause) in enumerate(zip(errors, bad.values(), strict=True), 3):
            assert (row["error"]["line"], row["response"]["status_code"]) == (line, 400)
            assert cause in row["error"]["message"]


def test_it_refuses_the_results_of_another_input_or_model(batch, tiny_model):
    batch(sampled_rows(2))
    before = Path("out.jsonl").read_bytes()
    assert "other weights" in batch(options=f"--model {tiny_model(seed=1)}").error
    assert "(int8)" in batch(options="--quantization none").error
    assert batch(options=f"--model {shutil.copytree(tiny_model(), 'copy')}").error is None
    assert "another input" in batch(sampled_rows(3)).error
    assert Path("out.jsonl").read_bytes() == before
    assert "does not hold results" in batch(output="in.jsonl").error
    assert Path("in.jsonl").read_text() == jsonl(sampled_rows(3))


def test_a_job_that_cannot_start_says_why_and_leaves_nothing(batch):
    assert "cannot read in.jsonl" in batch().error
    assert "out.csv cannot hold them" in batch(output="out.csv").error
    assert "need --prompt" in batch(options="--max-tokens 5").error
    assert batch([]).error == "paceline: in.jsonl has no row to run"
    assert "no row to run; line 1: not valid JSON" in batch(["id,text", "1,Hi"]).error
    assert "neither a folder" in batch(sampled_rows(1), options="--model ./no/such").error
    assert "not a regular file" in batch(output=os.devnull).error
    assert batch(output="x" * 300).error.endswith("x: File name too long")
    assert not Path("out.jsonl").exists()


def test_a_rows_text_cannot_drive_the_terminal(batch):
    outcome = batch([{"state": "Hi", "questions": QUESTIONS, "\x1b[2J": 1}])
    assert outcome.error.endswith(r"line 1: \x1b[2J: Extra inputs are not permitted")


def test_a_row_deleted_in_a_windows_editor_runs_again(batch):
    batch(sampled_rows(3))
    out = Path("out.jsonl")
    whole = out.read_text()
    out.write_text(whole.partition("\n")[2], "utf-8-sig", newline="\r\n")
    assert batch().line("Rows:") == "3 answered, 0 failed (2 from an earlier run)."
    assert answers(out.read_text()) == answers(whole)


def test_an_input_that_changes_under_a_job_stops_it(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text(jsonl(sampled_rows(2)))
    source = Source(path, lambda: request_rows(path))
    path.write_text(jsonl(sampled_rows(3)))
    with pytest.raises(PacelineError, match="was changed"):
        next(source.rows())


def test_after_kills_an_interrupt_and_a_full_disk_each_id_has_its_undisturbed_answer(batch, start):
    batch(sampled_rows(400, tokens=40), "undisturbed.jsonl")
    out, draw = Path("out.jsonl"), random.Random(0)
    out.touch()
    for ending in (signal.SIGKILL, signal.SIGKILL, signal.SIGINT):
        size_bytes = out.stat().st_size + draw.randrange(20_000)
        with start() as process:
            wait_until(lambda: out.stat().st_size > size_bytes)  # noqa: B023
            time.sleep(draw.uniform(0, 0.01))
            process.send_signal(ending)
            said = process.stderr.read()
        assert process.returncode == (-9 if ending == signal.SIGKILL else 130), said

    most_bytes = out.stat().st_size + 1000
    with start() as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        assert process.stderr.read() == "paceline: cannot write out.jsonl: File too large\n"

    done = out.read_text().count("\n")
    assert batch().line("Rows:") == f"400 answered, 0 failed ({done} from an earlier run)."
    assert answers(out.read_text()) == answers(Path("undisturbed.jsonl").read_text())
    assert [id for id, _ in answers(out.read_text())] == [f"id-{n}" for n in range(400)]


@pytest.mark.parametrize("terminal", ["1", "0"])
def test_progress_gives_this_runs_rate_and_the_time_left(monkeypatch, capsys, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(report, "time", SimpleNamespace(monotonic=iter([0, 20]).__next__))
    with report.progress(1000, ResultCounts(completed=500)) as show:
        show(ResultCounts(completed=600, failed=1), None)
    assert "601 of 1,000 rows, 1 failed, 5.05 rows/s, 0:01:20 left" in capsys.readouterr().err


def test_results_of_version_1_resume(paceline, smol):
    shutil.copytree(SAMPLES / "results-v1", ".", dirs_exist_ok=True)
    *stored, _torn = Path("out.jsonl").read_text().split("\n")
    outcome = paceline(f"batch in.jsonl -o out.jsonl --model {smol.name}")
    assert outcome.line("Rows:") == "3 answered, 1 failed (3 from an earlier run)."
    lines = Path("out.jsonl").read_text().splitlines()
    assert lines[:3] == stored
    assert answers(lines[3])[0][1][0]["text"] == " four, five"


def test_results_of_version_2_resume(paceline, smol):
    shutil.copytree(SAMPLES / "results-v2", ".", dirs_exist_ok=True)
    stored = Path("out.jsonl").read_text()
    outcome = paceline(f"batch in.jsonl -o out.jsonl --model {smol.name}")
    assert outcome.line("Rows:") == "2 answered, 0 failed (1 from an earlier run)."
    assert Path("out.jsonl").read_text().startswith(stored)


@pytest.mark.parametrize(
    ("kept", "refused"), [([0, 1, 2], False), ([0, 1], False), ([1, 2], False), ([0, 2], True)]
)
def test_a_choice_of_version_1_is_never_mixed_with_new_decisions(batch, kept, refused):
    choice = {
        "state": "Ugh",
        "questions": {"q": {"type": "choice", "criteria": {"a": "", "b": ""}}},
    }
    batch([choice, {"state": "Ugh", "questions": QUESTIONS}, CHAT])
    out = Path("out.jsonl")
    lines = out.read_text().replace('"version":2', '"version":1').splitlines(keepends=True)
    out.write_text(stored := "".join(lines[at] for at in kept))
    error = batch().error
    if refused:
        assert "decisions of an earlier Paceline" in error
        assert out.read_text() == stored
    else:
        assert (error, out.read_text().count("\n")) == (None, 3)
