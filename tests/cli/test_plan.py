import json
import math
import shlex
from pathlib import Path

import pytest

SMALL = "--requests 60 --output-tokens 4"
GPU = "--cost step=0.02,prompt_token=0.0002,decode_token=0.0001"


def planned(paceline, arguments):
    outcome = paceline(f"plan {arguments} -o plan.json")
    assert outcome.error is None
    return json.loads(Path("plan.json").read_text()), outcome


def test_the_last_line_gives_settings_that_meet_the_budget_at_the_capacity(paceline, simulated):
    plan, printed = planned(paceline, f"{SMALL} {GPU} --ttft 200ms --peak-rate 500 --noise 0")
    knee, words = plan["knee"], shlex.split(printed.out.splitlines()[-1])
    assert words[:2] == ["paceline", "serve"] and "--kv-cache-tokens" in words
    assert knee["sizing"]["replicas"] == math.ceil(500 / (0.7 * knee["capacity"]))
    assert knee["capacity"] >= float(printed.line("unchanged").split()[-1]) * 0.99
    again, _ = simulated(f"plan.json {GPU} {shlex.join(words[2:])}")
    assert again["summary"]["inside_ttft"] >= 0.9
    beyond, _ = simulated(f"plan.json {GPU} {shlex.join(words[2:])} --time-scale 0.6")
    assert beyond["summary"]["inside_ttft"] < 0.9


def test_replicas_multiply_the_capacity_and_a_peak_is_counted_in_single_replicas(paceline):
    fixed = "--policy continuous --batch-tokens 96 --max-num-seqs 16 --kv-cache-tokens 4096"
    given = f"{GPU} {fixed} --prompt-tokens 40 --output-tokens 8 --ttft 200ms --peak-rate 5000"
    one, (three, printed) = planned(paceline, given)[0], planned(paceline, f"{given} --replicas 3")
    assert three["knee"]["capacity"] / one["knee"]["capacity"] == pytest.approx(3, rel=0.15)
    needed = [plan["knee"]["sizing"]["replicas"] for plan in (one, three)]
    assert needed[1] == pytest.approx(needed[0], rel=0.15)
    assert printed.out.endswith("--replicas 3\n")
    assert "--replicas takes one value" in paceline(f"plan {given} --replicas 1,2").error


def test_one_value_is_kept_and_several_are_searched(paceline):
    given = "--policy continuous --kv-cache-tokens 4096 --batch-tokens 100 --max-num-seqs 1,6,2"
    settings = planned(paceline, f"{SMALL} {GPU} --latency 300ms {given}")[0]["settings"]
    names = ("policy", "kv_cache_tokens", "max_num_batched_tokens", "max_num_seqs")
    assert [settings[name] for name in names] == ["continuous", 4096, 100, 6]


def test_a_plan_keeps_the_default_gap_or_names_what_it_would_cost(paceline):
    load = "--requests 60 --prompt-tokens 300 --output-tokens 8 --kv-cache-tokens 8192 --noise 0"
    fixed = "--cost step=0.005,prompt_token=0.001 --policy continuous --max-num-seqs 64"
    plan, printed = planned(paceline, f"{load} {fixed} --ttft 5s")
    assert plan["summary"]["inside_gap"] >= 0.9
    assert "chosen to keep every gap within 100 ms" in " ".join(printed.out.split())
    _, printed = planned(paceline, f"{load} {fixed} --ttft 5s --batch-tokens 384")
    said = " ".join(printed.out.split())
    assert "streams stall for" in said and "Keeping every gap within 100 ms would serve" in said
    assert paceline("view plan.json").out.splitlines()[-1] == printed.out.splitlines()[-1]


def test_a_budget_that_nothing_meets_is_said_plainly(paceline):
    _, printed = planned(paceline, f"{SMALL} {GPU} --ttft 1ms --policy deadline")
    assert "even one request at a time misses" in printed.out
    assert "paceline serve" not in printed.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("examples/seats-700.csv", "all arrive together"),
        ("--ttft 1s,2s", "--ttft is the budget"),
        ("--max-num-seqs 4,x", "--max-num-seqs must be a whole number"),
        ("--peak-rate 0", "--peak-rate must be"),
        ("examples/static.csv --questions 2", "describes synthetic traffic"),
    ],
)
def test_a_mistake_gets_one_line_and_no_figures(paceline, arguments, message):
    outcome = paceline(f"plan {arguments}")
    assert message in outcome.error and outcome.out == ""
