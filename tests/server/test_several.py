"""Several models behind one port: who gets a request, how it is named, and swapping."""

import gc
import json
import random
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from paceline.errors import PacelineError
from paceline.jobs import batches
from paceline.scheduling.sharing import residency
from tests.job_files import parsed
from tests.routes import ROUTES, error_message, spelled
from tests.server.routes.test_batches import create, ended, text
from tests.serving import InProcess, events, read_reply, wait_until

NAMED_ROUTES = [route for route in ROUTES if route != "tgi"]
# A step this large needs 64 MiB of working space, so that only one tiny model fits at a time.
ONE_AT_A_TIME = {"max_memory": "300MiB", "max_num_batched_tokens": 16384, "threads": 1}


@pytest.fixture(scope="module")
def folders(tiny_model):
    return {"a": tiny_model(), "b": tiny_model(seed=1)}


@pytest.fixture(scope="module")
def both(folders, tmp_path_factory):
    data = str(tmp_path_factory.mktemp("data"))
    with closing(InProcess(folders, threads=1, data_dir=data)) as server:
        yield server


@pytest.fixture
def short_stays(monkeypatch):
    monkeypatch.setattr(residency, "STAY_SECONDS", 0.01)
    monkeypatch.setattr(residency, "STAY_FACTOR", 0)
    monkeypatch.setattr(residency, "BACKGROUND_STAY_SECONDS", 0.01)


def ask(server, route, model, prompt="Hello", **options):
    path, body = spelled(route, prompt, **options)
    return server.http.post(path, json=body | {"model": model})


def answer(server, model, prompt="Hello", **options):
    reply = ask(server, "completions", model, prompt, **options)
    assert reply.status_code == 200, reply.text
    return [(choice["text"], choice["logprobs"]) for choice in reply.json()["choices"]]


def loaded(server):
    return [card["id"] for card in server.http.get("/v1/models").json()["data"] if card["loaded"]]


def rows(*models):
    return [{"model": model, "prompt": "Hello", "temperature": 0} for model in models]


def test_each_name_gets_the_answer_that_its_model_gives_alone(both, folders, serve):
    alone = [answer(serve(folder, threads=1), None, logprobs=1) for folder in folders.values()]
    assert [answer(both, name, logprobs=1) for name in ("a", "b:latest")] == alone
    assert alone[0] != alone[1] and answer(both, None, logprobs=1) == alone[0]


@pytest.mark.parametrize("route", NAMED_ROUTES)
def test_every_route_goes_by_the_name(both, route):
    def completed(name):
        return both.metrics()[f'requests_total{{model="{name}",outcome="completed"}}']

    a, b = map(completed, "ab")
    assert ask(both, route, "b").json()["model"] == "b"
    assert completed("a") == a and completed("b") > b


@pytest.mark.parametrize("route", NAMED_ROUTES)
def test_an_unknown_name_is_a_404_that_lists_them_even_if_the_hub_has_it(both, route):
    before = both.metrics()['refusals_total{model="",status="404"}']
    reply = ask(both, route, "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert reply.status_code == 404 and "'a', 'b'" in error_message(route, reply.text)
    assert both.metrics()['refusals_total{model="",status="404"}'] == before + 1


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"model": 5, "prompt": "Hi"}'])
def test_a_bad_body_is_refused_as_with_one_model(both, body):
    assert both.http.post("/v1/completions", content=body).status_code == 400


def test_routes_that_name_no_model_get_the_first(both):
    assert both.complete("Hello", "tgi").json()["generated_text"] == answer(both, "a")[0][0]
    assert ask(both, "decision", "jev-latest").json()["model"] == "a"
    assert both.http.get("/info").json()["model_id"] == "a"


def test_what_reports_on_a_request_names_its_model(both):
    id = ask(both, "completions", "b").json()["id"]
    assert both.http.get(f"/requests/{id}").json()["model"] == "b"
    runs = {name: both.http.get("/run", params={"model": name}).text for name in "ab"}
    assert id in runs["b"] and id not in runs["a"]
    assert json.loads(runs["b"])["measurement"]["model"] == "b"
    assert both.http.get("/run?model=c").status_code == 404
    assert [each["model"] for each in both.http.get("/health").json()["models"]] == ["a", "b"]
    families = list(text_string_to_metric_families(both.http.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    for family in families:
        labels = [frozenset({"name": s.name, **s.labels}.items()) for s in family.samples]
        assert len(set(labels)) == len(labels), family.name


def test_a_batch_is_for_the_one_model_that_its_rows_name(both, monkeypatch):
    monkeypatch.setattr(batches, "REPORT_SECONDS", 0.02)
    batch = ended(both, create(both, rows("b", "b")))
    bodies = [row["response"]["body"] for row in parsed(text(both, batch.output_file_id))]
    assert batch.model == "b"
    assert [body["choices"][0]["text"] for body in bodies] == [answer(both, "b")[0][0]] * 2
    mixed = ended(both, create(both, rows("b", "a")))
    assert mixed.status == "failed" and "line 2 names 'a'" in mixed.errors.data[0].message


def test_time_in_another_models_step_is_accounted_for(both):
    both.gate.hold()
    first = both.send("Hello", model="a")
    both.gate.wait_until_held()
    second = both.send("Hello", model="b", max_tokens=1)
    both.wait_for('requests_open{model="b"}', 1)
    both.gate.allow()
    timing = json.loads(read_reply(second)[1])["timing"]
    assert read_reply(first)[0] == 200
    assert 0 < timing["other_models_ms"] <= timing["queue_ms"]
    assert (timing["waited_for"], timing["load_ms"]) == ("other_model", 0)


@pytest.mark.parametrize(("bound", "name"), [("250MiB", "a"), ("230MiB", "embed")])
def test_a_model_that_cannot_fit_alone_is_named_at_launch(folders, tiny_encoder, bound, name):
    with pytest.raises(PacelineError, match=f"^{name}: this model needs about"):
        InProcess({"embed": tiny_encoder()} | folders, **ONE_AT_A_TIME | {"max_memory": bound})


def test_a_model_loads_at_its_first_request_and_the_other_gives_its_memory_back(serve, tiny_model):
    def mapped():
        return set(re.findall(r"\S+/int8-\S+\.bin", Path("/proc/self/maps").read_text()))

    folders = {"a": tiny_model(seed=2), "b": tiny_model(seed=3)}  # which no other server has
    before, server = mapped(), serve(folders, **ONE_AT_A_TIME)
    assert loaded(server) == ["a"] and "Loaded when first asked for: b" in server.summary[-1]
    files = [mapped() - before]
    gc.disable()  # a cycle would keep the weights until some later collection
    try:
        for name in "bab":
            reply = ask(server, "chat", name).json()
            timing = reply["timing"]
            assert 0 < timing["load_ms"] <= timing["queue_ms"] and timing["waited_for"] == "loading"
            assert loaded(server) == [name]
            files.append(mapped() - before)
    finally:
        gc.enable()
    assert [len(each) for each in files] == [1] * 4 and files[0] == files[2] != files[1]
    story = server.http.get(f"/requests/{reply['id']}").json()["story"]
    assert "or loading" in story and "its model was not in memory" in story
    assert ask(server, "chat", "b").json()["timing"]["load_ms"] == 0
    assert server.metrics()['model_loads_total{model="b"}'] == 2


def test_a_request_that_waits_for_its_model_says_so(serve, folders):
    server = serve(folders, **ONE_AT_A_TIME)
    server.gate.hold()
    with server.send("Hello", model="a", max_tokens=50, ignore_eos=True):
        server.gate.wait_until_held()
        with server.send("Hello", model="b"):
            wait_until(lambda: server.awaited == 2)
            server.gate.allow(1)
            [waiting] = wait_until(lambda: server.http.get("/run?model=b").json()["open"])
            story = server.http.get(f"/requests/{waiting['id']}").json()["story"]
            shown = server.http.get("/run?model=b").json()["present"]
    assert shown["waiting"] == 1 and "waiting for memory" in shown["why"] and shown["why"] in story


@pytest.mark.parametrize("policy", ["deadline", "static"])
def test_swapping_under_load_changes_no_answer(both, serve, folders, short_stays, policy):
    server, chance = (
        serve(folders, policy=policy, max_num_seqs=4, **ONE_AT_A_TIME),
        random.Random(0),
    )
    kinds = [{}, {"n": 3}, {"service_tier": "flex"}, {"response_format": {"type": "json_object"}}]
    calls = [
        (
            chance.choice("ab"),
            "word " * chance.randint(1, 30),
            chance.choice(kinds) | {"seed": seed},
        )
        for seed in range(40)
    ]

    def run(server, call):
        name, prompt, options = call
        server.send("Soon gone", model=name, max_tokens=500, stream=True).close()
        return answer(server, name, prompt, max_tokens=24, temperature=1, logprobs=1, **options)

    with ThreadPoolExecutor(8) as pool:
        swapped = list(pool.map(lambda call: run(server, call), calls))
        assert swapped == list(pool.map(lambda call: run(both, call), calls))
    for name in "ab":
        assert server.metrics()[f'model_loads_total{{model="{name}"}}'] >= 2
        server.wait_for(f'requests_open{{model="{name}"}}', 0)
        server.wait_for(f'kv_cache_used_tokens{{model="{name}"}}', 0)
        assert server.http.get("/run", params={"model": name}).status_code == 200


def test_a_shutdown_finishes_a_stream_and_the_request_that_waits_for_its_memory(serve, folders):
    server = serve(folders, **ONE_AT_A_TIME)
    server.gate.allow(2)
    stream = server.send("Hello", model="a", stream=True, ignore_eos=True)
    server.gate.wait_until_held()
    waiting = server.send("Hello", model="b")
    server.wait_for('requests_open{model="b"}', 1)
    server.signal()
    wait_until(lambda: server.http.get("/health").status_code == 503)
    server.gate.allow()
    assert events(read_reply(stream)[1])[-1]["choices"][0]["finish_reason"] == "length"
    assert read_reply(waiting)[0] == 200


def test_a_model_whose_files_are_gone_harms_no_other(serve, folders, tmp_path, caplog):
    gone = shutil.copytree(folders["b"], tmp_path / "b")
    server = serve(folders | {"b": gone}, data_dir=str(tmp_path / "data"), **ONE_AT_A_TIME)
    gone.rename(tmp_path / "elsewhere")
    reply = ask(server, "completions", "b")
    assert reply.status_code == 503 and "b could not be loaded" in reply.text
    assert str(gone) in caplog.text and server.http.get("/health").status_code == 200
    doomed, behind = create(server, rows("b")), create(server, rows("a"))
    assert ended(server, behind).request_counts.completed == 1
    assert "b could not be loaded" in ended(server, doomed).errors.data[0].message
    (tmp_path / "elsewhere").rename(gone)
    assert answer(server, "b")


@pytest.fixture(scope="module")
def by_task(tiny_model, tiny_encoder):
    return {"embed": tiny_encoder(), "rerank": tiny_encoder(task="rerank"), "chat": tiny_model()}


def use(server, task, seed, **named):
    texts = [f"text {seed} " * (1 + number % 9) for number in range(40)]
    if task == "chat":
        return answer(server, named.get("model"), texts[0], logprobs=1)
    body = {"input": texts} if task == "embed" else {"query": "text", "documents": texts}
    reply = server.http.post(
        "/v1/embeddings" if task == "embed" else "/v1/rerank", json=body | named
    )
    assert reply.status_code == 200, reply.text
    return reply.json()["data" if task == "embed" else "results"]


def test_encoders_are_chosen_by_their_task_and_swapped_in_mid_request(serve, by_task, short_stays):
    roomy, tight = (
        serve(by_task, threads=1),
        serve(by_task, max_num_seqs=2, **ONE_AT_A_TIME),
    )
    assert loaded(roomy) == [*by_task] and loaded(tight) == ["embed", "rerank"]
    wrong = ask(roomy, "chat", "embed")
    assert wrong.status_code == 400 and "embed texts, and cannot generate" in wrong.text
    calls = list(zip(random.Random(0).choices([*by_task], k=36), range(36), strict=True))
    with ThreadPoolExecutor(6) as pool:
        swapped = list(pool.map(lambda call: use(tight, *call, model=call[0]), calls))
    assert swapped == [use(roomy, *call) for call in calls]
    assert all(tight.metrics()[f'model_loads_total{{model="{name}"}}'] for name in by_task)


def test_chat_does_not_wait_for_the_texts_that_came_before_it(serve, by_task):
    server = serve(by_task, threads=1, max_num_batched_tokens=128)
    server.gate.hold()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(server.http.post, "/v1/embeddings", json={"input": ["x" * 100] * 200})
        server.gate.wait_until_held()
        time.sleep(0.2)  # the job has now had this much more of the threads than chat has
        chat = server.send("Hello", model="chat", max_tokens=4)
        server.wait_for('requests_open{model="chat"}', 1)
        server.gate.allow(20)
        assert read_reply(chat)[0] == 200 and not job.done()
        server.gate.allow()
        assert len(job.result().json()["data"]) == 200


def test_the_diagnosis_knows_of_loading_and_of_texts_to_embed(serve, folders, tiny_encoder):
    server = serve(folders, ttft="1ms", gap=600, **ONE_AT_A_TIME)
    ask(server, "completions", "b", max_tokens=1)
    found = server.http.get("/run?model=b").json()["findings"]["diagnosis"]
    assert "missed the targets" in found["text"] and "to be loaded" in found["text"]

    server = serve(tiny_encoder(), threads=1, ttft=600)
    server.http.post("/v1/embeddings", json={"input": ["one", "two"]}).raise_for_status()
    findings = server.http.get("/run").json()["findings"]
    assert findings["diagnosis"]["text"].startswith("The only request met the targets.")
    assert [gauge["label"] for gauge in findings["tiers"][0][1]] == ["Answer"]
