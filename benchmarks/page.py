"""What the page costs: a server's throughput while it is open, and the time to open a long run.

    python -m benchmarks.page live
    python -m benchmarks.page report

It needs Playwright, and `chromium` on the PATH.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks import client
from benchmarks.server import serve
from paceline import Traffic, simulate
from paceline.capacity.profile import DEFAULT_COST
from paceline.cli.view import view
from tests.browser import chromium


def live(model: str, pairs: int) -> None:
    """Rounds with the page open and closed take turns, so that drift falls on both alike."""

    def tokens_per_second(port: int, tag: str) -> float:
        calls = [client.Call(client.completion(f"{tag} {n} " * 8, 64)) for n in range(48)]
        replies = apart.submit(client.run, port, calls, 16).result()
        return sum(reply.output_tokens for reply in replies) / max(reply.end for reply in replies)

    # Playwright has this thread's event loop, so the load comes from another.
    with serve(model) as server, chromium() as browser, ThreadPoolExecutor(1) as apart:
        page, ratios = browser.new_page(), []
        tokens_per_second(server.port, "warm")
        for pair in range(pairs):
            speeds = {}
            for is_open in (True, False) if pair % 2 else (False, True):
                page.goto(f"http://127.0.0.1:{server.port}/ui" if is_open else "about:blank")
                time.sleep(1)
                speeds[is_open] = tokens_per_second(server.port, f"{pair}{int(is_open)}")
            ratios.append(speeds[True] / speeds[False])
            print(f"closed {speeds[False]:.0f}, open {speeds[True]:.0f} tokens a second")
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"Open over closed: median {median(ratios):.3f}, from {spread}")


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


_SEEK = """async (share) => {
  const slider = document.querySelector(".transport input"), began = performance.now();
  slider.value = share * slider.max;
  slider.dispatchEvent(new Event("input"));
  await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
  return performance.now() - began;
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["live", "report"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--requests", type=int, default=20_000)
    given = parser.parse_args()
    if given.what == "live":
        live(given.model, given.pairs)
    else:
        report(given.requests)


if __name__ == "__main__":
    main()
