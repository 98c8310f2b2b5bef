import json
import random
import shutil
import sqlite3
import threading
import time
from contextlib import closing

import openai
import pytest

from paceline.jobs import batches, store
from paceline.jobs.keys import KeyStore, unowned_store
from paceline.server.routes import batches as routes
from tests.job_files import QUESTIONS, SAMPLES, answers, jsonl, parsed, sampled_rows
from tests.serving import read_reply, wait_until


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def start(serve, tiny_model, data, monkeypatch):
    monkeypatch.setattr(batches, "REPORT_SECONDS", 0.02)
    return lambda model=None, **settings: serve(
        model or tiny_model(), data_dir=str(data), threads=1, **settings
    )


def upload(server, rows, name="in.jsonl"):
    return server.openai.files.create(file=(name, jsonl(rows).encode()), purpose="batch")


def create(server, rows, endpoint="/v1/completions", **more):
    file_id = upload(server, rows).id
    return server.openai.batches.create(
        input_file_id=file_id, endpoint=endpoint, completion_window="24h", **more
    )


def when(server, batch, condition):
    def check():
        time.sleep(0.02)
        now = server.openai.batches.retrieve(batch.id)
        return condition(now) and now

    return wait_until(check)


def ended(server, batch):
    return when(server, batch, lambda now: now.status not in store.UNFINISHED)


def text(server, file_id):
    return server.openai.files.content(file_id).text


def no_job_thread():
    return all(thread.name != "paceline-jobs" for thread in threading.enumerate())


def test_a_batch_runs_from_upload_to_deletion(start, data):
    server = start()
    client = server.openai
    assert (client.files.list().data, client.batches.list().data) == ([], [])
    assert not data.exists()

    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    batch = ended(server, create(server, [*sampled_rows(5), "{", chat], metadata={"a": "b"}))
    assert (batch.status, batch.metadata) == ("completed", {"a": "b"})
    assert batch.request_counts.to_dict() == {"total": 7, "completed": 5, "failed": 2}
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (5 * 6, 5 * 12)
    type(batch).model_validate(batch.to_dict())
    output = parsed(text(server, batch.output_file_id))
    assert [row["custom_id"] for row in output] == [f"id-{n}" for n in range(5)]
    assert {row["response"]["body"]["service_tier"] for row in output} == {"flex"}
    assert [row["error"]["line"] for row in parsed(text(server, batch.error_file_id))] == [6, 7]
    with pytest.raises(openai.BadRequestError, match="cannot be cancelled"):
        client.batches.cancel(batch.id)

    decision = {"state": "Ugh", "questions": QUESTIONS}
    second = ended(server, create(server, [decision], "/v1/systemone"))
    assert 0 < answers(text(server, second.output_file_id))[0][1]["angry"]["noul"] < 1
    assert [each.id for each in client.batches.list(limit=1)] == [second.id, batch.id]
    inputs = client.files.list(purpose="batch", order="asc")
    assert [file.id for file in inputs] == [batch.input_file_id, second.input_file_id]

    wait_until(no_job_thread)  # an idle server has nothing that could poll
    deleted = [client.files.delete(file.id).deleted for file in client.files.list(limit=2)]
    assert deleted == [True] * 5
    assert sorted(path.name for path in data.rglob("*") if path.is_file()) == [
        "salt",
        "store.sqlite3",
    ]
    assert (data / "stores").stat().st_mode & 0o077 == 0


def test_a_file_with_no_requests_fails_its_batch(start):
    server = start()
    batch = ended(server, create(server, ["id,text"]))
    assert batch.status == "failed"
    assert "line 1: not valid JSON" in batch.errors.data[0].message


def test_a_batch_whose_steps_fail_ends_with_the_rows_that_were_done(start):
    server = start(max_num_seqs=2)
    server.gate.allow(30)
    batch = create(server, sampled_rows(20))
    server.gate.wait_until_held()
    server.gate.error = RuntimeError("broken")
    server.gate.allow()
    batch = ended(server, batch)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "server_error")
    assert (len(parsed(text(server, batch.output_file_id))), batch.error_file_id) == (4, None)


def test_cancelling_keeps_the_rows_that_are_done(start):
    server = start(max_num_seqs=2)
    server.gate.allow(30)
    running, queued = (create(server, sampled_rows(50)) for _ in range(2))
    server.gate.wait_until_held()
    with pytest.raises(openai.BadRequestError, match="still needs this file"):
        server.openai.files.delete(queued.input_file_id)
    assert server.openai.batches.cancel(queued.id).status == "cancelled"
    when(server, running, lambda now: now.request_counts.completed == 4)
    assert server.openai.batches.cancel(running.id).status == "cancelling"
    batch = ended(server, running)
    assert (batch.status, len(parsed(text(server, batch.output_file_id)))) == ("cancelled", 4)
    server.gate.allow()
    server.wait_for("requests_open", 0)
    assert len(server.gate.steps) <= 31


@pytest.mark.parametrize(("policy", "held"), [("deadline", 6), ("continuous", 2)])
def test_a_batch_leaves_room_for_people_who_are_waiting(start, policy, held):
    server = start(max_num_seqs=4, max_concurrent_requests=12, policy=policy)
    server.gate.hold()
    create(server, sampled_rows(50, tokens=500))
    server.wait_for("requests_open", held)
    person = server.send("Hi", max_tokens=2)
    server.wait_for("requests_open", held + 1)
    server.gate.allow(5)
    assert read_reply(person)[0] == 200


def test_servers_that_share_a_directory_run_a_batch_once_and_on_its_own_model(start, tiny_model):
    first, second, other = start(max_num_seqs=2), start(), start(tiny_model(seed=1))
    first.gate.allow(30)
    batch = create(first, sampled_rows(20))
    for server in (second, other):
        when(server, batch, lambda now: now.request_counts.completed == 4)
    first.signal()
    wait_until(no_job_thread)
    assert other.openai.batches.retrieve(batch.id).status == "in_progress"
    wait_until(no_job_thread)
    assert second.gate.steps == other.gate.steps == []

    batch = ended(second, batch)
    assert len(parsed(text(other, batch.output_file_id))) == 20
    assert second.engine.stats.output_tokens == (20 - 4) * 12


def test_after_kills_each_id_has_its_undisturbed_answer(start, serve_command, tiny_model, data):
    rows, draw, batch = sampled_rows(300, tokens=40), random.Random(0), None
    for _ in range(2):
        size_bytes = draw.randrange(20_000) + sum(p.stat().st_size for p in data.glob("**/work/*"))
        options = "--data-dir", data, "--threads", 1, "--max-num-seqs", 2
        server = serve_command(tiny_model(), *options)
        batch = batch or create(server, rows)
        results = data / "stores" / "no-key" / "work" / f"{batch.id}.jsonl"
        wait_until(lambda: results.exists() and results.stat().st_size > size_bytes)  # noqa: B023
        server.close()
    done = results.read_text().count("\n")
    assert 0 < done < 300

    server = start()
    wait_until(lambda: not results.exists())  # with no request to prompt it
    assert server.engine.stats.output_tokens == (300 - done) * 40
    resumed, undisturbed = ended(server, batch), ended(server, create(server, rows))
    found = answers(text(server, resumed.output_file_id))
    assert found == answers(text(server, undisturbed.output_file_id))
    assert [id for id, _ in found] == [row["custom_id"] for row in rows]


def test_a_full_store_refuses_uploads_and_pauses_a_batch_until_there_is_room(start, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORE_BYTES", 1_000_000)
    server = start(max_num_seqs=2)
    ballast = upload(server, ["x" * 940_000])
    with pytest.raises(openai.APIStatusError, match="delete some") as refusal:
        upload(server, ["x" * 100_000])
    assert refusal.value.status_code == 507
    server.gate.allow(40 * 6 + 1)
    batch = when(server, create(server, sampled_rows(60)), lambda now: now.errors)
    assert (batch.status, batch.errors.data[0].code) == ("in_progress", "paused")
    server.gate.allow()
    server.openai.files.delete(ballast.id)
    batch = ended(server, batch)
    assert (batch.status, batch.errors, batch.request_counts.completed) == ("completed", None, 60)


def test_bad_requests_are_refused_and_reach_no_other_file(start, data, monkeypatch):
    monkeypatch.setattr(routes, "MAX_FILE_BYTES", 1000)
    server = start()
    post, form = server.http.post, {"purpose": "batch"}
    chunked = {"Content-Type": "multipart/form-data; boundary=b"}
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="x"\r\n\r\n'
    creation = {"input_file_id": "../store.sqlite3", "endpoint": "/v1/completions"}
    for status, reply in [
        (413, post("/v1/files", data=form, files={"file": b"x" * 1001})),
        (413, post("/v1/files", content=iter([head, b"x" * 70_000]), headers=chunked)),
        (400, post("/v1/files", content=b"no form", headers=chunked)),
        (400, post("/v1/files", json=form)),
        (400, post("/v1/files", data=form, files={"other": b"x"})),
        (400, post("/v1/files", data={"purpose": "fine-tune"}, files={"file": b"x"})),
        (400, post("/v1/batches", json=creation | {"endpoint": "/v1/moderations"})),
        (404, post("/v1/batches", json=creation)),
        (404, post(f"/v1/batches/batch_{'0' * 24}/cancel")),
        (400, server.http.get("/v1/batches?limit=0")),
    ]:
        assert (reply.status_code, bool(reply.json()["error"]["message"])) == (status, True)
    assert not data.exists()

    file = upload(server, ["kept"], name="../../</script>.html")
    assert server.openai.files.retrieve(file.id).filename == "../../</script>.html"
    assert (
        server.http.get(f"/v1/files/{file.id}/content").headers["content-type"].endswith("stream")
    )
    for path in ("..%2Fstore.sqlite3", "%2E%2E", "%00", f"{file.id}%0A"):
        assert server.http.get(f"/v1/files/{path}/content").status_code == 404
        assert server.http.delete(f"/v1/files/{path}").status_code == 404
    stored = {path.name for path in data.rglob("*") if path.is_file()}
    assert stored == {"salt", "store.sqlite3", file.id}


def test_a_store_of_a_later_version_is_left_alone(start, data):
    shutil.copytree(SAMPLES / "store-v2", data)
    with closing(sqlite3.connect(data / "stores" / "no-key" / "store.sqlite3")) as database:
        database.execute(f"PRAGMA user_version = {store.VERSION + 1}")
    before = {path: path.read_bytes() for path in data.rglob("*") if path.is_file()}
    server = start()
    with pytest.raises(openai.APIStatusError, match="later version"):
        upload(server, ["x"])
    assert server.complete("Hi").status_code == 200
    assert {path: path.read_bytes() for path in data.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(("sample", "key"), [("v1", None), ("v1", "lab"), ("v2", "lab")])
def test_a_store_of_each_version_opens_and_resumes(start, data, smol, sample, key):
    shutil.copytree(SAMPLES / f"store-{sample}", data)
    own = KeyStore(str(data), key)
    if sample == "v1":
        own.take_from(unowned_store(str(data)))
    files = own.folder / "files"
    orphan = files / f"file-{'0' * 24}"  # as a crash in an upload leaves
    orphan.touch()
    server = start(smol.name, api_key=key)
    unfinished, finished = server.openai.batches.list()
    stored = parsed(text(server, finished.output_file_id))
    resumed = parsed(text(server, ended(server, unfinished).output_file_id))
    for rows in (stored, resumed):
        texts = [row["response"]["body"]["choices"][0]["text"] for row in rows]
        assert texts == [" four, five", " four, five"]
    assert server.engine.stats.output_tokens == 3  # one of its two rows was done
    assert not orphan.exists()


def test_azures_spelling_of_a_route_is_served(start):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    server, row = start(), {"custom_id": "a", "url": "/chat/completions", "body": body}
    batch = ended(server, create(server, [row], endpoint="/chat/completions"))
    assert (batch.endpoint, batch.request_counts.completed) == ("/v1/chat/completions", 1)


def test_responses_run_as_a_batch_and_are_counted(start):
    body = {"input": "Hi", "max_output_tokens": 3, "ignore_eos": True}
    server = start()
    stored = server.openai.responses.create(input="Hi", max_output_tokens=1)
    rows = [body, body | {"previous_response_id": stored.id}]
    batch = ended(server, create(server, rows, endpoint="/v1/responses"))
    assert (batch.request_counts.completed, batch.usage.output_tokens) == (1, 3)
    response = json.loads(text(server, batch.output_file_id))["response"]["body"]
    assert (response["status"], response["service_tier"]) == ("incomplete", "flex")
    assert batch.usage.input_tokens_details.cached_tokens == 16
    assert "previous_response_not_found" in text(server, batch.error_file_id)
