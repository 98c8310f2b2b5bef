import json
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.scheduling import StepCost
from paceline.telemetry.profile import Profile, saved_path

STATIC = "simulate examples/static.csv --policy static --cost step=1,prefill_step=2"


def test_several_values_are_compared_and_each_gets_a_run_file(paceline):
    printed = paceline(f"{STATIC} --max-batch-size 1,3 -o run.json")
    assert printed.line("--max-num-seqs") == "1 3"
    assert printed.line("Wait, mean") == "8.80 s 3.40 s"
    runs = [json.loads(Path(f"run-{seats}.json").read_text()) for seats in (1, 3)]
    assert [run["settings"]["max_num_seqs"] for run in runs] == [1, 3]
    assert "steps" not in runs[0]
    assert paceline(f"{STATIC} --max-num-seqs 1 --max-num-seqs 3").out == printed.out


def test_compared_runs_see_the_same_arrivals(paceline):
    paceline("simulate --rate 3 --requests 20 --prompt-tokens 1-99 --policy static,deadline -o r")
    static, deadline = (
        [(r["arrival"], r["prompt_tokens"]) for r in json.loads(path.read_text())["requests"]]
        for path in (Path("r-static"), Path("r-deadline"))
    )
    assert static == deadline
    assert len(set(static)) == 20


def test_a_wide_comparison_is_split_to_fit_the_terminal(paceline):
    lines = paceline(
        "simulate --rate 1,50 --requests 40 --output-tokens 4 --max-concurrent-requests 9 "
        "--policy deadline,continuous,waiting-ratio,static"
    ).out.splitlines()
    assert max(map(len, lines)) <= 80
    assert sum(len(line.split()) - 1 for line in lines if line.startswith("--policy")) == 8


def test_the_cost_is_a_stated_default_until_a_profile_is_saved(paceline, simulated):
    run, printed = simulated("examples/continuous.csv")
    assert "default" in printed.line("Cost from")
    assert run["settings"]["kv_cache_tokens"] is None
    saved_path("model").parent.mkdir(parents=True)
    Profile(StepCost(step=1), limits={"kv_cache_tokens": 4096}).save(saved_path("model"))
    run, printed = simulated("examples/continuous.csv")
    assert "model.json" in printed.out
    assert (run["summary"]["finished_at"], run["settings"]["kv_cache_tokens"]) == (5, 4096)
    run, _ = simulated("examples/continuous.csv --kv-cache-tokens 64")
    assert run["settings"]["kv_cache_tokens"] == 64


def test_the_environment_and_switches_reach_the_simulation(simulated, monkeypatch):
    monkeypatch.setenv("PACELINE_MAX_NUM_SEQS", "2")
    settings = simulated("examples/static.csv --no-prefix-cache")[0]["settings"]
    assert (settings["max_num_seqs"], settings["prefix_cache"]) == (2, False)


def test_tiers_and_refusals_are_reported(simulated):
    Path("load.csv").write_text(
        "arrival,prompt_tokens,output_tokens,service_tier\n0,90,50,\n0,9,2,flex\n0,300,2,flex\n"
    )
    _, printed = simulated("load.csv --ctx 100")
    assert printed.line("Requests served").startswith("2 1 1")
    assert printed.line("Refused as too long").startswith("1 0 1")
    assert printed.line("Tier flex") == "mean p50 p90 p99 max"
    assert "Answers cut short by the context or the cache: 1." in printed.out


def test_an_id_cannot_drive_the_terminal(simulated):
    row = {"id": "\x1b[2J\n", "arrival": 0, "prompt_tokens": 1, "output_tokens": 1, "\x07": 1}
    Path("load.jsonl").write_text(json.dumps(row))
    _, printed = simulated("load.jsonl --steps")
    assert r"\x1b[2J prefill" in printed.out
    assert printed.out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give a workload file, or describe traffic"),
        ("missing.csv", "cannot read missing.csv: No such file"),
        ("examples", "cannot read examples"),
        ("examples/static.csv --rate 2", "--rate describes synthetic traffic"),
        ("examples/static.csv -o examples/static.csv", "is the workload"),
        ("--requests 5", "needs --rate or --clients"),
        ("--rate 1 --max-num-seqs 1,x", "--max-num-seqs must be a whole number"),
        ("--rate 1 --noise 15", "--noise must be at least 0 and under 1, as in 0.15 or 15%"),
        ("--rate 1 --time-scale 0", "--time-scale must be a number"),
        ("--rate 1 --cost stepp=1", "did you mean step?"),
        ("--rate 1 --cost gone.json", "there is no file 'gone.json'"),
        ("--rate 1 -o no/run.json", "cannot write no/run.json"),
        ("--rate 1 --prompt-tokens 999999999", "give --max-model-len to refuse it"),
        ("--rate 1,2,3,4,5 --seed 1,2,3,4,5 --ctx 7,8,9", "75 runs"),
    ],
)
def test_a_mistake_gets_one_line_and_no_figures(paceline, arguments, message):
    outcome = paceline(f"simulate {arguments}")
    assert message in outcome.error
    assert "\n" not in outcome.error
    assert outcome.out == ""


def test_simulating_imports_nothing_that_a_model_or_a_server_needs(paceline):
    command = [sys.executable, "-X", "importtime", "-m", "paceline.cli.main", *STATIC.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "paceline.scheduling.scheduler" in imported
    heavy = {"numpy", "tokenizers", "huggingface_hub", "safetensors", "jinja2", "fastapi"}
    heavy |= {f"paceline.{name}" for name in ("models", "runners", "engine.loop", "server.app")}
    assert imported & heavy == set()
