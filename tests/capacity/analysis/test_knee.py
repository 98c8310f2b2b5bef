"""The search, on a virtual clock, against servers whose knee is known."""

from dataclasses import replace

import pytest

from paceline import Run, Traffic, simulate
from paceline.capacity.analysis.knee import Search, _finish_rate, fewest_samples, measure, sized
from paceline.capacity.simulation.experiment import Experiment, prepared
from paceline.telemetry.profile import choose_cost
from paceline.telemetry.run import Budget

SERVICE = 0.1


def one_seat(arrivals, requests=100, **settings):
    """A server that takes 0.1 s for one request at a time: its workload, baseline and trial."""
    workload = prepared(Traffic(rate=1, arrivals=arrivals, requests=requests, output_tokens=1))
    settings |= {"policy": "continuous", "max_num_seqs": 1}

    def run(workload):
        return Experiment.of(workload, choose_cost(f"step={SERVICE}"), **settings).run(False)

    return workload, run(workload.one_at_a_time(10)), lambda rate: run(workload.at_rate(rate))


@pytest.mark.parametrize("start", [0.7, 6, 90])
@pytest.mark.parametrize("limit", [0.11, 60])
def test_even_arrivals_have_their_knee_at_the_service_rate_however_loose_the_budget(start, limit):
    _, baseline, trial = one_seat("constant")
    knee = Search(trial, Budget(latency=limit), most_steps=20).run(start, baseline).knee
    assert knee.complete
    assert 10 / 1.05 <= knee.capacity <= 10.05
    assert knee.baseline.latency == (SERVICE, SERVICE)
    assert [step.holds for step in knee.steps] == [s.rate <= knee.capacity for s in knee.steps]


def test_random_arrivals_have_the_knee_that_the_queueing_recursion_gives():
    workload, baseline, trial = one_seat("poisson", 300)

    def holds(rate):
        free_at, inside = 0, 0
        for call in workload.at_rate(rate).calls:
            free_at = max(free_at, call.arrival) + SERVICE
            inside += free_at - call.arrival <= 0.3
        return inside >= 270

    known = max(rate / 20 for rate in range(20, 200) if holds(rate / 20))
    run = Search(trial, Budget(latency=0.3)).run(1, baseline)
    assert 4 < known < 8
    assert known / 1.05 <= run.knee.capacity <= known + 0.05
    assert run.summary.arrival_rate == pytest.approx(run.knee.capacity)


def test_refusals_are_misses_though_those_served_are_quick():
    _, baseline, trial = one_seat("poisson", max_concurrent_requests=1)
    knee = Search(trial, Budget(latency=1)).run(5, baseline).knee
    beyond = next(step for step in knee.steps if not step.holds)
    assert knee.capacity < 3
    assert beyond.failed > 10 and beyond.latency == (SERVICE, SERVICE)


def test_a_budget_that_one_at_a_time_misses_gets_no_load():
    _, baseline, _ = one_seat("constant")
    run = Search(pytest.fail, Budget(ttft=0.05)).run(1, baseline)
    assert (run.knee.capacity, run.knee.steps, run.knee.complete) == (0, [], True)
    assert sized(run, 0.3, 30).knee.sizing is None


def test_a_stopped_search_keeps_what_it_has():
    _, baseline, trial = one_seat("constant")
    knee = Search(lambda rate: trial(rate) if rate < 5 else None, Budget(ttft=1)).run(2).knee
    assert (knee.capacity, knee.fails_at, knee.complete) == (4, None, False)
    assert Search(lambda _: None, Budget(ttft=1)).run(2, baseline).knee.capacity == 0


def test_background_requests_are_not_held_to_the_budget():
    run = one_seat("constant", 10)[2](1)
    slow = [replace(r, id=f"b{r.id}", latency=9, service_tier="flex") for r in run.requests]
    assert measure(replace(run, requests=run.requests + slow), 1, Budget(latency=1)).inside == 1


def test_sizing_follows_littles_law_and_survives_the_run_file(tmp_path):
    trial = one_seat("constant")[2]
    run = Search(lambda rate: trial(rate) if rate < 9 else None, Budget(ttft=1)).run(8)
    run = sized(run, headroom=0.25, think_time=9.9, peak_rate=25)
    assert (run.knee.sizing.rate, run.knee.sizing.users, run.knee.sizing.replicas) == (6, 60, 5)
    run.save(tmp_path / "knee.json")
    assert Run.load(tmp_path / "knee.json") == run


def test_higher_percentiles_need_more_samples():
    assert [fewest_samples(Budget(percentile=p)) for p in (50, 90, 99.9)] == [10, 50, 5000]


@pytest.mark.parametrize("policy", ["deadline", "continuous"])
@pytest.mark.parametrize("ttft", [1, 5])
def test_a_short_search_finds_no_more_than_can_be_kept_up_though_seats_hide_the_queue(policy, ttft):
    def experiment(workload):
        cost = choose_cost("step=0.005,prompt_token=0.001,decode_token=0.001")
        return Experiment.of(workload, cost, policy=policy).run(False)

    workload = prepared(Traffic(rate=1, requests=200, prompt_tokens=96, output_tokens=48))
    knee = Search(lambda rate: experiment(workload.at_rate(rate)), Budget(ttft=ttft)).run(2.5).knee
    most = 1 / (0.001 * (96 + 47))  # if steps themselves cost nothing
    assert 0.85 * most < knee.capacity < most
    assert all(bool(step.diagnosis.cause) != step.holds for step in knee.steps)


def test_a_batch_that_ends_in_a_bunch_does_not_pass_for_a_fast_server():
    def finish_rate(requests):
        load = Traffic(rate=18, requests=requests, output_tokens="exp:24")
        cost = "step=0.005,prompt_token=0.001,decode_token=0.001"
        return _finish_rate(simulate(load, cost=cost, policy="static", max_num_seqs=32))

    assert finish_rate(100) < 1.25 * finish_rate(500)
