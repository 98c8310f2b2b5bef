"""Saved reports and their player, in a real browser."""

# ruff: noqa: RUF001  # the page shows an en dash for nobody

from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from paceline import Run, Traffic, simulate
from paceline.capacity.analysis.knee import measure
from paceline.telemetry.run import Budget, Knee

EXAMPLES = Path(__file__).parents[2] / "examples"
COST = "step=0.01,prompt_token=0.001,decode_token=0.001"


def example(name, **options):
    options = {"policy": "continuous", "cost": "step=1", **options}
    return simulate(EXAMPLES / f"{name}.csv", steps=True, **options)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def in_state(page, state):
    return page.locator(f".panel [data-state={state}]")


def layout(page):
    return page.locator(".card, .panel > *, .transport > *").evaluate_all(
        "all => all.map(e => [e.offsetTop, e.offsetLeft, e.offsetWidth, e.offsetHeight])"
    )


def test_stepping_through_continuous_batching(report):
    page = report(example("continuous", kv_cache_tokens=160))
    expect(page.locator(".player .badge")).to_have_text("Simulated")
    before = layout(page)
    steps = [
        (
            "A: prefill",
            "–",
            16,
            "A joins the batch and reads 1 prompt token, which gives its first",
        ),
        ("A: decode + B: prefill", "–", 32, "A gets its next token. B joins the batch"),
        ("A: decode + B: decode", "B", 32, "B finishes after this step"),
        ("A: decode + C: prefill", "B and A", 32, "A finishes after this step"),
        ("C: decode", "B, A and C", 16, "C finishes after this step"),
    ]
    for number, (batch, finished, used, story) in enumerate(steps, 1):
        expect(page.locator(".panel h3")).to_have_text(f"Step {number} of 5")
        expect(page.locator(".batch")).to_have_text(batch)
        expect(in_state(page, "finished")).to_have_text(finished)
        expect(page.get_by_role("group", name="KV cache")).to_contain_text(f"{used} of 160 used")
        expect(page.locator(".story")).to_contain_text(story)
        assert layout(page) == before
        press(page, "Next")
    expect(page.locator(".status")).to_have_text(["Finished", "Finished", "Decode ✓"])

    for key, number in ("ArrowLeft", 4), ("Home", 1), ("ArrowRight", 2), ("End", 5):
        page.keyboard.press(key)
        expect(page.locator(".panel h3")).to_have_text(f"Step {number} of 5")
    page.locator(".lane").first.click()  # its middle
    expect(page.locator(".panel h3")).to_have_text("Step 3 of 5")


def test_playing_stays_on_the_last_step(report):
    page = report(example("continuous"))
    page.clock.install()
    press(page, "Play")
    page.clock.run_for(2100)
    press(page, "Pause")
    paused_at = page.locator(".panel h3").inner_text()
    page.clock.run_for(9000)
    assert page.locator(".panel h3").inner_text() == paused_at != "Step 1 of 5"
    press(page, "Replay")
    page.clock.run_for(9000)
    expect(page.locator(".panel h3")).to_have_text("Step 5 of 5")
    expect(page.locator(".play")).to_have_text("Play")


def test_a_static_batch_holds_its_members_and_the_axis_can_be_time(report):
    page = report(example("static", policy="static", max_num_seqs=3, cost="step=1,prefill_step=2"))
    page.get_by_role("slider", name="Step").fill("8")
    expect(page.locator(".batch")).to_have_text("c: decode")
    expect(in_state(page, "held")).to_have_text("b and d")
    expect(in_state(page, "waiting")).to_have_text("e")

    def prefill_over_decode():
        prefill, decode = (page.locator(f".bar.{kind}").first for kind in ("prefill", "decode"))
        return prefill.bounding_box()["width"] / decode.bounding_box()["width"]

    assert prefill_over_decode() == pytest.approx(1, abs=0.01)
    page.get_by_role("radio", name="Elapsed time").check()
    assert prefill_over_decode() == pytest.approx(3, abs=0.01)


def test_a_preempted_request_is_paused_and_then_recomputed(report):
    run = example("preemption-900", kv_cache_tokens=8000, max_num_seqs=8, cost=COST)
    out = next(n for n, step in enumerate(run.steps) if step.preempted)
    [name] = run.steps[out].preempted
    back = next(n for n, step in enumerate(run.steps) if n > out and name in step.prefill)
    page = report(run)
    page.get_by_role("slider", name="Step").fill(str(out + 1))
    expect(in_state(page, "paused")).to_have_text(name)
    expect(page.locator(".story")).to_contain_text(f"{name} is paused to make room")
    page.get_by_role("slider", name="Step").fill(str(back + 1))
    expect(in_state(page, "recompute")).to_contain_text(name)

    page.locator(".lanes").get_by_role("button", name=name, exact=True).click()
    expect(page.get_by_role("dialog")).to_contain_text("Preemptions1")
    expect(page.get_by_role("dialog").locator(".legend")).to_contain_text("Paused")


def test_runs_side_by_side_with_a_knee(report):
    rates, budget = (1, 3, 12), Budget(ttft=1.0)
    runs = [simulate(Traffic(rate=rate, requests=60), cost=COST) for rate in rates]
    loads = [measure(run, rate, budget) for run, rate in zip(runs, rates, strict=True)]
    knee = Knee(budget=budget, baseline=None, steps=loads, capacity=3, fails_at=12, complete=True)
    measured = replace(runs[2], source="bench", settings={}, simulation=None)
    page = report(replace(runs[1], knee=knee), measured, color_scheme="dark")

    expect(page.get_by_role("row", name="Latency, mean")).to_contain_text("worse")
    curve = page.get_by_role("img", name="knee at 3.00 offered; budget 1 s")
    expect(curve.locator("canvas")).to_be_visible()
    figure = page.locator("figure", has=curve)
    figure.get_by_text("As a table").click()
    expect(figure.locator("tbody tr")).to_have_count(3)
    expect(page.locator(".findings")).to_contain_text("3.00 requests a second")
    expect(page.locator(".player")).to_have_count(0)

    page.get_by_role("radio", name="run1.json").check()
    expect(page.locator(".title .badge")).to_have_text("Measured by bench")
    expect(page.locator(".diagnosis").last).to_contain_text(measured.summary.diagnosis.text)


def test_ids_stay_text_and_a_phone_with_large_text_needs_no_sideways_scrolling(report):
    ids = ["</script><img src=x onerror=alert(1)>", "__proto__", "<!--" + "long" * 40]
    rows = [{"id": id, "arrival": 0, "prompt_tokens": 4, "output_tokens": 2} for id in ids]
    phone = {"viewport": {"width": 360, "height": 700}, "reduced_motion": "reduce"}
    page = report(simulate(rows, cost="step=1", policy="continuous", steps=True), **phone)
    expect(page.locator(".lanes .name")).to_have_text(ids)
    expect(page.locator("main img")).to_have_count(0)
    for size in "100%", "200%":
        page.evaluate("size => document.documentElement.style.fontSize = size", size)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_long_run_draws_only_what_is_in_view(report):
    run = simulate(Traffic(rate=500, requests=3000, output_tokens=2), cost=COST, steps=True)
    page = report(run)
    page.get_by_role("slider", name="Step").press("End")
    expect(in_state(page, "finished")).to_contain_text("and 2,993 more")
    assert 0 < page.locator(".row").count() <= 160
    expect(page.locator(".tiles")).to_contain_text("overloaded")


def test_a_run_with_no_requests(report):
    run = example("continuous")
    page = report(Run(settings={}, summary=run.summary, requests=[]))
    expect(page.locator(".title .badge")).to_have_text("Source not recorded")
