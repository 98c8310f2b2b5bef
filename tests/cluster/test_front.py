"""What the front works out for itself: a request's marks, and the replicas' metrics as one."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from paceline.cluster.serve.affinity import affinity_of
from paceline.cluster.serve.overview import ReplicaResponse, labelled, metrics
from paceline.protocols.responses.store import OwnResponses, ResponseStore, item_id
from paceline.scheduling.routing import Memory

LONG = "All happy queues are alike. " * 100


def marks_of(body):
    return affinity_of("/", body).marks


def saved_tokens(earlier, later):
    memory = Memory(1000)
    memory.add(marks_of(json.dumps(earlier).encode()))
    return memory.saved_tokens(marks_of(json.dumps(later).encode()))


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def test_a_conversation_is_credited_with_the_answer_that_it_got():
    assert saved_tokens(chat("Why?"), chat("Why?", "x" * 396, "Go on.")) == 100
    assert saved_tokens(chat("How?"), chat("Why?", "x" * 396, "Go on.")) == 0


@pytest.mark.parametrize("key", ["prompt", "inputs", "state", "input", "instructions", "system"])
def test_a_shared_start_is_found_in_every_protocol(key):
    assert 600 < saved_tokens({key: LONG + "One."}, {key: LONG + "Two."}) <= len(LONG) / 4
    assert saved_tokens({key: "One." + LONG}, {key: "Two." + LONG}) == 0


def test_routing_shares_between_users_and_salts_only_what_the_cache_does():
    def asked(**who):
        system = {"role": "system", "content": "s" * 400}
        return {"messages": [system, {"role": "user", "content": "u" * 400}], **who}

    assert saved_tokens(asked(user="ann"), asked(user="ann")) == 200
    assert saved_tokens(asked(user="ann"), asked(user="bob")) == 100
    assert saved_tokens(asked(user="ann"), asked()) == 100
    assert saved_tokens(asked(cache_salt="a"), asked(cache_salt="a")) == 200
    assert saved_tokens(asked(cache_salt="a"), asked(cache_salt="b")) == 0
    assert saved_tokens({"prompt": LONG, "user": "ann"}, {"prompt": LONG, "user": "bob"}) == 0


def test_a_billing_line_and_a_cache_mark_do_not_hide_a_shared_start():
    def asked(version, **mark):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version={version};"}
        said = {"role": "user", "content": [{"type": "text", "text": "u" * 400, **mark}]}
        return {"system": [billing, {"type": "text", "text": "s" * 400}], "messages": [said]}

    assert saved_tokens(asked(1, cache_control={"type": "ephemeral"}), asked(2)) == 200


def test_a_request_that_refers_to_a_stored_response_names_its_replica():
    def holder(path="/v1/responses", **body):
        return affinity_of(path, json.dumps(body).encode()).holder

    stored = OwnResponses(ResponseStore("ab12xy89"), "key").new_id()
    item = {"id": item_id("msg", stored, 1)}
    assert holder(previous_response_id=stored) == holder(f"/v1/responses/{stored}") == "ab12xy89"
    assert holder(input=[{"role": "user", "content": "Hi"}, item]) == "ab12xy89"
    assert holder(input=[item | {"role": "assistant", "content": "Sent in full"}]) == ""


def test_token_ids_have_a_shared_start_too():
    assert saved_tokens({"prompt": [*range(200), 7]}, {"prompt": [*range(200), 9, 9]}) > 150


@pytest.mark.parametrize("body", [b"", b"[1]", b"\xff", b'{"messages": [1, null]}', b"{}"])
def test_a_body_that_makes_no_sense_has_no_marks(body):
    assert marks_of(body) == []


def test_the_largest_bodies_have_few_marks():
    for body in ({"prompt": "x" * 4_000_000}, chat(*["x"] * 50_000)):
        assert len(marks_of(json.dumps(body).encode())) <= 1024


def test_every_sample_of_every_replica_is_kept_under_its_name(serve, tiny_model):
    server = serve(tiny_model(), served_model_name='odd {"name"}\n# HELP x')
    texts = {"idle": server.http.get("/metrics").text}
    server.complete("Hello", max_tokens=3)
    texts["used"] = server.http.get("/metrics").text

    def samples(text):
        return [each for family in text_string_to_metric_families(text) for each in family.samples]

    together = labelled(texts)
    kinds = [line for line in together.splitlines() if line.startswith("# TYPE")]
    assert kinds == [line for line in texts["idle"].splitlines() if line.startswith("# TYPE")]
    for name, text in texts.items():
        expected = [each._replace(labels=each.labels | {"replica": name}) for each in samples(text)]
        assert [each for each in samples(together) if each.labels["replica"] == name] == expected


def test_a_scrape_counts_the_replicas_that_answered():
    scrape = metrics(
        {"a": ReplicaResponse(200), "b": ReplicaResponse(0), "c": ReplicaResponse(200)}, []
    ).body.decode()
    (family,) = text_string_to_metric_families(scrape)
    assert (family.name, family.type, family.samples[0].value) == ("paceline_replicas", "gauge", 2)
