"""A report says what the terminal says, and what its figures show, in a real browser."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from paceline import Run, Traffic, simulate
from paceline.cli.main import app
from paceline.telemetry.profile import DEFAULT_COST
from tests.job_files import SAMPLES
from tests.serving import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
PHONE = {"viewport": {"width": 390, "height": 800}}


def paceline(*words):
    line = " ".join(map(str, words))
    if "://" in line:  # it needs an event loop, and Playwright has this thread's
        command = [sys.executable, "-m", "paceline.cli.main", *line.split()]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    outcome = CliRunner().invoke(app, line.split())
    assert outcome.exit_code == 0, outcome.exception
    return outcome.stdout


@pytest.fixture
def view(visit, tmp_path):
    """The page that `paceline view` writes, and what it printed, on one line."""

    def open_view(source, **options):
        printed = paceline("view", source, "-o", tmp_path / "page.html")
        page = visit((tmp_path / "page.html").as_uri(), offline=True, **options)
        said = page.locator(".diagnosis").inner_text().split()
        assert " ".join(said) in " ".join(printed.split())
        return page

    return open_view


def tile(page, name):
    return page.locator(".tiles").get_by_role("group", name=name, exact=True)


def assert_nothing_is_cut(page):
    hidden = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText)"
    assert page.locator("html, .folding, .wrapping > *").evaluate_all(hidden) == []


def test_a_comparison_leads_with_the_targets_and_lists_every_difference(report):
    load, slower = Traffic(rate=4, requests=100), DEFAULT_COST.replace("0.005", "0.0051")
    first = simulate(load, cost=DEFAULT_COST, policy="continuous")
    page = report(first, simulate(load, cost=slower, policy="deadline"))
    figures = page.get_by_role("region", name="Side by side")
    lead = figures.locator("tbody tr").first
    expect(lead).to_have_text(re.compile(r"Inside the targets\d\d?% 100% \+\d+ pts better"))
    expect(figures.get_by_role("row", name="Largest gap")).to_contain_text("better")
    given = page.get_by_role("region", name="What differs").locator("tbody tr")
    expect(given).to_have_text(["--policycontinuousdeadline", "--cost step0.0050.0051"])

    points = page.locator("figure", has_text="First token, p90")
    colours = points.locator(".dot").evaluate_all("all => all.map(e => getComputedStyle(e).color)")
    assert len(set(colours)) == 2
    points.get_by_text("As a table").click()
    row = points.get_by_role("row", name="run0.json")
    expect(row).to_contain_text(f"{1000 * first.summary.ttft.p90:.0f} ms")

    page.set_viewport_size(PHONE["viewport"])
    assert_nothing_is_cut(page)


def test_each_tier_has_its_figures_and_drafts_are_shown(view, tmp_path):
    simulate(EXAMPLES / "mixed.csv", cost=DEFAULT_COST + ",weight_read=0.01", acceptance=0.8).save(
        tmp_path / "run.json"
    )
    page = view(tmp_path / "run.json")
    expect(page.locator(".diagnosis")).to_contain_text("All 4 interactive requests met the targets")
    expect(tile(page, "Inside the targets")).to_contain_text("100%of interactive requests")
    expect(page.get_by_role("group", name="Interactive")).to_contain_text("all within 1 s")
    background = page.get_by_role("group", name="Background")
    expect(background).to_contain_text("median")
    expect(background.locator(".bad")).to_have_count(0)
    expect(page.get_by_text(re.compile(r"Drafts: \d+ of \d+ tokens accepted"))).to_be_visible()


def test_a_bounded_queue_is_called_that(view, tmp_path):
    load = Traffic(rate=20, requests=100, output_tokens=8)
    simulate(load, cost=DEFAULT_COST, max_concurrent_requests=10).save(tmp_path / "run.json")
    page = view(tmp_path / "run.json")
    expect(page.locator(".warning")).to_contain_text("The queue is bounded")
    expect(tile(page, "Requests")).to_contain_text(re.compile(r"\d+ found the queue full"))
    expect(page.locator("main")).not_to_contain_text(re.compile("grows", re.IGNORECASE))


def test_a_plan_is_judged_by_its_budget_and_has_its_line(view, tmp_path):
    fixed = "--policy continuous --batch-tokens 384 --max-num-seqs 16 --requests 50"
    load = f"--cost {DEFAULT_COST} --output-tokens 4 --latency 5s"
    printed = paceline("plan", fixed, load, "-o", tmp_path / "plan.json")
    page = view(tmp_path / "plan.json", **PHONE)
    assert Run.load(tmp_path / "plan.json").summary.inside_targets < 0.9
    expect(tile(page, "Inside the budget")).to_contain_text("100%")
    expect(page.locator(".target b")).to_have_text(["Latency"])
    expect(page.locator(".command")).to_have_text(printed.splitlines()[-1])
    assert_nothing_is_cut(page)


def test_reports_from_a_live_servers_url_and_from_bench(view, serve, tiny_model, tmp_path):
    server = serve(tiny_model(), max_num_seqs=1, ttft=600, gap=600)
    server.gate.hold()
    burst = []
    for number in range(1, 17):
        burst.append(server.send([1, number], max_tokens=1))
        wait_until(lambda: server.engine.open_requests == len(burst))
    server.gate.allow()
    wait_until(lambda: not server.awaited)
    for connection in burst:
        connection.close()
    page = view(server.url)
    expect(page.locator(".warning")).to_contain_text("A burst")
    expect(page.locator(".diagnosis")).to_contain_text("All 16 requests met the targets")

    server.gate.allow(3)
    with server.send([1, 2], max_tokens=50, stream=True, ignore_eos=True):
        server.gate.wait_until_held()
    wait_until(lambda: not server.awaited)
    server.gate.allow()
    wait_until(lambda: not server.engine.open_requests)
    page = view(server.url)
    expect(tile(page, "Inside the targets")).to_contain_text("100%")
    expect(tile(page, "Requests")).to_contain_text("171 left")

    load = "--clients 1 --requests 1 --prompt-tokens 20 --output-tokens 2 --latency 0.001ms"
    paceline("bench", server.url, load, "-o", tmp_path / "bench.json")
    page = view(tmp_path / "bench.json")
    expect(page.locator(".title .badge")).to_have_text("Measured by bench")
    expect(page.locator(".diagnosis")).to_contain_text("The only request missed the budget")
    expect(tile(page, "Inside the budget").locator("b")).to_have_text("0%")
    expect(page.get_by_role("row", name="--threads")).to_contain_text(
        str(server.engine.config.threads)
    )


def test_the_first_releases_runs_open_whole(visit, tmp_path):
    paths = sorted(SAMPLES.glob("run-v1/*.json"))
    paceline("view", *paths, "-o", tmp_path / "page.html")
    page = visit((tmp_path / "page.html").as_uri(), offline=True)
    for path in paths:
        page.get_by_role("radio", name=path.name).check()
        expect(tile(page, "Requests").locator("b")).to_have_text(str(len(Run.load(path).requests)))
        expect(page.locator("main")).not_to_contain_text(re.compile("undefined|NaN|null"))
