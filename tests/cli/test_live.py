"""The commands that read or load a real server, on a tiny model."""

import json
from pathlib import Path

import pytest


def written(paceline, command):
    outcome = paceline(f"{command} -o run.json")
    assert outcome.error is None
    return json.loads(Path("run.json").read_text()), outcome


def test_bench_then_replay_and_plan_from_the_servers_own_past(paceline, serve, tiny_model):
    server = serve(tiny_model(), policy="continuous", max_num_seqs=1, api_key="lab")
    key = "--api-key lab"
    load = "--rate 1000 --requests 12 --prompt-tokens 20 --output-tokens 30"
    run, _ = written(paceline, f"bench {server.url} {key} {load}")
    assert run["settings"]["max_num_seqs"] == 1
    assert {request["output_tokens"] for request in run["requests"]} == {30}
    assert all(0 < r["inference"] <= r["latency"] for r in run["requests"])

    replay, printed = written(paceline, f"simulate {server.url} {key} --max-num-seqs 4")
    assert (replay["settings"]["policy"], replay["settings"]["max_num_seqs"]) == ("continuous", 4)
    assert [request["output_tokens"] for request in replay["requests"]] == [2] + [30] * 12
    assert replay["requests"][0]["arrival"] == 0
    assert "the server" in printed.line("Cost from")

    fixed = "--requests 20 --output-tokens 2 --batch-tokens 99 --policy continuous"
    plan, printed = written(paceline, f"plan --server {server.url} {key} {fixed}")
    assert plan["simulation"]["cost"] == pytest.approx(replay["simulation"]["cost"])
    assert printed.line("unchanged (continuous)").startswith("1 99")
    assert printed.out.splitlines()[-1].startswith(f"paceline serve {server.engine.model.name}")
    assert "needs an API key" in paceline(f"simulate {server.url}").error


def test_decisions_are_sent_at_the_size_that_is_simulated(paceline, server):
    load = "--clients 2 --requests 2 --prompt-tokens 60 --questions 3"
    measured, _ = written(paceline, f"bench {server.url} {load}")
    simulated, _ = written(paceline, f"simulate {load}")
    for live, predicted in zip(measured["requests"], simulated["requests"], strict=True):
        assert live["prompt_tokens"] == pytest.approx(predicted["prompt_tokens"], abs=3)
        assert live["ttft"] == live["latency"] >= live["inference"] > 0
    assert len(server.http.get("/run").json()["requests"][-1]["questions"]) == 3
