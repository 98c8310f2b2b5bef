import hmac
import logging
import re
from urllib.parse import quote

import openai
import psutil
import pytest
from fastapi.routing import iter_route_contexts
from starlette.routing import Mount
from typer.testing import CliRunner

from paceline.cli.main import app
from paceline.server.http.access import exposure_warning
from paceline.settings import Settings
from tests.job_files import jsonl
from tests.serving import wait_until

HI = {"prompt": "hi", "max_tokens": 1}


def route_table(server):
    """Every method and path that the application has, documented or not."""
    for route in iter_route_contexts(server._server.app.routes):
        path = re.sub(r"{.*?}", "x", route.path)
        if isinstance(route.original_route, Mount):
            yield "GET", f"{path}/x"
        else:
            yield from ((method, path) for method in route.methods)


def test_the_key_guards_every_route_but_health_metrics_and_the_page(serve, tiny_model):
    server = serve(tiny_model(), api_key="Secret", cors_allow_origin="*")
    routes = set(route_table(server))
    assert {("POST", "/"), ("GET", "/openapi.json"), ("GET", "/docs/static/x")} <= routes
    routes |= {("GET", "/health/more"), ("GET", "/health/..%2finfo"), ("OPTIONS", "/generate")}
    for wrong in (
        b"",
        b"Bearer",
        b"Bearer secret",
        b"Bearer Secret2",
        b"Basic Secret",
        b"Bearer \xff",
    ):
        headers = {"Authorization": wrong} if wrong else {}
        replies = {route: server.http.request(*route, headers=headers) for route in routes}
        let_in = {path for (_, path), reply in replies.items() if reply.status_code != 401}
        assert replies["POST", "/"].status_code == 401
        assert let_in == {"/health", "/metrics", "/", "/ui", "/ui/"}
    assert replies["GET", "/v1/models"].headers["www-authenticate"] == "Bearer"
    right = {"Authorization": "bearer Secret"}
    assert 401 not in {server.http.request(*route, headers=right).status_code for route in routes}

    with pytest.raises(openai.AuthenticationError):
        server.openai.models.list()
    client = server.openai.with_options(api_key="Secret")
    assert client.completions.create(model="lab", **HI).choices


def test_only_a_constant_time_comparison_judges_a_key(serve, tiny_model, monkeypatch):
    http, compared = serve(tiny_model(), api_key="Secret").http, []
    for verdict, given, status in ((True, "wrong", 200), (False, "Secret", 401)):

        def compare(*pair, verdict=verdict):
            compared.append(set(pair))
            return verdict

        monkeypatch.setattr(hmac, "compare_digest", compare)
        assert http.get("/info", headers={"Authorization": f"Bearer {given}"}).status_code == status
    assert compared == [{b"wrong", b"Secret"}, {b"Secret"}]


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("/v1/completions", {"error"}),
        ("/generate", {"error", "error_type"}),
        ("/v1/systemone", {"detail"}),
    ],
)
def test_an_error_before_the_route_still_has_its_shape(serve, tiny_model, path, keys):
    http, key = serve(tiny_model(), api_key="k").http, {"Authorization": "Bearer k"}
    replies = [
        http.post(path),
        http.get(path, headers=key),
        http.post(path, headers=key, content=b" " * 5 * 2**20),
    ]
    assert [reply.status_code for reply in replies] == [401, 405, 413]
    assert all(reply.json().keys() == keys for reply in replies)


def page(origin, site=None, mode="cors", **more):
    """A browser's headers. It sends `Sec-Fetch-*` only over TLS or to the local host."""
    headers = {"Accept-Language": "en", **more} | ({"Origin": origin} if origin else {})
    return headers | ({"Sec-Fetch-Site": site, "Sec-Fetch-Mode": mode} if site else {})


REFUSED = {
    "another site": page("https://other.example", "cross-site", "no-cors"),
    "another site's form": page("https://other.example", "cross-site", "navigate"),
    "another local port": page("http://127.0.0.1:1", "same-site"),
    "a sandboxed frame": page("null", "cross-site"),
    "an old browser": page("https://other.example"),
    "rebinding": page("http://other.example:8000", Host="other.example:8000"),
    "rebinding, no origin": page(None, Host="other.example:8000"),
    "rebinding, lookalike": page(None, Host="127.0.0.1.other.example"),
    "rebinding, posing as a proxy": page(None, Host="other.example", Forwarded="for=10.0.0.1"),
}
SERVED = {
    "curl": {},
    "an SDK in a cluster": {"Host": "paceline.default.svc:8000"},
    "Node's fetch": {"Host": "gpu-box:8000", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"},
    "an SDK by way of a proxy": {"Host": "llm.example", "X-Forwarded-For": "10.0.0.1"},
    "its own page": page("http://localhost:8000", "same-origin", Host="localhost:8000"),
    "its own page by address": page("http://[fd00::1]:8000", Host="[fd00::1]:8000"),
    "its own page by way of a TLS proxy": page("https://llm.example", "same-origin"),
    "an allowed page": page("https://app.example", "cross-site"),
    "an allowed name": page(None, Host="app.example"),
}


def test_without_a_key_only_foreign_pages_are_refused(serve, tiny_model):
    server = serve(tiny_model(), cors_allow_origin="https://app.example")
    statuses = {
        name: server.http.post("/v1/completions", json=HI, headers=headers).status_code
        for name, headers in (REFUSED | SERVED).items()
    }
    assert statuses == dict.fromkeys(REFUSED, 403) | dict.fromkeys(SERVED, 200)
    assert server.metrics()['requests_total{outcome="completed"}'] == len(SERVED)
    rebound = REFUSED["rebinding, no origin"]
    replies = [server.http.request(*route, headers=rebound) for route in route_table(server)]
    assert {reply.status_code for reply in replies} == {403}
    link = page(None, "cross-site", "navigate")
    assert server.http.get("/docs", headers=link).status_code == 200


def preflight(server, origin):
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    return server.http.options("/v1/completions", headers=page(origin, "cross-site") | asks)


def test_cors_is_off_unless_asked_for(server):
    reply = preflight(server, "https://app.example")
    assert reply.status_code == 403
    assert "access-control-allow-origin" not in reply.headers
    assert "--cors-allow-origin" in reply.json()["error"]["message"]


def test_an_allowed_page_can_send_its_key_and_read_replies_and_errors(serve, tiny_model):
    origin = "https://app.example"
    server = serve(tiny_model(), api_key="k", cors_allow_origin=origin)
    assert "authorization" in preflight(server, origin).headers["access-control-allow-headers"]
    assert "access-control-allow-origin" not in preflight(server, "https://other.example").headers
    for key, status in (("k", 200), ("wrong", 401)):
        headers = page(origin, "cross-site", Authorization=f"Bearer {key}")
        reply = server.http.post("/v1/completions", json=HI | {"stream": True}, headers=headers)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, origin)


@pytest.mark.parametrize(
    ("url", "settings", "words"),
    [
        ("http://127.0.0.1:8000", {}, None),
        ("http://[::1]:8000", {}, None),
        ("http://0.0.0.0:8000", {"api_key": "k"}, None),
        ("http://0.0.0.0:8000", {}, "anyone who can reach"),
        ("http://[::]:8000", {}, "anyone who can reach"),
        ("http://127.0.0.1:8000", {"cors_allow_origin": "*"}, "any web page"),
    ],
)
def test_who_is_warned_of(url, settings, words):
    warning = exposure_warning(url, Settings(**settings))
    assert warning is None if words is None else words in warning


def test_by_default_it_listens_on_loopback_alone_and_warns_of_nothing(server):
    server.http.get("/health")
    sockets = psutil.Process(server.process.pid).net_connections()
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", server.port)]
    assert "no API key" not in server.log


def test_the_warning_is_logged_at_start_up(serve, tiny_model, caplog):
    serve(tiny_model(), cors_allow_origin="*").http.get("/health")
    assert any(r.levelno == logging.WARNING and "no API key" in r.message for r in caplog.records)


def test_no_route_leaves_text_or_the_key_in_logs_metrics_or_run_files(
    serve, tiny_model, tmp_path, caplog
):
    """Chat, tools, grammars, jobs and their failures, at the log's most talkative level."""
    caplog.set_level(logging.DEBUG, "paceline")
    key, secret = "key-Zq81", "textXv27"
    server = serve(tiny_model(), api_key=key, data_dir=str(tmp_path))
    server.http.headers["Authorization"] = f"Bearer {key}"
    post = server.http.post
    chat = {"messages": [{"role": "user", "content": secret}], "max_tokens": 40, "user": secret}
    tool = {"type": "function", "function": {"name": secret}}
    echoed = {"response_format": {"type": "json_object", "schema": {"const": secret}}}
    unenforceable = {"response_format": {"type": "json_object", "schema": {"type": secret}}}
    replies = [
        post("/v1/chat/completions", json=chat | more)
        for more in (echoed, unenforceable, {"tools": [tool], "tool_choice": "required"})
    ]
    replies.append(post("/tokenize", json={"inputs": secret}))
    replies.append(post("/v1/systemone", json={"state": secret, secret: secret}))
    assert [reply.status_code for reply in replies] == [200, 400, 200, 200, 422]
    assert post("/v1/messages", json=chat | {"system": secret}).status_code == 200
    stored = post("/v1/responses", json={"input": secret, "max_output_tokens": 2})
    assert stored.json()["store"]
    assert secret in replies[0].text and secret in replies[1].text

    rows = jsonl([{"custom_id": secret, **chat, **echoed}, chat | {"n": secret}, secret])
    file = post("/v1/files", data={"purpose": "batch"}, files={"file": (secret, rows)}).json()
    creation = {"input_file_id": file["id"], "endpoint": "/v1/chat/completions"}
    batch = post("/v1/batches", json=creation | {"metadata": {secret: secret}}).json()
    path = f"/v1/batches/{batch['id']}"
    wait_until(lambda: server.http.get(path).json()["status"] == "completed")
    server.gate.error = RuntimeError("a broken step")
    assert post("/v1/chat/completions", json=chat).status_code == 500

    run = server.http.get("/run")
    told = [f"/requests/{request['id']}" for request in run.json()["requests"]]
    assert len(told) == 6
    pages = [server.http.get(path).text for path in (*told, "/metrics", "/health", "/info", "/ui")]
    logged = [caplog.text, *(str(getattr(record, "fields", "")) for record in caplog.records)]
    written = "".join([run.text, *pages, *logged])
    assert "a broken step" in written and "/v1/files" in written
    assert secret not in written and key not in written
    assert not any(key.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_files_made_from_a_server_do_not_hold_its_key(serve, tiny_model, tmp_path, monkeypatch):
    key = "key-Zq81"
    url = serve(tiny_model(), api_key=key).url
    monkeypatch.chdir(tmp_path)
    for command in (
        f"bench {url} --clients 1 --requests 2 --output-tokens 2 -o bench.json",
        f"simulate {url} -o replay.json",
        f"view {url} bench.json -o report.html",
    ):
        outcome = CliRunner().invoke(app, [*command.split(), "--api-key", key])
        assert (outcome.exception, key in outcome.output) == (None, False)
    assert [key in path.read_text() for path in tmp_path.iterdir()] == [False] * 3


def test_no_id_names_a_file_outside_the_store(serve, tiny_model, tmp_path):
    server, outside = serve(tiny_model(), data_dir=str(tmp_path)), tmp_path / "outside"
    outside.write_text("private")
    upload = {"data": {"purpose": "batch"}, "files": {"file": ("../../outside", b"{}")}}
    real = server.http.post("/v1/files", **upload).json()["id"]
    routes = [each for each in route_table(server) if re.match("/(v1/[fb]|docs).*/x", each[1])]
    assert len(routes) == 9
    for given in ("../../outside", str(outside), f"{real}/../../../outside", "..\\..\\outside"):
        creation = {"input_file_id": given, "endpoint": "/v1/completions"}
        assert server.http.post("/v1/batches", json=creation).status_code == 404
        for spelled in (quote(given, safe=""), quote(quote(given, safe=""))):
            for method, path in routes:
                reply = server.http.request(method, path.replace("/x", f"/{spelled}"))
                assert reply.status_code == 404
    assert outside.read_text() == "private"
