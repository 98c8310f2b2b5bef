"""The files in `examples/`, run as the manual says, give their exact answers."""

import re
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[2] / "docs/simulate.md"
TIGHT = "--policy continuous --kv-cache-tokens 8000 --max-num-seqs 8"


def column(run, name):
    return [request[name] for request in run["requests"]]


@pytest.mark.parametrize(
    ("seats", "waits", "mean_wait", "latencies", "finished_at"),
    [
        (1, [0, 5, 9, 16, 14], "8.80", [6, 10, 17, 20, 19], 28),
        (3, [0, 5, 4, 3, 5], "3.40", [6, 13, 12, 11, 10], 19),
    ],
)
def test_static_batches(simulated, seats, waits, mean_wait, latencies, finished_at):
    run, printed = simulated(
        f"examples/static.csv --policy static --max-num-seqs {seats} --cost step=1,prefill_step=2"
    )
    assert column(run, "wait") == waits
    assert column(run, "ttft") == [wait + 3 for wait in waits]
    assert column(run, "latency") == latencies
    assert run["summary"]["finished_at"] == finished_at
    assert printed.line("Wait").startswith(f"{mean_wait} s")


@pytest.mark.parametrize(
    ("name", "at_once", "limit"),
    [("seats-700", 8, "seats"), ("memory-1500", 5, "memory"), ("memory-3900", 2, "memory")],
)
def test_seats_or_memory(simulated, name, at_once, limit):
    run, printed = simulated(f"examples/{name}.csv {TIGHT}")
    summary = run["summary"]
    assert (summary["peak_running"], summary["preemptions"]) == (at_once, 0)
    assert column(run, "waited_for")[at_once:] == [limit] * (12 - at_once)
    assert printed.line(f"  waited for {limit}") == str(12 - at_once)
    assert printed.line("Bound by") == limit


def test_answers_outgrow_memory(simulated):
    run, _ = simulated(f"examples/preemption-900.csv {TIGHT} --steps")
    assert (run["summary"]["peak_running"], run["summary"]["bound_by"]) == (8, "memory")
    assert column(run, "output_tokens") == [400] * 12
    pauses = [(i, id) for i, step in enumerate(run["steps"]) for id in step["preempted"]]
    assert len(pauses) == run["summary"]["preemptions"] > 1
    for index, id in pauses:
        assert id == max(run["steps"][index - 1]["decode"])  # ids are in order of arrival
        assert any(id in step["prefill"] for step in run["steps"][index:])


def test_continuous_batching(simulated):
    run, printed = simulated("examples/continuous.csv --policy continuous --cost step=1 --steps")
    assert [(step["decode"], step["prefill"], step["finished"]) for step in run["steps"]] == [
        ([], {"A": 1}, []),
        (["A"], {"B": 1}, []),
        (["A", "B"], {}, ["B"]),
        (["A"], {"C": 1}, ["A"]),
        (["C"], {}, ["C"]),
    ]
    assert printed.line("4") == "3.00 s 4.00 s A decode, C prefill A"


@pytest.mark.parametrize(
    ("name", "options", "decode_steps", "wait"),
    [
        ("8-2", "--cost step=0.02", 20, 0.4),
        ("8-3", "--cost step=0.02", 0, 0),
        ("1-1", "--cost step=0.02", 0, 0),
        ("64-1", "--cost step=0.02 --max-num-seqs 65", 20, 0.4),
        ("64-1", "--cost step=0.025 --max-num-seqs 65 --time-scale 1.25", 20, 0.5),
        ("8-3", "--cost step=0.02 --max-batch-total-tokens 256", 29, 0.58),
    ],
)
def test_admission_by_ratio(simulated, name, options, decode_steps, wait):
    run, _ = simulated(f"examples/ratio-{name}.csv --policy waiting-ratio {options} --steps")
    running, waiting = map(int, name.split("-"))
    shapes = [(len(step["prefill"]), len(step["decode"])) for step in run["steps"]]
    expected = [(running, 0), *[(0, running)] * decode_steps, (waiting, 0)]
    assert shapes[: len(expected)] == expected
    assert column(run, "wait")[running:] == [wait] * waiting


def test_littles_law(simulated):
    run, printed = simulated("examples/littles-law.csv --cost step=0.05")
    assert run["summary"]["littles_law"] == pytest.approx(
        {"arrival_rate": 20, "mean_latency": 0.25, "in_system": 5, "counted_in_system": 5}
    )
    assert "20.0 arrivals a second x 250 ms each = 5.00 in the system" in printed.out


def test_an_overloaded_server_has_no_steady_latency(simulated):
    run, printed = simulated("examples/littles-law.csv --cost step=0.04 --max-num-seqs 1")
    summary = run["summary"]
    assert (summary["overloaded"], summary["littles_law"]) == (True, None)
    assert summary["requests_per_second"] == 5
    assert printed.line("Latency").startswith("grows grows grows grows")
    assert "Overloaded: 20.0 requests arrive a second and 5.00 finish" in printed.out


def test_every_command_in_the_manual_runs_and_prints_what_is_shown(paceline):
    blocks = re.findall(r"```console\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    sessions = [each for block in blocks for each in block.split("$ paceline ")[1:]]
    assert len(sessions) > 10
    for session in sessions:
        command, *shown = session.replace("\\\n", "").splitlines()
        outcome = paceline(command)
        assert outcome.error is None, command
        assert set(shown) - {"..."} <= set(outcome.out.splitlines()), command
        assert max(map(len, outcome.out.splitlines())) <= 80, command
