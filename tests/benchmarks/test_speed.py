import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from xml.etree import ElementTree

import psutil
import pytest

from benchmarks.harness.client import Reply
from benchmarks.harness.prompts import Prompts
from benchmarks.speed import runs, spec_bench
from benchmarks.speed.__main__ import parse_options
from benchmarks.speed.engines import Contender, Engine
from benchmarks.speed.reports import chart, tables
from benchmarks.speed.workloads import CHAT, DEEP, PREFILL, SOLO


def test_each_workload_counts_its_own_tokens():
    def reply(start, times, workload):
        return Reply(start, times, "", workload.prompt_tokens, 0, workload.output_tokens)

    assert SOLO.figures([reply(1, [3, 3.5, 4], SOLO)]) == {"solo": (127, 1)}  # no prefill
    assert PREFILL.figures([reply(1, [3], PREFILL)]) == {"prefill": (1024, 2)}
    assert DEEP.figures([reply(1, [7, 9], DEEP)]) == {"deep": (6000, 6), "deep, decoding": (63, 2)}
    first_wave, second_wave = [reply(1, [2, 5], CHAT)] * 16, [reply(5, [6, 9], CHAT)] * 16
    assert CHAT.figures(first_wave + second_wave) == {"chat": (32 * 128, 8)}


def test_limits_follow_the_ceiling_that_binds(smol):
    weights, output_layer = 134_515_008, 49_152 * 576
    cache_bytes = 30 * 2 * 3 * 64 * 2  # layers, key and value, heads, width, float16
    solo = 30e9 / (weights + 192 * cache_bytes)
    assert SOLO.limits(smol.description, 30e9, 150e9)["solo"] == pytest.approx(solo)
    assert SOLO.limits(smol.description, 30e9, 300e9)["solo"] == pytest.approx(solo)

    attention = 30 * 2 * 576 * 1025 / 2
    prefill = 150e9 / (weights - output_layer + attention + output_layer / 1024)
    assert PREFILL.limits(smol.description, 30e9, 150e9)["prefill"] == pytest.approx(prefill)
    assert PREFILL.limits(smol.description, 60e9, 150e9)["prefill"] == pytest.approx(prefill)


def test_prompts_share_no_prefix(smol):
    prompts = Prompts(smol)
    made = [prompts.fresh(128) for _ in range(1000)]
    assert {len(prompt) for prompt in made} == {128}
    assert len({prompt[0] for prompt in made}) == 1000


@pytest.mark.parametrize("flaw", [{"output_tokens": 127}, {"cached_tokens": 16}, {"error": "x"}])
def test_a_run_that_skipped_work_does_not_count(flaw):
    whole = Reply(0, [1, 2], prompt_tokens=128, output_tokens=128)
    replies = [whole]
    engine = Engine("peer", "", None, 0, lambda *_: replies)
    assert engine.run(SOLO, []) == [whole]
    replies.append(replace(whole, **flaw))
    with pytest.raises(RuntimeError, match="peer failed solo"):
        engine.run(SOLO, [])


def test_a_peer_gets_a_slot_for_each_client():
    echo = f"{sys.executable} -c 'import sys; sys.exit(repr(sys.argv[1:]))'"
    (peer,) = parse_options(["--peer", f"a b={echo} -n={{slots}} {{context}} {{port}}"]).peer
    assert (peer.name, peer.ours) == ("a b", False)
    with pytest.raises(RuntimeError, match=r"\['-n=16', '5120', '\d+'\]"), peer.start(CHAT):
        pass


def test_spec_bench_is_sampled_evenly_by_category(tmp_path):
    categories = ["writing", "writing", "coding", "coding", *["qa"] * 6, "rag"]
    lines = [json.dumps({"category": c, "turns": [str(i), "x"]}) for i, c in enumerate(categories)]
    (file := tmp_path / "question.jsonl").write_text("\n".join(lines))
    assert spec_bench.sample(file, 2) == [
        *(("chat", "0"), ("chat", "2")),
        *(("questions", "4"), ("questions", "7")),
        ("retrieval", "10"),
    ]
    file.write_text(lines[0] + '\n{"category": "qa", "turns": []}')
    with pytest.raises(RuntimeError, match="line 2 is not a question"):
        spec_bench.sample(file, 2)


def scripted(name, *answers, calls=None):
    """An engine that gives these answers in turn: (tokens after the first, their seconds)."""
    script, spent = iter(answers), {"matmul": 0, "attention": 0, "HTTP": 0}

    def generate(workload, prompts):
        tokens, seconds = next(script)
        if calls is not None:
            calls.append(name)
        spent.update(matmul=spent["matmul"] + 3, attention=spent["attention"] + 1)
        spent["HTTP"] += 0.2
        return [Reply(0, [1, 1 + seconds], "a" * tokens, workload.prompt_tokens, 0, tokens + 1)]

    engine = Engine(name, "", psutil.Process(), 1, generate, spent.copy)
    return Contender(name, name.startswith("Paceline"), lambda _: nullcontext(engine))


def at_speeds(name, *speeds, **more):
    return scripted(name, *((127, 127 / speed) for speed in speeds), **more)


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(runs, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(runs, "_IDLE_SECONDS", 0.01)

    def measure(turns, *contenders):
        result = {"model": "a/b", "cpu": "some CPU", "threads": 2, "limits": {"solo": 200}}
        result["ceilings"] = {"bytes_per_second": 30e9, "multiply_adds_per_second": 150e9}
        result |= {"processes": [], "turns": [], "failures": []}
        runs.interleave(contenders, turns, None, result)
        return json.loads(json.dumps(result))

    return measure


@pytest.fixture
def result(measure):
    side_check = replace(SOLO, name="sampling", varies="solo")
    return measure(
        [*(runs.Turn(SOLO, run, []) for run in range(3)), runs.Turn(side_check, 0, [])],
        at_speeds("other Q8_0", 70, 80, 500),
        at_speeds("llama.cpp Q4_K_M", 200, 190, 210),
        at_speeds("Paceline int8", 20, 160, 170, 80),
    )


def words(text):
    return " ".join(text.split())


def test_ratios_are_of_medians_and_to_the_fastest_peer(result):
    versus = "**2.00x** other Q8_0 (80.0) | **0.80x** llama.cpp Q4_K_M (200)"
    assert words(tables.against_peers([result])).endswith(f"b | solo | 3 | int8 | 160 | {versus} |")
    report = words(tables.describe(result))
    assert "solo | Paceline int8 | 160 | 20.0 to 170 (3) | 80% |" in report
    assert "sampling | Paceline int8 | 80.0 (0.50x) |" in report


def test_a_busy_machine_is_reported(result):
    for turn in result["turns"]:
        turn["others_cpus"] = 0
    assert "not quiet" not in tables.describe(result)
    result["turns"][0]["others_cpus"] = 0.5
    assert "not quiet: in 1 of 10 turns" in tables.describe(result)


def test_bars_are_in_proportion(result):
    bars = ElementTree.fromstring(chart.draw([result])).findall("{*}rect")
    widths = [int(bar.get("width")) for bar in bars]
    assert [200 * width / widths[0] for width in widths] == pytest.approx([200, 160, 80], abs=0.5)


def test_http_is_a_share_of_step_time_but_no_part_of_it(result):
    assert "solo | Paceline int8 | 75.0% | 25.0% | 5.0% |" in words(tables.describe(result))


def test_engines_take_turns_and_one_that_fails_drops_out(measure):
    calls = []
    result = measure(
        [runs.Turn(SOLO, run, []) for run in range(4)],
        at_speeds("Paceline int8", 1, 1, 1, 1, calls=calls),
        scripted("lazy", (127, 1), (5, 1), calls=calls),
        at_speeds("other", 1, 1, 1, 1, calls=calls),
    )
    assert "".join(name[0] for name in calls) == "Plo" + "loP" + "Po" + "oP"
    assert "Failed: lazy, solo: lazy failed solo: it computed (128, 6)" in tables.describe(result)


def test_spec_bench_adds_up_tokens_and_seconds(measure, smol):
    questions = [("chat", "Hello"), ("summary", "Sum it up"), ("summary", "And this")]
    result = measure(
        spec_bench.turns(questions, 100, smol),
        scripted("Paceline int8", (60, 6), (10, 1), (30, 3)),
        scripted("Paceline int8+text", (60, 3), (10, 0.25), (30, 0.75)),
        scripted("peer Q4_0", (60, 3), (10, 0.5), (30, 1.5)),
        scripted("peer Q4_0+text", (60, 1), (20, 0.5), (40, 0.5)),
    )
    report = words(tables.describe(result))
    ours = "25.0 (2.50x) | 20.0 (2.00x) | 40.0 (4.00x) | 100 | 3 of 3 | **1.25x** peer Q4_0 (20.0)"
    assert f"Paceline int8+text | {ours}" in report
    assert "peer Q4_0+text | 60.0 (3.00x) | 60.0 (3.00x) | 60.0 (3.00x) | 120 | 1 of 3" in report
    assert "**0.42x** peer Q4_0+text (60.0)" in tables.against_peers([result])
