from dataclasses import asdict, replace
from xml.etree import ElementTree

import pytest

from benchmarks.harness.client import Reply
from benchmarks.harness.prompts import Prompts
from benchmarks.speed import chart as speed_chart
from benchmarks.speed import report as speed_report
from benchmarks.speed.engines import Engine
from benchmarks.speed.workloads import CHAT, NEIGHBOUR, PREFILL, SOLO


def test_each_workload_counts_its_own_tokens():
    assert SOLO.tokens_per_second([Reply(1, [3, 3.5, 4])]) == 127  # the prefill is left out
    assert PREFILL.tokens_per_second([Reply(1, [3])]) == 512
    first_wave, second_wave = [Reply(1, [2, 5])] * 16, [Reply(5, [6, 9])] * 16
    assert CHAT.tokens_per_second(first_wave + second_wave) == 32 * 128 / 8


def test_limits_follow_the_ceiling_that_binds(smol):
    weights, output_layer = 134_515_008, 49_152 * 576
    cache_bytes = 30 * 2 * 3 * 64 * 2  # layers, key and value, heads, width, float16
    solo = 30e9 / (weights + 192 * cache_bytes)
    assert SOLO.limit(smol.description, 30e9, 150e9) == pytest.approx(solo)
    assert SOLO.limit(smol.description, 30e9, 300e9) == pytest.approx(solo)

    attention = 30 * 2 * 576 * 1025 / 2
    prefill = 150e9 / (weights - output_layer + attention + output_layer / 1024)
    assert PREFILL.limit(smol.description, 30e9, 150e9) == pytest.approx(prefill)
    assert PREFILL.limit(smol.description, 60e9, 150e9) == pytest.approx(prefill)


def test_prompts_share_no_prefix(smol):
    prompts = Prompts(smol)
    made = [prompts.fresh(128) for _ in range(1000)]
    assert {len(prompt) for prompt in made} == {128}
    assert len({prompt[0] for prompt in made}) == 1000


@pytest.mark.parametrize("flaw", [{"output_tokens": 127}, {"cached_tokens": 16}, {"error": "x"}])
def test_a_run_that_skipped_work_does_not_count(flaw):
    whole = Reply(0, [1, 2], prompt_tokens=128, output_tokens=128)
    replies = [whole]
    engine = Engine("peer", {}, None, 0, lambda *_: replies)
    assert engine.run(SOLO, []) == [whole]
    replies.append(replace(whole, **flaw))
    with pytest.raises(RuntimeError, match="peer failed solo"):
        engine.run(SOLO, [])


@pytest.fixture
def result():
    speeds = {
        ("solo", "OpenVINO"): [70, 75, 500],
        ("solo", "llama.cpp"): [100, 90, 110],
        ("solo", "Paceline"): [20, 160, 170],
        ("neighbour", "Paceline"): [80],
    }
    rest = {"ttft": 0.1, "largest_gap": 0.02, "others_cpus": 0}
    rest["seconds"] = {"matmul": 3, "attention": 1, "HTTP": 0.2}
    process = {"settings": {}, "launch_seconds": 1, "peak_mib": 300, "idle_cpus": 0}
    return {
        "model": "a/b",
        "cpu": "some CPU",
        "threads": 2,
        "versions": [],
        "ceilings": {"bytes_per_second": 30e9, "multiply_adds_per_second": 150e9},
        "workloads": [asdict(workload) | {"limit": 200} for workload in (SOLO, NEIGHBOUR)],
        "processes": [{"engine": "Paceline", "workloads": ["solo"], **process}],
        "runs": [
            {"workload": workload, "engine": engine, "tokens_per_second": speed, **rest}
            for (workload, engine), values in speeds.items()
            for speed in values
        ],
    }


def test_ratios_are_of_medians_and_to_the_faster_peer(result):
    report = " ".join(speed_report.describe(result).split())
    assert "solo | Paceline | 160.0 | 20.0 to 170.0 (3) | 1.60x llama.cpp | 80% |" in report
    assert "neighbour | Paceline | 80.0 | 80.0 to 80.0 (1) | 0.50x solo |" in report
    assert "not quiet" not in report
    result["runs"][0]["others_cpus"] = 0.5
    assert "not quiet: in 1 of 9 runs" in speed_report.describe(result)


def test_bars_are_in_proportion(result):
    bars = ElementTree.fromstring(speed_chart.draw([result])).findall("{*}rect")
    widths = [int(bar.get("width")) for bar in bars]
    assert [160 * width / widths[0] for width in widths] == pytest.approx([160, 100, 75], abs=0.5)


def test_http_is_a_share_of_step_time_but_no_part_of_it(result):
    rows = [line.replace("|", " ").split() for line in speed_report.describe(result).splitlines()]
    assert ["solo", "75.0%", "25.0%", "5.0%"] in rows
