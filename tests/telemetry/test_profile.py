import json
import os

import pytest

from paceline.errors import PacelineError
from paceline.scheduling import StepCost
from paceline.telemetry.profile import DEFAULT_COST, Profile, choose_cost, saved_path

PROFILE = Profile(
    StepCost(step=0.001, prompt_token=0.0007, attention_pair=1 / 3e6, weight_read=0.004),
    limits={"kv_cache_tokens": 4096, "max_model_len": 2048},
    measured_on={"model": "some/model", "threads": 2},
    held_out_error={"steps": 50, "p50": 0.02, "p90": 0.07},
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path / "cache"))
    saved_path("any").parent.mkdir(parents=True)


def test_a_profile_reads_back_exactly_even_if_its_name_looks_like_terms(tmp_path):
    PROFILE.save(path := tmp_path / "threads=2.json")
    assert choose_cost(str(path)) == PROFILE
    path.write_text(path.read_text(), encoding="utf-16")
    assert choose_cost(path) == PROFILE


def test_terms_set_no_limits():
    assert choose_cost("step=1,prefill_step=2") == Profile(StepCost(step=1, prefill_step=2))


def test_without_a_cost_the_newest_sound_profile_is_used_or_else_a_stated_default(caplog):
    assert choose_cost(None).cost == StepCost.parse(DEFAULT_COST)
    assert "default" in choose_cost(None).origin
    Profile(StepCost(step=1)).save(saved_path("older"))
    PROFILE.save(saved_path("newer"))
    saved_path("newest").write_text('{"version": 1, "cost": {"ste')
    for seconds, name in enumerate(["older", "newer", "newest"]):
        os.utime(saved_path(name), (seconds, seconds))
    assert choose_cost(None) == PROFILE
    assert "some/model" in choose_cost(None).origin
    assert "newest.json" in caplog.text


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"version": 2, "cost": {"step": 1}}, "version 2.*upgrade"),
        ({"version": "one", "cost": {"step": 1}}, "not a version"),
        ({"version": 1, "summary": {}}, "not a profile"),
        ([1, 2], "not a profile"),
        ({"version": 1, "cost": [1]}, "cost must be an object"),
        ({"version": 1, "cost": {"step": None}}, "step must be a number"),
        ({"version": 1, "cost": {"stpe": 1}}, "did you mean step"),
        ({"version": 1, "cost": {"step": 1}, "limits": {"max_model_len": 0}}, "max_model_len must"),
    ],
)
def test_a_bad_profile_is_named_with_its_fault(tmp_path, document, message):
    (path := tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(PacelineError, match=f"bad.json.*{message}"):
        choose_cost(path)


def test_a_missing_file_says_what_cost_takes():
    with pytest.raises(PacelineError, match=r"or terms such as.*no file 'nowhere\.json'"):
        choose_cost("nowhere.json")
