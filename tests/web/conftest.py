import re
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from paceline.cli.view import view
from tests.browser import chromium
from tests.serving import PATIENCE_SECONDS


# Playwright keeps an event loop running on this thread, which tests elsewhere must not find.
@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import expect

    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens an address. The test fails on any error in the console, or request to another host.

    Name it after `serve`, so that the pages close before their server does.
    """
    faults, contexts = [], []

    def open_page(url, allowed=None, **options):
        def on_message(message):
            if message.type == "error" and not (allowed and allowed in message.text):
                faults.append(message.text)

        def on_request(request):
            if urlsplit(request.url).netloc not in ("", urlsplit(url).netloc):
                faults.append(request.url)

        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("console", on_message)
        page.on("request", on_request)
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def report(visit, tmp_path):
    """Opens the file that `paceline view -o` writes for some runs, with the network off."""

    def open_report(*runs, **options):
        paths = [tmp_path / f"run{number}.json" for number in range(len(runs))]
        for run, path in zip(runs, paths, strict=True):
            run.save(path)
        view(list(map(str, paths)), output=tmp_path / "report.html")
        return visit((tmp_path / "report.html").as_uri(), offline=True, **options)

    return open_report


@pytest.fixture(scope="module")
def viewer():
    """The address of `paceline view` with no file."""
    command = [sys.executable, "-m", "paceline.cli.main", "view"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield next(
                found[0] for line in process.stderr if (found := re.search(r"http\S+", line))
            )
        finally:
            process.send_signal(signal.SIGTERM)
