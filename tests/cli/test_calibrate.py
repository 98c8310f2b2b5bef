import re

import pytest
from typer.testing import CliRunner

from paceline.cli.main import app
from paceline.errors import PacelineError
from paceline.telemetry.profile import Profile, choose_cost


def calibrate(*arguments):
    return CliRunner().invoke(app, ["calibrate", *map(str, arguments)], catch_exceptions=False)


def test_it_prints_its_error_and_saves_what_simulate_then_uses(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "profile.json"
    result = calibrate(tiny_model(), "-o", path, "--kv-cache-tokens", 128, "--threads", 1)
    assert re.search(r"Error on \d+ steps that it was not fitted to: median \d", result.output)
    assert int(re.search(r"Then (\d+) steps that served", result.output.replace(",", ""))[1]) > 100
    profile = Profile.load(path)
    assert profile.cost.prompt_token > 0
    assert profile.limits == {"kv_cache_tokens": 128, "max_model_len": 128}
    assert choose_cost(None) == profile


def test_an_output_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    with pytest.raises(PacelineError, match="there is no folder"):
        calibrate("never/loaded", "-o", tmp_path / "missing" / "profile.json")
