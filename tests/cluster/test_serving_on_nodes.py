"""Replicas on a cluster of two nodes: by `--ray-address`, and from the example's config file."""

import contextlib
import os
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
from tests.cluster.replicas import (
    ENDLESS,
    ROOMY,
    by_replica,
    error_of,
    in_the_background,
    one_of_two_lost,
    process_of,
    ready,
    wait_for_open,
)
from tests.serving import Served, events, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray-serve.yaml"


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
    server = serve_command(tiny_model(**ROOMY), "--replicas", 2, "--ray-address", two_nodes)
    assert len({process_of(name).ppid() for name in ready(server)}) == 2  # one under each raylet
    refused = server.http.get("/v1/batches")
    assert refused.status_code == 501 and "paceline batch" in refused.text
    assert server.http.get("/v1/models", headers={"Origin": "http://a.test"}).status_code == 403
    assert server.http.get("/v1/models", headers={"Origin": server.url}).status_code == 200

    with one_of_two_lost(server, process_of(ready(server)[0]).kill) as (spared, running):
        (newcomer,) = wait_until(lambda: set(ready(server)) - {spared})
        with in_the_background(server) as start:
            body = {"prompt": "Last", "max_tokens": 4000, "ignore_eos": True}
            finishing = start("/v1/completions", **body)
            wait_for_open(server, 4)
            server.process.terminate()
            assert finishing.result().json()["usage"]["completion_tokens"] == 4000
            assert finishing.result().headers["x-replica"] == newcomer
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
                wait_until(lambda: len(ready(server)) == 2)
                assert server.complete("One more", max_tokens=1).headers["x-replica"] != first
            wait_until(lambda: [*by_replica(server, "requests_open").values()] == [0])
        finally:
            driver.send_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ({"replicas": 2}, "use num_replicas"),
        ({"thread": 2}, "did you mean threads"),
        ({"max-num-seqs": 0}, "at least 1"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # importing Ray gives many
def test_a_config_with_wrong_args_says_what_to_change(args, advice):
    from paceline.cluster.serving import application

    with pytest.raises(PacelineError, match=advice):
        application(args)


def test_losing_a_node_costs_only_its_requests(
    two_nodes, kill_second_node, serve_command, tiny_model
):
    server = serve_command(tiny_model(**ROOMY), "--replicas", 3, "--ray-address", two_nodes)
    with one_of_two_lost(server, kill_second_node) as (spared, _):
        assert "Only 2 of the 3 are running" in server.log  # it did not wait for a third core
        assert ready(server) == [spared]
