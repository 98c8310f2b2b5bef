"""What users rely on keeps working: the public names, and the files that they have kept."""

import json

import pytest
from typer.testing import CliRunner

from paceline import Run, simulate
from paceline.cli.main import app
from paceline.jobs import results, store
from paceline.telemetry import profile, run
from tests import surface
from tests.job_files import SAMPLES


def test_the_public_surface_is_the_pinned_one(serve, tiny_model, tmp_path):
    found, pinned = surface.current(serve(tiny_model()), tmp_path), surface.pinned()
    assert sorted(pinned - found) == [], "users rely on these, so they must stay"
    new = sorted(filter(surface.is_shown, found - pinned))
    assert new == [], "the docs show these, so keep them for good: python -m tests.surface"


def test_only_what_the_docs_show_is_pinned():
    hidden = sorted(line for line in surface.pinned() if not surface.is_shown(line))
    assert hidden == [], "users rely on these, so the docs must go on showing them"
    assert not surface.is_shown("python Logprobs.labels = ()")


def test_every_version_of_every_format_has_a_sample():
    formats = {"run": run, "profile": profile, "results": results, "store": store}
    assert {path.name for path in SAMPLES.iterdir()} == {
        f"{name}-v{version}"
        for name, module in formats.items()
        for version in range(1, module.VERSION + 1)
    }


def leaves(value, path=()):
    """Each value in a JSON document, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in pairs for at, leaf in leaves(item, (*path, key)).items()}


def lost(stored, saved_again):
    before, after = (leaves(json.loads(path.read_text())) for path in (stored, saved_again))
    return {
        at
        for at, value in before.items()
        if (at, value) not in after.items() and at != ("version",)
    }


@pytest.mark.parametrize("writer", ["simulate", "bench", "live"])
def test_a_stored_run_opens_whole_replays_and_makes_a_report(writer, tmp_path):
    paths = list(SAMPLES.glob(f"run-v*/{writer}.json"))
    assert paths
    for path in paths:
        stored = Run.load(path)
        stored.save(tmp_path / "again.json")
        assert lost(path, tmp_path / "again.json") == set()
        replayed = simulate(path, cost="step=0.01").requests
        assert [r.prompt_tokens for r in replayed] == [r.prompt_tokens for r in stored.requests]
        page = tmp_path / "page.html"
        assert CliRunner().invoke(app, ["view", str(path), "-o", str(page)]).exit_code == 0
        assert stored.requests[-1].id in page.read_text()


def test_a_stored_profile_opens_whole_and_drives_a_simulation(tmp_path):
    paths = list(SAMPLES.glob("profile-v*/profile.json"))
    assert paths
    for path in paths:
        profile.Profile.load(path).save(tmp_path / "again.json")
        assert lost(path, tmp_path / "again.json") == set()
        used = simulate([{"arrival": 0, "prompt_tokens": 9, "output_tokens": 2}], cost=path)
        terms = json.loads(path.read_text())["cost"]
        assert used.simulation["cost"] == {term: value for term, value in terms.items() if value}
