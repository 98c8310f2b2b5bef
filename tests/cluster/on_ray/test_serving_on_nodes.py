"""Replicas on a cluster of two nodes: by `--ray-address`, and from the example's config file."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from paceline.errors import PacelineError
from tests.cluster.on_ray.replicas import (
    ENDLESS,
    ROOMY,
    both,
    by_replica,
    error_of,
    one_of_two_lost,
    process_of,
    ready,
    stream_across_a_signal,
)
from tests.serving import Served, events, wait_until

pytestmark = pytest.mark.timeout(900)

EXAMPLE = Path(__file__).parents[3] / "examples" / "ray-serve.yaml"


@pytest.fixture(autouse=True)
def home_of_the_cluster(two_nodes, monkeypatch):
    monkeypatch.setenv("HOME", os.environ["RAY_TMPDIR"])


def serve_processes(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [title for title in process.cmdline()[:1] if title.startswith("ray::Serve")]
    return found


def test_a_killed_replica_comes_back_and_sigterm_leaves_the_cluster_clean(
    two_nodes, serve_command, tiny_model, new_processes
):
    """It takes the place of a server that was killed, whose replicas still fill the cluster."""
    arguments = (tiny_model(**ROOMY), "--replicas", 2, "--ray-address", two_nodes)
    killed = serve_command(*arguments)
    both(killed)
    killed.http.close()
    killed.close()
    server = serve_command(*arguments, "--port", killed.port)
    assert len({process_of(name).ppid() for name in both(server)}) == 2  # one under each raylet
    assert "has room for" not in server.log
    refused = server.http.get("/v1/batches")
    assert refused.status_code == 501 and "paceline batch" in refused.text
    assert server.http.get("/v1/models", headers={"Origin": "http://a.test"}).status_code == 403
    assert server.http.get("/v1/models", headers={"Origin": server.url}).status_code == 200

    with one_of_two_lost(server, process_of(both(server)[0]).kill) as (spared, running):
        (newcomer,) = set(both(server)) - {spared}
        assert server.complete("Welcome", max_tokens=2).headers["x-replica"] == newcomer
        stream_across_a_signal(server, spared, newcomer, server.process.terminate)
        server.process.terminate()
        assert all("the server shut down" in error_of(reply.result()) for reply in running)
    assert server.process.wait() == 0
    wait_until(lambda: not serve_processes(new_processes()))


def test_the_example_config_serves_through_rays_proxy_and_scales(two_nodes, tiny_model, tmp_path):
    server = Served()
    with socket.create_server(("127.0.0.1", 0)) as free:
        server.port = free.getsockname()[1]
    config = yaml.safe_load(EXAMPLE.read_text())
    config["http_options"]["port"] = server.port
    (app,) = config["applications"]
    app["args"] |= {"model": str(tiny_model(**ROOMY)), "threads": 1, "api_key": "lab"}
    app["args"]["max_concurrent_requests"] = 6
    app["deployments"][0]["autoscaling_config"] |= {
        "target_ongoing_requests": 2,
        "max_replicas": 2,
        "upscale_delay_s": 0,
        "downscale_delay_s": 0,
        "metrics_interval_s": 0.5,
        "look_back_period_s": 2,
    }
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [
        sys.executable,
        "-c",
        "from ray.serve.scripts import cli; cli()",
        "run",
        "serve.yaml",
    ]

    def is_up():
        assert driver.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return server.http.get("/health").status_code == 200

    with subprocess.Popen([*command, "--address", two_nodes], cwd=tmp_path) as driver:
        try:
            wait_until(is_up)
            assert server.complete("Hello").status_code == 401
            server.http.headers["Authorization"] = "Bearer lab"
            reply = server.complete("Hello", max_tokens=9, ignore_eos=True, stream=True)
            assert len(events(reply.text)) == 9
            request_id = reply.headers.get_list("x-request-id")[0]  # the proxy adds another
            assert request_id == events(reply.text)[0]["id"]
            assert server.http.get(f"/requests/{request_id}").status_code == 200

            (first,) = ready(server)
            with contextlib.ExitStack() as clients:
                for _ in range(6):
                    body = {"prompt": "Hello", "stream": True, **ENDLESS}
                    clients.enter_context(server.http.stream("POST", "/v1/completions", json=body))
                assert server.complete("One more").status_code == 429
                both(server)
                assert server.complete("One more", max_tokens=1).headers["x-replica"] != first
            wait_until(lambda: [*by_replica(server, "requests_open").values()] == [0])
        finally:
            driver.send_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ({"replicas": 2}, "use num_replicas"),
        ({"host": "0.0.0.0"}, "use http_options"),
        ({"thread": 2}, "did you mean threads"),
        ({"max-num-seqs": 0}, "at least 1"),
        ({"api_key": ""}, "must be text that is not empty"),
        (yaml.safe_load("api_key:"), "api_key in args is empty"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # importing Ray gives many
def test_a_config_with_wrong_args_says_what_to_change(args, advice):
    from paceline.cluster.serving import application

    with pytest.raises(PacelineError, match=advice):
        application(args)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_config_is_refused_on_a_node_whose_key_is_blank(monkeypatch):
    from paceline.cluster.serving import application

    monkeypatch.setenv("PACELINE_API_KEY", "")
    with pytest.raises(PacelineError, match="PACELINE_API_KEY is set but empty"):
        application({})


def test_losing_a_node_costs_only_its_requests(
    two_nodes, kill_second_node, serve_command, tiny_model
):
    server = serve_command(tiny_model(**ROOMY), "--replicas", 3, "--ray-address", two_nodes)
    with one_of_two_lost(server, kill_second_node) as (spared, _):
        assert re.search("Only [12] of the 3 are running", server.log)  # it waited for no third
        assert ready(server) == [spared]
