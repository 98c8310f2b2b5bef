import openai
import pytest


def test_the_key_guards_everything_but_health_and_metrics(serve, tiny_model):
    server = serve(tiny_model(), api_key="Secret")
    right = {"Authorization": "bearer Secret"}
    paths = server.http.get("/openapi.json", headers=right).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", "/docs"), ("get", "/openapi.json"), ("get", "/health/more")]
    for wrong in (
        b"",
        b"Bearer",
        b"Bearer secret",
        b"Bearer Secret2",
        b"Basic Secret",
        b"Bearer \xff",
    ):
        headers = {"Authorization": wrong} if wrong else {}
        replies = {
            path: server.http.request(method, path, headers=headers) for method, path in routes
        }
        assert {path for path, r in replies.items() if r.status_code != 401} == {
            "/health",
            "/metrics",
        }
    assert replies["/v1/models"].headers["www-authenticate"] == "Bearer"

    with pytest.raises(openai.AuthenticationError):
        server.openai.models.list()
    client = server.openai.with_options(api_key="Secret")
    assert client.completions.create(model="lab", prompt="hi", max_tokens=1).choices
