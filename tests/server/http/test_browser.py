"""What pages in a real browser can do to a server with no key. Needs `chromium` on the PATH."""

import os
import shutil
import signal
import subprocess

import pytest
from starlette.responses import HTMLResponse

from tests.serving import wait_until

# Each page tries the server by its own name, as after DNS rebinding, and by its address.
PAGE = """<script>
const tag = location.hostname, there = "http://127.0.0.1:PORT";
const post = {method: "POST", body: '{"prompt": "hi", "max_tokens": 1}'};
fetch(`/v1/completions?${tag}:own-post`, post);
fetch(`/v1/models?${tag}:own-get`, {headers: {"Accept-Language": "", "Sec-Fetch-Mode": "cors"}});
fetch(`${there}/v1/completions?${tag}:blind-post`, {...post, mode: "no-cors"});
fetch(`${there}/v1/completions?${tag}:cors`, {...post, headers: {Authorization: "Bearer any"}})
  .then(reply => reply.headers.get("Server-Timing") ? "read" : "unread", () => "unread")
  .then(result => fetch(`/page?${tag}:${result}`));
</script>"""
NAMES = ("localhost", "stranger.test", "friend.test")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_only_its_own_and_allowed_pages_are_served(serve, tiny_model, tmp_path, monkeypatch):
    statuses = {}

    def with_pages(app, _):
        async def answer(scope, receive, send):
            async def noting(message):
                if "status" in message and scope["query_string"]:
                    statuses[scope["query_string"].decode()] = message["status"]
                await send(message)

            frames = "".join(f'<iframe src="//{name}/page"></iframe>' for name in NAMES)
            page = PAGE.replace("PORT", str(server.port))
            pages = {"/page": HTMLResponse(page), "/frames": HTMLResponse(frames)}
            await pages.get(scope["path"], app)(scope, receive, noting)

        return answer

    monkeypatch.setattr("paceline.server.process.RequestLog", with_pages)
    server = serve(tiny_model(), cors_allow_origin="http://friend.test")
    rules = [f"MAP {name} 127.0.0.1:{server.port}" for name in NAMES]
    command = [
        *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *("--no-proxy-server", f"--user-data-dir={tmp_path}"),
        f"--host-resolver-rules={','.join(rules)},MAP * ~NOTFOUND,EXCLUDE 127.0.0.1",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),  # it will not start as root otherwise
        f"{server.url}/frames",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as browser:
        try:
            wait_until(lambda: len(statuses) == 5 * len(NAMES))
        finally:
            os.killpg(browser.pid, signal.SIGKILL)

    assert {tag for tag, status in statuses.items() if status == 200} == {
        *("localhost:own-post", "localhost:own-get", "localhost:unread", "stranger.test:unread"),
        *(f"friend.test:{what}" for what in ("own-post", "own-get", "blind-post", "cors", "read")),
    }
