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
    expect(page.get_by_role("group", name="All done after")).to_contain_text("12 too long")
    expect(page.locator(".player")).to_have_count(0)

    page.get_by_role("combobox", name="Example").select_option("Static batches")
    expect(page.get_by_role("group", name="Mean wait")).to_contain_text("3.40 s")
    page.get_by_role("slider", name="Seats").press("Home")
    expect(page.get_by_role("group", name="Mean wait")).to_contain_text("8.80 s")


def slide(page, label, name, value):
    page.get_by_role("slider", name=label).fill(str(STOPS[name].index(value)))


def test_cut_answers_are_said_and_settings_survive_a_reload_and_can_be_restored(visit, viewer):
    page = visit(f"{viewer}?preset=preemption-900&max_num_seqs=5")  # no slider stops at 5
    restore, seats = page.get_by_role("button", name="Restore"), page.get_by_label("Seats").first
    expect(page.get_by_text("Each request is 900 + 400 = 1,300 tokens in all.")).to_be_visible()
    expect(seats).to_have_attribute("aria-valuetext", "8")
    expect(restore).to_be_disabled()
    slide(page, "Cache size", "kv_cache_tokens", 1000)
    expect(page).to_have_url(f"{viewer}?preset=preemption-900&kv_cache_tokens=1000")
    page.reload()
    expect(page.locator(".warning")).to_contain_text("Answers cut short")
    expect(page.get_by_role("group", name="All done after")).to_contain_text("12 cut short")
    restore.click()
    expect(page.get_by_role("group", name="All done after")).to_contain_text("2 preemptions")
    expect(page.locator(".warning")).to_have_count(0)


def test_on_a_phone_the_results_stay_in_sight_and_agree_with_the_lesson(visit, viewer):
    page = visit(f"{viewer}?preset=ratio-8-2", viewport={"width": 390, "height": 700})
    expect(page.locator(".results > .tiles b")).to_contain_text(["8", "2"])
    load = page.get_by_role("slider", name="Load")
    load.evaluate("slider => slider.scrollIntoView({block: 'center'})")
    before = load.bounding_box()
    load.press("End")
    expect(page.get_by_role("group", name="Run at once")).to_contain_text("of 12 requests")
    assert load.bounding_box() == before and page.evaluate("scrollY") > 0
    for tile in page.locator(".results > .tiles > *").all():
        expect(tile).to_be_in_viewport(ratio=1)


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
