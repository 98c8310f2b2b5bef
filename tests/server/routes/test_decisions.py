import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import httpx2
import pytest
import typesafe_sdk
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient

from paceline import LLM
from tests.serving import read_reply, wait_until

PATH = "/v1/systemone"
BODY = {
    "model": "jev-latest",
    "state": "Please send my money back.",
    "questions": {"refund": {"type": "noul", "instructions": "Is this about money?"}},
}


def sdk(server, sent=None, api_key="lab"):
    """The official client. Without `base_url` it would call a hosted service."""
    hooks = {"request": [] if sent is None else [sent.append]}
    http = httpx2.Client(trust_env=False, timeout=60, event_hooks=hooks)
    return TypeSafeClient(base_url=server.url, api_key=api_key, http_client=http)


def test_the_official_client_gets_all_three_kinds_of_answer(server, smol):
    questions = {
        "paris": Noul(instructions="Is it about Paris?", criteria={"true": "it names Paris"}),
        "city": Choice(instructions="Which city is it?", criteria={"Tokyo": None, "Paris": None}),
        "joy": Score(instructions="How happy is the writer?", criteria=["sad", "calm", "happy"]),
    }
    with sdk(server) as client:
        reply = client.system_one({"postcard": "Greetings from Paris!"}, questions)
        models = client.models.list().models
    assert list(reply.answers) == list(questions)
    assert 0 < reply.nouls["paris"].noul < 1
    city = reply.choices["city"]
    assert list(city.probabilities) == ["Tokyo", "Paris"]
    assert city.probabilities[city.choice] == pytest.approx((1 + city.confidence) / 2)
    joy = reply.scores["joy"]
    assert sum(joy.probabilities.values()) == pytest.approx(1)
    assert joy.score == pytest.approx(joy.probabilities[1] + 2 * joy.probabilities[2])
    assert (reply.model, reply.usage.output_tokens) == (smol.name, 0)
    assert reply.request_id.startswith("decision-")
    assert [model.name for model in models] == [smol.name, "jev-latest"]
    assert date.fromisoformat(models[0].release_date).year >= 2025


def test_the_official_clients_compressed_body_gets_the_same_answer(server):
    body, sent = BODY | {"state": "Extraordinarily " + "international " * 80}, []
    with sdk(server, sent) as client:
        reply = client.system_one(body["state"], body["questions"])
    assert sent[0].headers["content-encoding"] == "zstd"
    plain = server.http.post(PATH, json=body).json()
    assert reply.nouls["refund"].noul == plain["answers"]["refund"]["noul"]
    assert server.log.count("under 1B") == 1


def test_the_official_client_can_read_a_refusal(server):
    with sdk(server) as client, pytest.raises(typesafe_sdk.TypeSafeAPIError) as caught:
        client.system_one("word " * 9000, BODY["questions"])
    assert caught.value.status == 422
    assert "the context has room for 8191" in str(caught.value)
    assert caught.value.body["detail"][0]["loc"] == ["body"]


def test_the_reply_says_where_its_time_went(server):
    reply = server.http.post(PATH, json=BODY)
    header = {
        k: float(v) for k, v in re.findall(r"(\w+);dur=([\d.]+)", reply.headers["server-timing"])
    }
    timing = reply.json()["timing"]
    assert header == {
        "queue": timing["queue_ms"],
        "inference": timing["prefill_ms"],
        "total": timing["total_ms"],
    }
    assert 0 < header["inference"] < header["total"]


def test_python_gives_the_servers_answer(server, smol):
    served = server.http.post(PATH, json=BODY).json()
    with LLM(smol.name) as llm:
        own = llm.decide(BODY["state"], BODY["questions"])
    assert (own.keys(), own["answers"]) == (served.keys(), served["answers"])


def test_every_error_on_the_route_has_jevs_shape(serve, tiny_model):
    server = serve(
        tiny_model(), api_key="lab", served_model_name="judge", max_concurrent_requests=1
    )

    def refusal(reply, status):
        assert (reply.status_code, list(reply.json())) == (status, ["detail"])
        return reply.json()["detail"]

    assert refusal(server.http.post(PATH, json=BODY), 401) == "Missing or invalid API key"
    server.http.headers["Authorization"] = "Bearer lab"
    for name in ("judge", "jev-1.13"):
        assert server.http.post(PATH, json=BODY | {"model": name}).json()["model"] == "judge"
    (unknown,) = refusal(server.http.post(PATH, json=BODY | {"model": "other"}), 404)
    assert unknown["loc"] == ["body", "model"]
    assert refusal(server.http.post(PATH, content="{"), 422)[0]["type"] == "json_invalid"
    refusal(server.http.get(PATH), 405)
    refusal(server.http.post(PATH, content=bytes(5 * 2**20)), 413)
    server.gate.hold()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.http.post, PATH, json=BODY)
        server.gate.wait_until_held()
        full = server.http.post(PATH, json=BODY)
        server.gate.error = RuntimeError("a broken step")
        server.gate.allow()
    assert "try again" in refusal(full, 429)
    assert "Retry-After" in full.headers
    assert "step failed" in refusal(first.result(), 500)


@pytest.mark.parametrize(("budget", "steps"), [(1024, 1), (192, 2)])
def test_waiting_requests_share_steps_with_each_other_and_chat(serve, tiny_model, budget, steps):
    server = serve(tiny_model(), max_num_batched_tokens=budget, gap="9s", prefix_cache=False)
    bodies = [BODY | {"state": state} for state in "abc"]
    alone = [server.http.post(PATH, json=body).json() for body in bodies]
    server.gate.hold()
    server.gate.steps.clear()
    chat = server.send("Hello", max_tokens=5, ignore_eos=True)
    server.gate.wait_until_held()
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.http.post, PATH, json=body) for body in bodies]
        wait_until(lambda: server.engine.open_requests == 4)
        server.gate.allow()
    assert read_reply(chat)[0] == 200
    assert [r.result().json()["answers"] for r in replies] == [a["answers"] for a in alone]
    shared = [[count for _, count in step] for step in server.gate.steps if len(step) > 1]
    assert len(shared) == steps
    assert all(counts[0] == 1 and sum(counts) <= budget for counts in shared)
    assert sum(map(sum, shared)) == steps + sum(a["usage"]["input_tokens"] for a in alone)


def test_health_names_the_models_files_by_their_hashes(server, smol, serve, tiny_model):
    for served, folder in ((server, smol.folder), (serve(tiny_model()), tiny_model())):
        health = served.http.get("/health").json()
        names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
        hashes = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}
        assert health["model_files"] == hashes
        listing = "".join(f"{hashes[name]}  {name}\n" for name in names)
        assert health["fingerprint"] == hashlib.sha256(listing.encode()).hexdigest()
        assert (health["status"], health["engine"]["device"]) == ("ready", "cpu")
