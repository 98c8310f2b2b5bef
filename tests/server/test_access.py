import logging
import re

import openai
import pytest
from fastapi.routing import iter_route_contexts
from starlette.routing import Mount

from paceline.server.access import exposure_warning
from paceline.settings import Settings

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


def test_the_warning_is_logged_at_start_up(serve, tiny_model, caplog):
    serve(tiny_model(), cors_allow_origin="*").http.get("/health")
    assert any(r.levelno == logging.WARNING and "no API key" in r.message for r in caplog.records)
