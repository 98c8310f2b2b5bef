"""Calibration, on a clock that only steps move, so that the right answer is known."""

import random
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import pytest

from paceline import Traffic, simulate
from paceline.capacity.calibration import steps as calibration
from paceline.engine import dummy_steps, starting_cost
from paceline.engine.sizing import fit, open_fitted
from paceline.models import load_model
from paceline.records import FULL_ATTENTION
from paceline.runners import cache_layout
from paceline.scheduling import StepCost, Work
from paceline.settings import Settings
from paceline.telemetry.profile import Profile, saved_path
from tests.models.tiny_families import FAMILIES, SIZES

TRUE_COST = StepCost(0.001, 0, 0.0007, 0.0009, 8e-7, 4e-7, 0.004)


class KnownRunner:
    device, instruction_set = "cpu", "known"
    layout, cost = FULL_ATTENTION, TRUE_COST

    def __init__(self):
        self.now, self.noise, self.chance = 0.0, 0.0, random.Random(0)

    def run(self, step):
        stall = 5 if self.chance.random() < self.noise / 2 else 1
        self.now += (
            self.cost.seconds(Work.of(step.rows))
            * self.chance.uniform(1 - self.noise, 1 + self.noise)
            * stall
        )


@pytest.fixture
def runner(monkeypatch, tmp_path):
    runner = KnownRunner()
    for module in (calibration, dummy_steps):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: runner.now))
    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path))
    return runner


def test_a_known_cost_is_recovered(smol, runner):
    profile = calibration.calibrate(smol, fit(Settings(), smol.description), runner)
    assert profile.cost.terms() == pytest.approx(TRUE_COST.terms(), rel=0.01, abs=1e-8)
    assert profile.held_out_error["p90"] < 0.005


def test_a_recurrent_model_with_experts_is_calibrated_and_simulated(tiny_model, runner, tmp_path):
    model = load_model(tiny_model(**SIZES | deepcopy(FAMILIES["qwen3_5_moe"])))
    runner.layout = cache_layout(model.description, "int8")
    sparsity = starting_cost.sparsity_of(model.description)
    runner.cost = replace(TRUE_COST, state=0.0005, draft_token=0.0002, sparsity=sparsity)
    calibration.calibrate(model, fit(Settings(), model.description), runner).save(tmp_path / "p")
    cost = Profile.load(tmp_path / "p").cost
    assert cost.terms() == pytest.approx(runner.cost.terms(), rel=0.02, abs=1e-7)
    assert cost.sparsity == sparsity
    three_states = 16 * 3 * (runner.layout.state_blocks + 1)
    traffic = Traffic(clients=8, requests=16, prompt_tokens=8, output_tokens=8)
    summary = simulate(
        traffic, cost=tmp_path / "p", kv_cache_tokens=three_states, policy="continuous"
    ).summary
    assert (summary.failed, summary.peak_running, summary.bound_by) == (0, 3, "memory")


@pytest.mark.parametrize("family", ["mistral", "gemma4_e", "qwen3_5", "lfm2"])
def test_the_kernels_take_the_made_up_steps_of_every_kind_of_memory(tiny_model, family):
    model = load_model(tiny_model(**SIZES | deepcopy(FAMILIES[family])))
    config, runner = open_fitted(model, Settings(threads=1, max_model_len=200, max_num_seqs=4))
    profile = calibration.calibrate(model, config, runner, seconds=0.01)
    assert profile.cache_layout == runner.layout != FULL_ATTENTION


def test_noise_shows_in_the_held_out_error_and_stalls_do_not_spoil_the_fit(smol, runner):
    runner.noise = 0.1
    profile = calibration.calibrate(smol, fit(Settings(), smol.description), runner)
    assert 0.03 < profile.held_out_error["p50"] < 0.08
    for term in ("prompt_token", "decode_token", "attention_pair"):
        assert profile.cost.terms()[term] == pytest.approx(TRUE_COST.terms()[term], rel=0.1)


def test_the_estimate_at_launch_is_quick_and_close(smol, runner):
    cost = starting_cost.starting_cost(smol, fit(Settings(), smol.description), runner)
    assert runner.now < 0.2
    for work in (Work().with_decodes(1, 100), Work().with_decodes(8, 2000).with_chunk(500, 64)):
        assert cost.seconds(work) == pytest.approx(TRUE_COST.seconds(work), rel=0.3)


def test_launch_takes_a_saved_profile_only_for_the_same_way_of_running(smol, runner):
    settings, saved = fit(Settings(threads=2), smol.description), StepCost(step=7)
    path = saved_path(starting_cost.profile_key(smol, settings, runner))
    path.parent.mkdir()
    Profile(saved).save(path)
    assert starting_cost.starting_cost(smol, settings, runner) == saved
    assert runner.now == 0
    other = fit(Settings(threads=1), smol.description)
    assert starting_cost.starting_cost(smol, other, runner) != saved
