"""`paceline view` in a terminal. `tests/web` has what it shows in a browser."""

import json
from pathlib import Path

import pytest

STATIC = "simulate examples/static.csv --policy static --cost step=1,prefill_step=2"


def test_one_run_is_printed_as_simulate_printed_it(paceline):
    simulated = paceline(f"{STATIC} --steps -o run.json")
    assert paceline("view run.json") == simulated


def test_two_runs_are_compared_and_written_as_one_file(paceline):
    paceline(f"{STATIC} --max-num-seqs 1,3 -o run.json")
    outcome = paceline("view run-1.json run-3.json -o report.html")
    assert outcome.line("Wait, mean") == "8.80 s 3.40 s -61% ?"
    assert '"name": "run-3.json"' in Path("report.html").read_text()


def test_a_servers_past_comes_with_its_steps(paceline, server):
    request_id = server.complete("Hello", max_tokens=2).json()["id"]
    assert paceline(f"view {server.url} -o report.html").error is None
    assert f'"finished": ["{request_id}"]' in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("examples/static.csv -o out.html", "examples/static.csv is not a run file"),
        ("newer.json -o out.html", "version 2, and this Paceline reads up to version 1"),
        ("nan.json -o out.html", "nan.json"),
        ("missing.json -o out.html", "missing.json"),
        ("-o out.html", "-o needs a run file"),
        ("run.json -o run.json", "must not replace a run; name it run.html"),
        ("run.json -o nowhere/out.html", "there is no folder nowhere"),
        ("run.json -o out.html --port 0", "give only one"),
        ("--port x", "--port must be a whole number"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(paceline, arguments, said):
    paceline(f"{STATIC} --steps -o run.json")
    text = Path("run.json").read_text()
    Path("newer.json").write_text(json.dumps(json.loads(text) | {"version": 2}))
    Path("nan.json").write_text(text.replace('"end": 3.0', '"end": NaN'))
    assert said in paceline(f"view {arguments}").error
    assert Path("run.json").read_text() == text
    assert not Path("out.html").exists()
