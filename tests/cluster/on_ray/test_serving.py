"""`paceline serve --replicas 2` on a Ray of its own. The tests share one server, and end it."""

import contextlib
import gzip
import json
import os
import re
import signal

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from paceline import Run
from paceline.cli.main import app
from paceline.errors import PacelineError
from tests.cluster.on_ray.processes import assert_only_loopback, needs_strace, traced
from tests.cluster.on_ray.replicas import (
    ENDLESS,
    ROOMY,
    both,
    by_replica,
    error_of,
    one_of_two_lost,
    open_request,
    process_of,
    stream_across_a_signal,
    wait_for_open,
)
from tests.job_files import jsonl
from tests.serving import Command, wait_until

pytestmark = pytest.mark.timeout(900)

KEY, FRIEND, LIMIT = "lab", "http://friend.test", 8
HOW = {"endpoint": "/v1/completions", "completion_window": "24h"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture(scope="module")
def pair(only_loopback, tiny_model, folder):
    """Its replicas are the first to launch this model, and do so together."""
    options = ["--api-key", KEY, "--cors-allow-origin", FRIEND, "--max-concurrent-requests", LIMIT]
    options += ["--replicas", 2, "--threads", 1, "--log-format", "json", "--data-dir", folder]
    server = Command(folder, tiny_model(**ROOMY), *options, under=traced(folder / "calls"))
    with contextlib.closing(server):
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        both(server)
        yield server


def log_lines(server):
    """When a process dies, Ray adds a line of its own, and strace may."""
    *lines, _unfinished = server.log.split("\n")
    ours = (line for line in lines if "(raylet)" not in line and not line.startswith("strace: "))
    return [json.loads(line) for line in ours]


def batch_rows(*bodies):
    row = {"method": "POST", "url": "/v1/completions"}
    rows = (row | {"custom_id": str(n), "body": body} for n, body in enumerate(bodies))
    return jsonl(rows).encode()


def start_a_batch_that_never_ends(server, name):
    """On the named replica. This returns once all its rows but the last are done."""
    rows = batch_rows(*[{"prompt": "Hi", "max_tokens": 2}] * 3, {"prompt": "On", **ENDLESS})
    # A request about jobs has its replica look for work, so the other must get none.
    client = server.openai.with_options(base_url=f"{server.url}/replicas/{name}/v1")
    file = client.files.create(file=("rows", rows), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, **HOW)
    wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed == 3)
    wait_for_open(server, 1)
    assert by_replica(server, "requests_open")[name] == 1
    return batch.id


def test_answers_are_those_of_one_process(pair, serve, tiny_model):
    alone = serve(tiny_model(**ROOMY))
    text = alone.complete("Hello", max_tokens=40).json()["choices"][0]["text"]
    for name in both(pair):
        body = {"prompt": "Hello", "max_tokens": 40, "temperature": 0}
        reply = pair.http.post(f"/replicas/{name}/v1/completions", json=body)
        assert (reply.json()["choices"][0]["text"], reply.headers["x-replica"]) == (text, name)
        assert "queue;dur=" in reply.headers["server-timing"]
    chunks = pair.openai.completions.create(model="any", stream=True, **body)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    packed = gzip.compress(json.dumps(body).encode())
    reply = pair.http.post("/v1/completions", content=packed, headers={"Content-Encoding": "gzip"})
    assert reply.json()["choices"][0]["text"] == text

    for method, path, content in [
        ("POST", "/v1/completions", b"{"),
        ("POST", "/generate", b"{}"),
        ("POST", "/v1/systemone", b" " * (4 * 2**20 + 1)),
        ("POST", "/tokenize", b'{"prompt": "Hello"}'),
        ("DELETE", "/run", b""),
        ("GET", "/no%20such/route?x=%ff", b""),
        ("HEAD", "/docs", b""),
        ("GET", "/openapi.json", b""),
    ]:
        ours, its = (each.http.request(method, path, content=content) for each in (pair, alone))
        assert (ours.status_code, ours.text) == (its.status_code, its.text)


def test_a_stored_response_is_found_on_whichever_replica_has_it(pair):
    for name in both(pair):
        named = pair.openai.with_options(base_url=f"{pair.url}/replicas/{name}/v1")
        asking = {"model": "any", "max_output_tokens": 2, "input": "Hello"}
        reply = named.responses.create(**asking)
        for turn in range(5):
            follow_up = asking | {"input": f"And {turn}?", "previous_response_id": reply.id}
            earlier, reply = reply, pair.openai.responses.create(**follow_up)
            assert reply.usage.input_tokens > earlier.usage.total_tokens
            assert pair.openai.responses.retrieve(reply.id).output == reply.output
            items = [{"id": reply.output[0].id}, {"role": "user", "content": str(turn)}]
            referring = pair.http.post("/v1/responses", json=asking | {"input": items})
            assert (referring.status_code, referring.headers["x-replica"]) == (200, name)
    gone = {"previous_response_id": reply.id.replace(name, "gone"), **asking}
    error = pair.http.post("/v1/responses", json=gone).json()["error"]
    assert error["code"] == "previous_response_not_found"


def test_anthropics_client_is_served_through_the_front(pair):
    asking = {"model": "any", "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}
    with pair.anthropic.messages.stream(**asking) as stream:
        assert stream.get_final_message().usage.output_tokens == 2
        assert len(stream.response.headers.get_list("request-id")) == 1
        assert len(stream.response.headers.get_list("date")) == 1


def test_replicas_map_one_file_of_weights(pair):
    mapped = [
        {each.path for each in process_of(name).memory_maps() if "/weights/" in each.path}
        for name in both(pair)
    ]
    (path,) = mapped[0]
    assert mapped[1] == {path} and os.path.exists(path)  # so neither replaced the other's


def test_the_key_guards_every_way_in(pair):
    name = both(pair)[0]
    with httpx.Client(base_url=pair.url, trust_env=False) as stranger:
        for prefix in ("", f"/replicas/{name}"):
            for path in ("/run", "/requests/x", "/v1/models", "/v1/files"):
                assert stranger.get(prefix + path).status_code == 401
            for path in ("/health", "/metrics", "/ui"):
                assert stranger.get(prefix + path).status_code == 200
            assert stranger.post(f"{prefix}/generate").json()["error_type"] == "unauthorized"
    reply = pair.http.get("/v1/models", headers={"Origin": FRIEND})
    assert reply.headers.get_list("access-control-allow-origin") == [FRIEND]


def test_a_replicas_own_ports_refuse_everyone_else(pair):
    import grpc

    connections = process_of(both(pair)[0]).net_connections()
    addresses = [each.laddr for each in connections if each.status == "LISTEN"]
    (rays,) = (port for ip, port in addresses if ip in ("::", "0.0.0.0"))  # on every interface
    statuses = []
    for _, port in addresses:
        with contextlib.suppress(httpx.TransportError):  # the others speak only gRPC
            statuses.append(pair.http.get(f"http://127.0.0.1:{port}/v1/models").status_code)
    assert statuses == [403]
    with grpc.insecure_channel(f"127.0.0.1:{rays}") as channel:
        with pytest.raises(grpc.RpcError) as refused:
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=30)
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_both_batches_fill_before_a_429_and_clients_who_leave_free_them(pair):
    with contextlib.ExitStack() as clients:
        for number in range(2 * LIMIT):  # beyond Ray's usual five, and all with one long start
            body = {"prompt": "x" * 600, "stream": number == 0, **ENDLESS}
            clients.enter_context(open_request(pair, "/v1/completions", **body))
        wait_until(lambda: [*by_replica(pair, "sequences_running").values()] == [LIMIT, LIMIT])
        refused = pair.complete("One more")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    wait_for_open(pair, 0)
    aborted = [v for k, v in pair.metrics().items() if re.match('requests_total.*"aborted"', k)]
    assert aborted == [LIMIT, LIMIT]


def test_conversations_stay_where_their_past_is(pair):
    """With both idle, load alone would scatter the turns."""
    conversations = [([], set()) for _ in range(6)]
    for turn in range(4):
        for number, (messages, homes) in enumerate(conversations):
            messages.append({"role": "user", "content": f"{number} {turn} " * 100})
            body = {"messages": messages, "max_tokens": 4}
            reply = pair.http.post("/v1/chat/completions", json=body)
            assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 400 * turn
            messages.append(reply.json()["choices"][0]["message"])
            homes.add(reply.headers["x-replica"])
    assert [len(homes) for _, homes in conversations] == [1] * 6


def test_no_route_answers_for_one_replica_as_if_for_all(pair):
    names = both(pair)
    assert pair.metrics()["replicas"] == 2
    before = by_replica(pair, "output_tokens_total")
    reply = pair.complete("Whose is this?", max_tokens=5, ignore_eos=True)
    home, request_id = reply.headers["x-replica"], reply.json()["id"]
    assert by_replica(pair, "output_tokens_total") == before | {home: before[home] + 5}

    told = pair.http.get(f"/requests/{request_id}")
    assert (told.json()["request"]["id"], told.headers["x-replica"]) == (request_id, home)
    assert pair.http.get("/requests/unheard-of").status_code == 404

    refused, page = pair.http.get("/run"), pair.http.get("/ui").text
    assert refused.status_code == 409
    for name in names:
        assert f"/replicas/{name}/run" in refused.json()["error"]["message"]
        assert f'href="replicas/{name}/ui"' in page
        run = pair.http.get(f"/replicas/{name}/run?steps=0").json()
        assert (request_id in [each["id"] for each in run["requests"]]) == (name == home)
    assert "requests" in pair.http.get(f"/replicas/{home}%2Frun?steps=0").json()
    unknown = pair.http.get("/replicas/nobody/run")
    assert unknown.status_code == 404 and ", ".join(names) in unknown.text

    (line,) = wait_until(lambda: [each for each in log_lines(pair) if each.get("id") == request_id])
    assert (line["replica"], line["output_tokens"]) == (home, 5)


def test_bench_learns_the_replicas_settings_and_plan_is_told_where_their_runs_are(pair, tmp_path):
    def paceline(*words):
        return CliRunner().invoke(app, [*words, "--api-key", KEY], catch_exceptions=False)

    load = ["--clients", "1", "--requests", "2", "--prompt-tokens", "8", "--output-tokens", "2"]
    paceline("bench", pair.url, *load, "-o", str(tmp_path / "run.json"))
    settings = Run.load(tmp_path / "run.json").settings
    assert (settings["replicas"], settings["max_concurrent_requests"]) == (2, LIMIT)
    with pytest.raises(PacelineError, match=f"/replicas/{both(pair)[0]}/run"):
        paceline("plan", pair.url)


def test_every_replica_sees_the_same_files_and_batches(pair):
    rows = batch_rows(*[{"prompt": "Hi", "max_tokens": 2}] * 20)
    large = pair.openai.files.create(file=("large", rows * 3000), purpose="batch")  # over 4 MiB
    assert pair.openai.files.content(large.id).content == rows * 3000

    file = pair.openai.files.create(file=("rows", rows), purpose="batch")
    batch = pair.openai.batches.create(input_file_id=file.id, **HOW)
    output_id = wait_until(lambda: pair.openai.batches.retrieve(batch.id).output_file_id)
    for name in both(pair):
        output = pair.http.get(f"/replicas/{name}/v1/files/{output_id}/content")
        assert [json.loads(line)["custom_id"] for line in output.iter_lines()] == [
            str(n) for n in range(20)
        ]


def test_a_killed_replica_comes_back_and_ctrl_c_drains_and_leaves_nothing(pair):
    doomed = both(pair)[0]
    batch_id = start_a_batch_that_never_ends(pair, doomed)
    with one_of_two_lost(pair, process_of(doomed).kill) as (spared, running):
        (newcomer,) = set(both(pair)) - {spared}
        wait_until(lambda: by_replica(pair, "requests_open") == {spared: 3, newcomer: 1})
        assert not pair.metrics()[f'requests_total{{replica="{newcomer}",outcome="completed"}}']
        pair.openai.batches.cancel(batch_id)
        output_id = wait_until(lambda: pair.openai.batches.retrieve(batch_id).output_file_id)
        kept = pair.openai.files.content(output_id).iter_lines()
        assert [json.loads(line)["custom_id"] for line in kept] == ["0", "1", "2"]

        assert pair.complete("Welcome", max_tokens=2).headers["x-replica"] == newcomer
        family = [psutil.Process(pair.process.pid)]
        family += family[0].children(recursive=True)

        def ctrl_c():
            for process in family:
                with contextlib.suppress(ProcessLookupError):
                    if os.getpgid(process.pid) == os.getpgid(0):  # as a terminal sends it
                        os.kill(process.pid, signal.SIGINT)

        stream_across_a_signal(pair, spared, newcomer, ctrl_c)
        assert not any(reply.done() for reply in running)
        ctrl_c()
        assert all("the server shut down" in error_of(reply.result()) for reply in running)
    assert pair.process.wait() == 0
    assert not [each for each in family if each.is_running() and each.status() != "zombie"]
    assert [each["outcome"] for each in log_lines(pair) if "outcome" in each].count("failed") == 6


@needs_strace
def test_through_all_of_that_ray_kept_to_loopback(pair, folder):
    assert_only_loopback(folder / "calls")


def test_a_replica_that_cannot_start_says_why(serve_command, tiny_model, new_processes):
    server = serve_command(tiny_model(), "--replicas", 1, "--max-model-len", 9999)
    assert server.process.wait() == 1
    assert "\npaceline: a replica could not start: --max-model-len 9999 is more" in server.log
    assert new_processes() == []


def test_sigterm_during_the_launch_leaves_nothing(serve_command, tiny_model, new_processes):
    server = serve_command(tiny_model(), "--replicas", 2)
    wait_until(lambda: "Starting replicas" in server.log)
    server.process.terminate()
    server.process.wait()
    assert "Traceback" not in server.log and new_processes() == []
