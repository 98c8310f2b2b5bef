"""The sliders, and the simulations behind them."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from paceline import InvalidRequest, simulate
from paceline.web import what_if
from paceline.web.presets import PRESETS, STOPS

EXAMPLES = Path(__file__).parents[2] / "examples"


def question(preset, **changes):
    given = {"preset": preset, "scripted": bool(PRESETS[preset].script), **PRESETS[preset].values}
    return given | changes


def test_request_size_decides_how_many_run(visit, viewer):
    page = visit(viewer)
    running, waiting = (
        page.get_by_role("group", name=n, exact=True) for n in ("Run at once", "Wait")
    )
    for size, run, why in (700, 8, "seats"), (1500, 5, "cache"), (3900, 2, "cache"):
        stop = STOPS["prompt_tokens"].index(size)
        page.get_by_role("slider", name="Request size").fill(str(stop))
        expect(running.locator("b")).to_have_text(str(run))
        expect(waiting.locator("b")).to_have_text(str(12 - run))
        expect(waiting).to_contain_text(why)

    page.get_by_role("slider", name="Cache size").press("Home")
    expect(page.get_by_role("group", name="All done after")).to_contain_text("12 refused")
    expect(page.locator(".player")).to_have_count(0)

    page.get_by_role("combobox", name="Example").select_option("Static batches")
    expect(page.get_by_role("group", name="Mean wait")).to_contain_text("3.40 s")
    page.get_by_role("slider", name="Seats").press("Home")
    expect(page.get_by_role("group", name="Mean wait")).to_contain_text("8.80 s")


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_its_example_file(name):
    preset = PRESETS[name]
    settings = {key: preset.values[key] for key in ("policy", "max_num_seqs", "kv_cache_tokens")}
    theirs = simulate(EXAMPLES / f"{name}.csv", cost=preset.cost, **settings)
    assert what_if.answer(what_if.checked_question(question(name))).summary == theirs.summary


@pytest.mark.parametrize("change", [{"requests": 10**9}, {"preset": "x"}, {"rate": [1]}])
def test_only_the_sliders_own_values_are_simulated(viewer, change):
    body = question("continuous") | change
    reply = httpx.post(f"{viewer}/what-if", json=body, trust_env=False, verify=False)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith(f"{next(iter(change))} must be one of")


def answer_in_subprocess(preset):
    with ThreadPoolExecutor(1) as thread:  # Playwright has an event loop running on this one
        return thread.submit(asyncio.run, what_if.answer_in_subprocess(question(preset))).result()


def test_the_servers_own_settings_do_not_reach_a_simulation(monkeypatch):
    monkeypatch.setenv("PACELINE_MAX_MODEL_LEN", "100")
    assert json.loads(answer_in_subprocess("seats-700"))["summary"]["failed"] == 0


def test_a_simulation_that_takes_too_long_is_ended(monkeypatch):
    monkeypatch.setattr(what_if, "MAX_SIMULATION_SECONDS", 0.001)
    with pytest.raises(InvalidRequest, match="try fewer or shorter requests"):
        answer_in_subprocess("seats-700")
