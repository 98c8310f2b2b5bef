"""The player's reasons, keys and jumps, in a real browser."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from paceline import Run, simulate

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLES = Path(__file__).parents[1] / "samples" / "run-v1"
COST = "step=0.01,prompt_token=0.001,decode_token=0.001"


def example(name, policy="continuous"):
    limits = {"kv_cache_tokens": 8000, "max_num_seqs": 8}
    return simulate(EXAMPLES / f"{name}.csv", steps=True, cost=COST, policy=policy, **limits)


def expect_step(page, number):
    expect(page.locator(".panel h3")).to_contain_text(f"Step {number:,} of")


def test_a_preemption_is_easy_to_find_and_its_reason_is_the_schedulers(report):
    run = example("preemption-900")
    first, second, *_ = (n + 1 for n, step in enumerate(run.steps) if step.preempted)
    [name] = run.steps[first - 1].preempted
    page = report(run)
    page.get_by_role("combobox", name="Jump to").select_option("preemption")
    page.get_by_role("button", name="Next event").click()
    expect_step(page, first)
    expect(page.locator(".story")).to_contain_text(  # 900 + 86 tokens, in blocks of 16
        f"because {name}, which was preempted, is first in line and needs 992 tokens of cache, "
        "with 976 free"
    )
    for key, number in ("n", second), ("p", first), ("Home", 1):
        page.keyboard.press(key)
        expect_step(page, number)

    mark = page.locator(f".lane .preempted[data-step='{first - 1}']")
    mark.click(position={"x": 3, "y": 8})  # which is over an earlier step
    expect_step(page, first)

    page.clock.install()
    page.clock.pause_at("2100-01-01")
    page.get_by_role("slider", name="Step").fill(str(first - 2))
    page.get_by_role("combobox", name="Speed").select_option("100 a second")
    page.get_by_role("button", name="Play", exact=True).click()
    page.clock.run_for(500)
    expect_step(page, first)


def test_a_static_batch_with_one_running_says_who_has_a_seat(report):
    page = report(example("seats-700", policy="static"))
    story = page.locator(".story")
    expect(story).to_contain_text("and 4 more have seats but sit out, as others took all of the")
    expect(story).to_contain_text("wait because all 8 seats are taken, though not all by requests")


@pytest.mark.parametrize("name", ["live", "simulate"])
def test_the_releases_run_files_play(report, name):
    run = Run.load(SAMPLES / f"{name}.json")
    page = report(run)
    page.get_by_role("slider", name="Step").press("Home")
    for number in range(1, min(len(run.steps), 12)):
        expect_step(page, number)
        assert "undefined" not in page.locator(".story").inner_text()
        page.keyboard.press("ArrowRight")


def test_the_keys_work_after_a_slider_is_dragged_but_not_once_it_is_tabbed_to(visit, viewer):
    page = visit(f"{viewer}?preset=continuous")
    expect(page.get_by_role("list", name="Keys")).to_contain_text("Spaceplay or pause")
    seats = page.get_by_role("slider", name="Seats")
    with page.expect_response("**/what-if"):
        seats.click(position={"x": seats.bounding_box()["width"] - 2, "y": 10})
    expect(page.locator(".results")).to_have_attribute("aria-busy", "false")
    chosen = seats.input_value()
    page.keyboard.press("ArrowRight")
    expect_step(page, 2)
    page.keyboard.press("Space")
    expect(page.locator(".play")).to_have_text("Pause")
    assert (seats.input_value(), page.evaluate("scrollY")) == (chosen, 0)

    page.get_by_role("radio", name="continuous").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowLeft")
    expect(seats).to_have_value(str(int(chosen) - 1))
