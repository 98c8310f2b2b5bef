import json
import os

import pytest

from paceline import PacelineError, Run, simulate

OPTIONS = {"cost": "step=0.01,prompt_token=0.001", "max_model_len": 200, "steps": True}
SHARED = {"prompt": "private words " * 30, "output_tokens": 5}
ROWS = [
    {"id": "</script>", "arrival": 0, **SHARED},
    {"arrival": 1, "service_tier": "flex", "user": "ann", "system_tokens": 32, **SHARED},
    {"arrival": 0.5, "prompt_tokens": 500, "output_tokens": 3},
    {"arrival": 2, "prompt_tokens": 190, "output_tokens": 30, "max_tokens": 99},
]


@pytest.fixture
def saved(tmp_path):
    run = simulate(ROWS, **OPTIONS)
    run.save(tmp_path / "run.json")
    return run, tmp_path / "run.json"


def test_a_run_file_reads_back_whole_and_holds_no_text(saved):
    run, path = saved
    assert Run.load(path) == run
    assert "private" not in path.read_text()
    assert [request.arrival for request in run.requests] == [0, 0.5, 1, 2]


def test_a_run_replays_with_its_prefixes_and_what_was_refused_or_cut(saved):
    run, path = saved
    assert run.requests[2].cached_tokens > 0
    assert simulate(path, **OPTIONS).requests == run.requests
    roomy = simulate(run, cost=OPTIONS["cost"])
    assert [request.output_tokens for request in roomy.requests] == [5, 3, 5, 30]


def test_a_version_1_file_with_only_the_first_fields_still_opens(tmp_path):
    summary = {
        "requests": 1,
        "failed": 0,
        "finished_at": 6.0,
        "peak_running": 1,
        "preemptions": 0,
        "requests_per_second": 0.17,
        "output_tokens_per_second": 0.67,
        "wait": {"mean": 0.0},
        "ttft": {},
        "gap": {},
        "latency": {},
    }
    request = {"id": "a", "arrival": 0.0, "prompt_tokens": 1, "output_tokens": 4, "later": True}
    path = tmp_path / "old.json"
    path.write_text(
        json.dumps({"version": 1, "settings": {}, "summary": summary, "requests": [request]})
    )
    assert simulate(path, cost="step=1").summary.finished_at == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: run.update(version=2), "version 2, and this Paceline reads up to version 1"),
        (lambda run: run.pop("version"), "is not a run file"),
        (lambda run: run.pop("summary"), "at summary"),
        (lambda run: run["requests"][1].update(arrival="soon"), "at requests.1.arrival"),
        (lambda run: run["requests"][1].update(arrival=-1), "requests.1.arrival: -1.0 is out of"),
        (lambda run: run["requests"][1].update(id="</script>"), "appears twice"),
        (lambda run: run["requests"][0].update(prefix=[[1, -5]]), "requests.0.prefix"),
    ],
)
def test_a_damaged_file_is_explained(saved, damage, message):
    _, path = saved
    document = json.loads(path.read_text())
    damage(document)
    path.write_text(json.dumps(document))
    with pytest.raises(PacelineError, match=message):
        Run.load(path)


def test_a_failed_write_leaves_the_earlier_file(saved, monkeypatch):
    run, path = saved

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(PacelineError, match="No space left"):
        simulate(ROWS[:1], **OPTIONS).save(path)
    assert Run.load(path) == run
    assert list(path.parent.iterdir()) == [path]
