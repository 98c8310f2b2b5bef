"""What the page costs: a server's throughput while it is open, and the time to open a long run.

    python -m benchmarks.serving.page live
    python -m benchmarks.serving.page report
    python -m benchmarks.serving.page picture    # retakes the README's

It needs Playwright, and `chromium` on the PATH.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import client
from benchmarks.harness.server import serve
from paceline import Traffic, simulate
from paceline.cli.view import view
from paceline.machine import granted_cpus
from paceline.telemetry.profile import DEFAULT_COST
from tests.browser import chromium


def live(model: str, pairs: int, count: int) -> None:
    """Rounds with `count` pages open, and with none, take turns under a full load.

    Throughput on a shared machine varies by far more than one page costs, so many are opened. As a
    second measure, steps cannot lose more than the CPU time of the threads that run none.
    """

    def measure(tag: str) -> tuple[float, float, float]:
        calls = [client.Call(client.completion(f"{tag} {n} " * 8, 64)) for n in range(192)]
        before = _thread_seconds(server.pid), _browser_seconds(server.pid)
        replies = apart.submit(client.run, server.port, calls, 16).result()
        threads, drawing = _thread_seconds(server.pid), _browser_seconds(server.pid) - before[1]
        used = sorted(total - before[0].get(thread, 0) for thread, total in threads.items())
        wall, tokens = max(r.end for r in replies), sum(r.output_tokens for r in replies)
        return tokens / wall, sum(used[: -granted_cpus()]) / wall, drawing / wall

    # Playwright has this thread's event loop, so the load comes from another.
    with (
        serve(model, "--no-speculation") as server,
        chromium() as browser,
        ThreadPoolExecutor(1) as apart,
    ):
        pages, rounds = [browser.new_page() for _ in range(count)], {True: [], False: []}
        measure("warm")
        for pair in range(pairs):
            for is_open in (True, False) if pair % 2 else (False, True):
                for page in pages:
                    page.goto(f"http://127.0.0.1:{server.port}/ui" if is_open else "about:blank")
                time.sleep(1)
                rounds[is_open].append(measure(f"{pair}{int(is_open)}"))
    both = list(zip(rounds[True], rounds[False], strict=True))
    print(f"With {count} pages open together:")
    for title, form, values in (
        ("Throughput, open over closed", ".3f", [a[0] / b[0] for a, b in both]),
        (
            "More CPU beside the steps, as a share of the time",
            ".2%",
            [a[1] - b[1] for a, b in both],
        ),
        ("The browser's own CPU, as a share of one core", ".1%", [a[2] - b[2] for a, b in both]),
    ):
        print(
            f"{title}: median {median(values):{form}}, {min(values):{form}} to {max(values):{form}}"
        )


def _thread_seconds(pid: int) -> dict[int, float]:
    return {each.id: each.user_time + each.system_time for each in psutil.Process(pid).threads()}


def _browser_seconds(server_pid: int) -> float:
    others = [each for each in psutil.Process().children(recursive=True) if each.pid != server_pid]
    return sum(sum(each.cpu_times()[:4]) for each in others)


def report(requests: int) -> None:
    run = simulate(
        Traffic(rate=4, requests=requests), cost=DEFAULT_COST, policy="continuous", steps=True
    )
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        saved, written = Path(folder, "run.json"), Path(folder, "report.html")
        run.save(saved)
        page, began = browser.new_page(), time.perf_counter()
        view([str(saved)], output=written)
        wrote = time.perf_counter()
        page.goto(written.as_uri())
        page.locator(".panel h3").wait_for()
        opened = time.perf_counter()
        seeks = sorted(page.evaluate(_SEEK, share / 20) for share in range(1, 21))
        megabytes = written.stat().st_size / 1e6
    print(f"\n{requests:,} requests and {run.summary.steps:,} steps make {megabytes:.0f} MB")
    print(f"Written in {wrote - began:.1f} s, opened in {opened - wrote:.1f} s")
    print(f"A seek takes {median(seeks):.0f} ms, and at most {seeks[-1]:.0f} ms")


def picture(model: str) -> None:
    """A chat, and then a burst against four seats, caught while some of it waits."""
    # One thread leaves a core for the browser.
    options = "--max-num-seqs", "4", "--kv-cache-tokens", "1024", "--threads", "1"
    with serve(model, *options) as server, chromium() as browser:
        page = browser.new_page(
            viewport={"width": 1280, "height": 764}, device_scale_factor=1.5, bypass_csp=True
        )
        page.goto(f"http://127.0.0.1:{server.port}/ui")
        page.get_by_role("textbox", name="Message").fill(_QUESTION)
        page.keyboard.press("Enter")
        page.locator(".message .time-bar").wait_for()
        page.get_by_role("button", name="Send a burst").click()
        page.wait_for_function("document.querySelectorAll('.lane .finished').length > 3")
        psutil.Process(server.pid).suspend()  # or the burst is over before the picture is taken
        page.screenshot(path=Path(__file__).parents[2] / "docs" / "page.png")
        psutil.Process(server.pid).resume()


_QUESTION = "Write a one-line Python function that reverses a string. Use a code block."
_SEEK = """async (share) => {
  const slider = document.querySelector(".transport input"), began = performance.now();
  slider.value = share * slider.max;
  slider.dispatchEvent(new Event("input"));
  await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
  return performance.now() - began;
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["live", "report", "picture"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=6)
    parser.add_argument("--pages", type=int, default=10)
    parser.add_argument("--requests", type=int, default=20_000)
    given = parser.parse_args()
    if given.what == "live":
        live(given.model, given.pairs, given.pages)
    elif given.what == "picture":
        picture(given.model)
    else:
        report(given.requests)


if __name__ == "__main__":
    main()
