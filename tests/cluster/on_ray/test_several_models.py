"""Replicas that each serve several models."""

import pytest

from tests.cluster.on_ray.replicas import both

pytestmark = pytest.mark.timeout(900)


def test_each_replica_has_every_model_with_its_own_settings(serve_command, tiny_model, tmp_path):
    (config := tmp_path / "paceline.toml").write_text(
        f'[models.a]\nmodel = "{tiny_model()}"\n'
        f'[models.b]\nmodel = "{tiny_model(seed=1)}"\nmax-num-seqs = 3\n'
    )
    server = serve_command("--config", config, "--replicas", 2, "--threads", 1)
    names = both(server)
    replies = [server.complete("Hello", model=model).json() for model in "ab"]
    assert [reply["model"] for reply in replies] == ["a", "b"]
    assert replies[0]["choices"] != replies[1]["choices"]
    assert server.http.get(f"/requests/{replies[1]['id']}").json()["model"] == "b"
    unknown = server.complete("Hello", model="c")
    assert unknown.status_code == 404 and "'a', 'b'" in unknown.text
    metrics = server.metrics()
    for name in names:
        seats = [metrics[f'seats{{replica="{name}",model="{model}"}}'] for model in "ab"]
        assert seats == [64, 3]
    server.process.terminate()
    assert server.process.wait() == 0
