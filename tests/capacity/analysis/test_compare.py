from collections import Counter
from dataclasses import replace

from paceline import Traffic, simulate
from paceline.capacity.analysis.compare import compare
from paceline.capacity.reports.comparison import comparison

COST = "step=0.02,prompt_token=0.0001,decode_token=0.001"


def run(requests=160, **how):
    return simulate(Traffic(rate=15, requests=requests, output_tokens="2-10"), cost=COST, **how)


def verdicts(*runs):
    return {each.label: each.changes[1].verdict for each in compare(runs).figures}


def test_a_real_difference_stands_out_and_an_unchanged_figure_does_not():
    few, many = run(max_num_seqs=3), run()
    assert compare([few, many]).settings == {"max_num_seqs": [3, 64]}
    assert verdicts(few, many)["Wait, mean"] == "better"
    assert verdicts(many, few)["Wait, mean"] == "worse"
    assert verdicts(few, many)["Requests a second"] == "noise"


def test_throughput_is_told_apart_though_the_slower_run_finished_out_of_order():
    cost = "step=0.005,prompt_token=0.001,decode_token=0.001"
    one, two = (simulate(Traffic(rate=12), cost=cost, replicas=n) for n in (1, 2))
    assert verdicts(one, two)["Requests a second"] == "better"


def test_other_seeds_of_one_setting_are_seldom_told_apart():
    runs = [run(80, seed=seed, noise=0.15) for seed in range(40)]
    found = Counter(v for at in range(0, 40, 2) for v in verdicts(*runs[at : at + 2]).values())
    assert found["noise"] >= 0.9 * found.total()
    assert not compare(runs[:2]).same_requests


def test_a_small_steady_difference_counts_in_simulation_but_not_between_measured_runs():
    first = run()
    other = replace(first, requests=[replace(r, ttft=r.ttft * 1.03) for r in first.requests])
    assert verdicts(first, other)["First token, p50"] == "worse"
    assert verdicts(first, replace(other, source="bench"))["First token, p50"] == "noise"


def test_the_table_marks_each_kind_of_change():
    text = comparison([run(max_num_seqs=3), run(), run(5)], ["a.json", "\x1b[2J", "c.json"])
    wait = " ".join(line for line in text.splitlines() if line.startswith("Wait, mean")).split()
    assert "better" in wait and wait[-1] == "?"
    assert "~ marks a difference within the noise" in " ".join(text.split())
    assert "a.json: Bound by seats" in text
    assert text.replace("\n", "").isprintable()
