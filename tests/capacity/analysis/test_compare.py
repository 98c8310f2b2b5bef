from dataclasses import replace
from itertools import pairwise

from benchmarks.capacity import comparisons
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
    assert compare([few, many]).differences == {"--max-num-seqs": ["3", "64"]}
    assert verdicts(few, many)["Wait, mean"] == "better"
    assert verdicts(many, few)["Wait, mean"] == "worse"
    assert verdicts(few, many)["Requests a second"] == "noise"


def test_throughput_is_told_apart_though_the_slower_run_finished_out_of_order():
    cost = "step=0.005,prompt_token=0.001,decode_token=0.001"
    one, two = (simulate(Traffic(rate=12), cost=cost, replicas=n) for n in (1, 2))
    assert verdicts(one, two)["Requests a second"] == "better"


def test_noise_is_seldom_called_a_difference_and_a_real_one_seldom_missed():
    runs = [comparisons.run_at(0.6, seed, 100) for seed in range(12)]
    repeats = [(each, comparisons.again(each, seed)) for seed, each in enumerate(runs)]
    for pairs in repeats, list(pairwise(runs)):
        found = comparisons.verdicts(pairs)
        assert found["better"] + found["worse"] <= 0.05 * found.total()
    changed = [(it, comparisons.again(it, n, policy="continuous")) for n, it in enumerate(runs)]
    found = comparisons.verdicts_on_real_differences(changed)
    assert found["found"] >= 0.7 * found.total() > 10
    assert found["noise"] == found["backwards"] == 0


def test_it_leads_with_the_targets_and_holds_every_run_to_the_same_ones():
    first = run()
    strict = run(ttft="30ms")
    assert strict.summary.inside_targets < 0.5
    lead = compare([first, strict]).figures[0]
    assert (lead.label, lead.texts) == ("Inside the targets", ["100%", "100%"])


def test_every_difference_in_what_was_given_is_listed():
    other = Traffic(rate=10, requests=9, output_tokens="2-10")
    cost = COST.replace("step=0.02", "step=0.03,state=0.001")
    runs = [run(8), simulate(other, cost=cost, noise=0.1, seed=3, acceptance=0.5, gap="50ms")]
    found = compare(runs).differences
    assert found["--cost step"] == ["0.02", "0.03"] and found["--cost state"] == ["-", "0.001"]
    assert found["--gap"] == ["-", "50ms"] and found["Workload"] == ["15 a second", "10 a second"]
    assert {"--noise", "--seed", "Requests", "Drafts: acceptance"} < found.keys()
    assert "--policy" not in found and "--cost prompt_token" not in found


def test_measured_runs_differ_in_what_ran_the_model():
    setups = ({"quantization": each, "threads": 2} for each in ("int8", "int4"))
    runs = [replace(run(8), simulation=None, measurement={"engine": each}) for each in setups]
    assert compare(runs).differences == {"--quantization": ["int8", "int4"]}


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
    assert text.splitlines()[1].startswith("Inside the targets")
    assert "a.json: " in text and "had different requests" in " ".join(text.split())
    assert text.replace("\n", "").isprintable()
