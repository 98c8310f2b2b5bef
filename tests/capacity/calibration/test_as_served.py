"""What calibration learns from serving, and what the simulator does with it."""

import math
from dataclasses import replace

import pytest

from paceline import Traffic, simulate
from paceline.capacity.calibration.rehearsal import Served, as_served
from paceline.scheduling import StepCost, Work
from paceline.telemetry.profile import Profile

ALONE = Profile(StepCost(step=0.004, prompt_token=0.001, decode_token=0.001))


def test_what_serving_adds_to_every_step_is_not_charged_to_each_row():
    works = [Work(0, 1 + n % 3) for n in range(900)]
    steps = [(work, ALONE.cost.seconds(work) + 0.002) for work in works]
    profile = as_served(ALONE, Served(steps, [0.004, 0.005, 0.9]))
    assert profile.cost.seconds(Work(0, 60)) == pytest.approx(0.066)
    assert (profile.request_seconds, profile.speed_spread) == (0.005, 0)


def test_slow_spells_are_measured():
    steps = [(Work(0, 1), 0.005 * (0.8 if n // 800 % 2 else 1.2)) for n in range(8000)]
    assert as_served(ALONE, Served(steps, [])).speed_spread == pytest.approx(0.2, abs=0.02)


@pytest.fixture
def simulated(tmp_path):
    def run(rate, **measured):
        replace(ALONE, **measured).save(tmp_path / "profile.json")
        load = Traffic(rate=rate, arrivals="constant", requests=300, output_tokens=8)
        return simulate(load, cost=tmp_path / "profile.json", policy="continuous")

    return run


def test_time_outside_the_engine_is_added_to_what_clients_see(simulated):
    plain, slower = simulated(1).summary, simulated(1, request_seconds=0.05).summary
    assert slower.ttft.mean - plain.ttft.mean == pytest.approx(0.05)
    assert slower.latency.mean - plain.latency.mean == pytest.approx(0.05)
    assert slower.inference == plain.inference


def test_slow_spells_cost_little_at_low_load_and_much_near_capacity(simulated):
    light, heavy = (
        simulated(rate, speed_spread=0.2).summary.latency.mean
        / simulated(rate).summary.latency.mean
        for rate in (1, 8)
    )
    assert light == pytest.approx(1, abs=0.05)
    assert heavy > 1.3


def test_a_machine_whose_speed_varies_gets_a_range(simulated):
    assert "range" not in simulated(1).simulation
    run = simulated(1, speed_spread=0.1)
    least, most = run.simulation["range"]["latency"]
    assert least < run.summary.latency.mean < most
    assert most / least == pytest.approx(math.exp(0.4), rel=0.05)
    assert "drifts by up to 20%, so the mean latency may be" in run.simulation["notes"][-1]
