"""A small stand-in for the hub, on loopback."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

MODEL = "someone/tiny"
COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.failures = {}  # by the end of a path: the status and the hub's error code
        self.requests = []

    def only_address(self, host, port, *_, **__):
        """Stands in for name lookup, so that no test can reach the real hub by mistake."""
        if (host, port) != self.server_address:
            pytest.fail(f"tried to reach {host}:{port}")
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", self.server_address)]

    def downloads(self):
        return [path.split("/")[-1] for verb, path in self.requests if verb == "GET"]


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(
            ("PEEK" if "Range" in self.headers else self.command, self.path)
        )
        name = self.path.split("/")[-1]
        if name in self.server.failures:
            status, code = self.server.failures[name]
            self.answer(status, b"{}", {"X-Error-Code": code})
        elif self.path in (f"/api/models/{MODEL}", f"/api/models/{MODEL}/revision/{COMMIT}"):
            paths = (path for path in self.server.folder.rglob("*") if path.is_file())
            names = [{"rfilename": str(path.relative_to(self.server.folder))} for path in paths]
            self.answer(200, json.dumps({"id": MODEL, "sha": COMMIT, "siblings": names}).encode())
        elif self.path.startswith(f"/{MODEL}/resolve/"):
            data = (self.server.folder / self.path.split("/", 5)[5]).read_bytes()
            self.answer(200, data, {"ETag": hashlib.sha1(data).hexdigest()})
        else:  # the hub does not tell a stranger whether a repository is private or absent
            self.answer(401, b"{}")

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """A hub that holds a sharded model, and an empty cache, for this process and its children."""
    published = shutil.copytree(tiny_model(dtype="bfloat16", sharded=True), tmp_path / "published")
    with Hub(published) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        template = hub.url + template[template.index("/{repo_id}") :]
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(socket, "getaddrinfo", hub.only_address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def ggufs(hub, tiny_model):
    """The hub holds the tiny model in several quantizations, and its config."""
    from tests.models.gguf.writing import converted  # which needs PyTorch

    for path in hub.folder.glob("model*"):
        path.unlink()
    file = converted(tiny_model())
    (hub.folder / "Q8_0").mkdir()
    file.write(hub.folder / "Q8_0/tiny-Q8_0.gguf", lambda name: "Q8_0", tensors_per_part=12)
    file.write(hub.folder / "tiny.q4_0.gguf", lambda name: "Q4_0")
    file.write(hub.folder / "tiny.q4_0.gguf", lambda name: "Q4_0", tensors_per_part=12)
    for name in ("tiny-UD-Q4_0", "tiny-BF16", "mmproj-Q8_0", "tiny-F16", "other-F16"):
        (hub.folder / f"{name}.gguf").write_text("unwanted")
    return file
