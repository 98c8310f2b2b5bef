"""One pass through every library that we depend on. `make test-versions` runs it on the lowest
and the newest of them, so it needs no PyTorch and no client but httpx."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from paceline.server.http.body import zstd
from tests.job_files import jsonl
from tests.serving import Command, events, wait_until

ORIGIN = "http://app.example"
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    options = ["--cors-allow-origin", ORIGIN, "--data-dir", folder]
    with contextlib.closing(Command(folder, tiny_model(), *options)) as server:
        yield server
        server.process.terminate()
        assert server.process.wait() == 0
        assert "Traceback" not in server.log


def test_a_request_whole_streamed_compressed_and_with_a_schema(served):
    def chat(**options):
        return served.http.post("/v1/chat/completions", **options).raise_for_status()

    (choice,) = chat(json=CHAT).json()["choices"]
    chunks = events(chat(json=CHAT | {"stream": True}).text)
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert text == choice["message"]["content"] != ""
    packed = zstd.compress(json.dumps(CHAT).encode())
    assert chat(content=packed, headers={"Content-Encoding": "zstd"}).json()["choices"] == [choice]
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    (formed,) = chat(json=CHAT | {"response_format": form}).json()["choices"]
    assert formed["message"]["content"] == "7"


def test_ollamas_stream(served):
    body = {"messages": CHAT["messages"], "options": {"num_predict": 2, "temperature": 0}}
    last = json.loads(served.http.post("/api/chat", json=body).text.splitlines()[-1])
    assert (last["done_reason"], last["eval_count"]) == ("length", 2)


def test_a_bad_request_is_named(served):
    reply = served.http.post("/v1/chat/completions", json=CHAT | {"temperature": -1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "temperature")
    as_form = {"Content-Type": "multipart/form-data; boundary=b"}
    reply = served.http.post("/v1/files", content=b"no form", headers=as_form)
    assert reply.status_code == 400
    assert "the form cannot be read" in reply.json()["error"]["message"]


def test_an_upload_and_its_batch(served):
    http, row = served.http, {"custom_id": "a", "url": "/v1/chat/completions", "body": CHAT}
    file = http.post("/v1/files", files={"file": jsonl([row]).encode()}, data={"purpose": "batch"})
    order = {"input_file_id": file.json()["id"], "endpoint": row["url"], "completion_window": "24h"}
    batch = http.post("/v1/batches", json=order).json()
    output = wait_until(lambda: http.get(f"/v1/batches/{batch['id']}").json()["output_file_id"])
    assert http.get(f"/v1/files/{output}/content").json()["response"]["status_code"] == 200


def test_a_cors_preflight(served):
    asking = {
        "Origin": ORIGIN,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Private-Network": "true",
    }
    granted = served.http.options("/v1/chat/completions", headers=asking).raise_for_status().headers
    assert granted["Access-Control-Allow-Origin"] == ORIGIN
    assert granted["Access-Control-Allow-Private-Network"] == "true"


def test_the_pages_and_the_reference(served):
    for path in ("/health", "/metrics", "/run", "/ui", "/docs", "/docs/static/swagger-ui.css"):
        assert served.http.get(path).status_code == 200, path
    assert "/v1/files" in served.http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("serve --help", "Hugging Face ids"),
        ("chat {url} --max-tokens 2 --temperature 0", "2 tokens"),
        ("batch in.json -o out.jsonl --model {model}", "1 answered"),
        ("decide in.csv -o out.csv --column text --question Urgent? --model {model}", "2 answered"),
        ("bench {url} --clients 1 --requests 2 --output-tokens 2", "2 requests"),
        ("simulate --cost step=0.01 --rate 1 --requests 3", "Simulated"),
    ],
    ids=lambda text: text.split()[0],
)
def test_a_command(served, tiny_model, tmp_path, command, printed):
    (tmp_path / "in.json").write_text(json.dumps([CHAT]))
    (tmp_path / "in.csv").write_text("text\nUn café, s'il vous plaît\nDéjà vu\n", "cp1252")
    arguments = command.format(model=tiny_model(), url=served.url).split()
    program = [sys.executable, "-m", "paceline.cli.main", *arguments]
    outcome = subprocess.run(program, cwd=tmp_path, input="hi", capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    assert printed in outcome.stdout + outcome.stderr


def test_one_file_is_removed_from_the_hugging_face_cache(tmp_path):
    repository = tmp_path / "hub/models--someone--tiny"
    blobs, snapshot = repository / "blobs", repository / "snapshots" / ("0" * 40)
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    for tag in ("Q4_0", "Q8_0"):
        (blobs / tag).write_text("GGUF")
        (snapshot / f"tiny-{tag}.gguf").symlink_to(f"../../blobs/{tag}")
    caches = {"HF_HUB_CACHE": str(repository.parent), "PACELINE_CACHE_DIR": str(tmp_path)}
    program = [sys.executable, "-m", "paceline.cli.main", "models", "rm", "someone/tiny:Q8_0"]
    subprocess.run(program, env=os.environ | caches, check=True)
    assert (os.listdir(blobs), os.listdir(snapshot)) == (["Q4_0"], ["tiny-Q4_0.gguf"])
