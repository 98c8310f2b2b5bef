"""What is stored behind a key is for servers with that key alone."""

import io
import re
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.jobs import batches
from paceline.jobs.keys import KeyStore, unowned_store
from tests.job_files import SAMPLES, jsonl, parsed, sampled_rows
from tests.serving import wait_until

KEY = "key-Zq81"


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The default data directory."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    return tmp_path / "paceline"


@pytest.fixture
def start(serve, tiny_model, data, monkeypatch):
    monkeypatch.setattr(batches, "REPORT_SECONDS", 0.02)

    def run(key, **settings):
        server = serve(tiny_model(), api_key=key, threads=1, max_num_seqs=2, **settings)
        server.http.headers["Authorization"] = f"Bearer {key}"
        return server

    return run


def rekey(*arguments):
    command = [sys.executable, "-m", "paceline.cli.main", "rekey", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    return (done.stderr if done.returncode else done.stdout).strip()


def upload(server, rows):
    form = {"data": {"purpose": "batch"}, "files": {"file": jsonl(rows).encode()}}
    return server.http.post("/v1/files", **form).json()["id"]


def half_done_batch(server):
    server.gate.hold()
    creation = {"input_file_id": upload(server, sampled_rows(20)), "endpoint": "/v1/completions"}
    batch = server.http.post("/v1/batches", json=creation).json()
    path = f"/v1/batches/{batch['id']}"
    server.gate.wait_until_held()
    while server.engine.stats.requests["completed"] < 4:  # a busy machine takes more, shorter steps
        server.gate.allow(1)
        server.gate.wait_until_held()
    wait_until(lambda: server.http.get(path).json()["request_counts"]["completed"] == 4)
    return batch


def stop(server):
    server.signal()
    wait_until(lambda: not any(t.name == "paceline-jobs" for t in threading.enumerate()))


def listed(server, table):
    return [each["id"] for each in server.http.get(f"/v1/{table}").json()["data"]]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("named", [False, True])
def test_no_other_server_reaches_or_runs_what_a_key_stored(start, data, named):
    where = {"data_dir": str(data.with_name("named"))} if named else {}
    owner = start(KEY, **where)
    batch = half_done_batch(owner)
    stop(owner)
    file_path, batch_path = f"/v1/files/{batch['input_file_id']}", f"/v1/batches/{batch['id']}"
    creation = {"input_file_id": batch["input_file_id"], "endpoint": "/v1/completions"}
    strangers = [start(key, **where) for key in (None, "another")]
    for server in strangers:
        own = upload(server, ["mine"])
        assert (listed(server, "files"), listed(server, "batches")) == ([own], [])
        replies = [
            *map(server.http.get, (file_path, f"{file_path}/content", batch_path)),
            server.http.delete(file_path),
            server.http.post(f"{batch_path}/cancel"),
            server.http.post("/v1/batches", json=creation),
        ]
        assert {reply.status_code for reply in replies} == {404}

    again = start(KEY, **where)
    wait_until(lambda: again.http.get(batch_path).json()["status"] == "completed")
    assert [s.engine.stats.output_tokens for s in (*strangers, again)] == [0, 0, 16 * 12]
    stored = repr(contents(data.parent))
    assert batch["id"] in stored and KEY not in stored


def test_a_new_key_gets_everything_and_keeps_what_it_had(start):
    old, new = start(KEY), start("new")
    batch, had = half_done_batch(old), upload(new, ["kept"])
    change = "--old-key", KEY, "--api-key", "new"
    assert rekey(*change) == f"paceline: a server is running {batch['id']}; stop it first"
    stop(old)
    assert rekey(*change) == "Moved. Files: 1. Batches: 1."

    path = f"/v1/batches/{batch['id']}"
    output = wait_until(lambda: new.http.get(path).json()["output_file_id"])
    assert len(parsed(new.http.get(f"/v1/files/{output}/content").text)) == 20
    assert new.engine.stats.output_tokens == 16 * 12
    assert set(listed(new, "files")) == {had, batch["input_file_id"], output}
    assert KeyStore(None, KEY).is_empty()
    assert [path.name for path in contents(KeyStore(None, KEY).folder)] == ["store.sqlite3"]


@pytest.mark.parametrize(("named", "owner"), [(False, 1), (True, 1), (True, 0)])
def test_version_1_is_nobodys_until_it_is_given(start, data, caplog, named, owner):
    data = data.with_name("my data") if named else data
    where = {"data_dir": str(data)} if named else {}
    shutil.copytree(SAMPLES / "store-v1", data)
    before, servers = contents(data / "jobs"), [start(None, **where), start(KEY, **where)]
    assert [listed(server, "files") for server in servers] == [[], []]
    upload(servers[owner], ["private"])
    assert contents(data / "jobs") == before  # an older Paceline finds its own, and nothing more

    assert KEY not in caplog.text
    printed = re.findall(r"run: paceline rekey (.*)", caplog.text)[owner]
    assert rekey(*shlex.split(printed.replace("KEY", KEY))) == "Moved. Files: 2. Batches: 2."
    assert len(listed(servers[owner], "files")) == 3
    assert listed(servers[1 - owner], "files") == []


@pytest.mark.parametrize("step", ["pathlib.Path.hardlink_to", "paceline.jobs.store.Store.sweep"])
def test_a_move_that_was_cut_short_can_be_done_again(data, monkeypatch, step):
    shutil.copytree(SAMPLES / "store-v1", data)
    old, new = unowned_store(None), KeyStore(None, KEY)
    whole = {path.name: held for path, held in contents(data).items() if b"{" in held[:1]}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(step, lambda *arguments: 1 / 0)
        new.take_from(old)
    new.sweep()
    new.take_from(old)
    assert len(whole) == 3
    assert whole.items() < {path.name: held for path, held in contents(new.folder).items()}.items()
    assert len(new.unfinished()) == 1 and old.is_empty()


def test_replicas_that_start_a_store_together_share_it(data):
    def add(_):
        return KeyStore(None, KEY).add_file(io.BytesIO(b"x"), 1, "x")["id"]

    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(add, range(4)))
    page = KeyStore(None, KEY).page("files", None, 10, True, None)
    assert {file["id"] for file in page["data"]} == ids


def test_a_key_has_another_folder_in_each_directory(tmp_path):
    stores = [KeyStore(str(tmp_path / name), KEY) for name in "ab"]
    for store in stores:
        store.add_file(io.BytesIO(b"x"), 1, "x")
    assert stores[0].folder.name != stores[1].folder.name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--old-key", "lab"], "or --no-key"),
        (["--old-key", "lab", "--api-key", "new", "--no-key"], "or --no-key"),
        (["--old-key", "", "--api-key", "new"], "--old-key"),
        (["--old-key", "lab", "--api-key", "lab"], "are the same"),
        (["--old-key", "wrong", "--api-key", "new"], "check the old key"),
    ],
)
def test_a_mistake_moves_nothing(data, arguments, message):
    before = contents(shutil.copytree(SAMPLES / "store-v2", data))
    assert message in rekey(*arguments)
    assert contents(data) == before
