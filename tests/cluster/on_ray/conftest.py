"""Ray's defaults contact outside addresses, so these tests run where there is only loopback.

Given this folder or a file in it, pytest starts again inside a new network namespace, and so does
everything that the tests start. In a run of the whole suite they are skipped, so what needs no Ray
is tested in the folder above.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from site import getuserbase

import psutil
import pytest
from huggingface_hub import constants

from paceline.machine import cache_dir
from paceline.models import load_model
from tests import serving
from tests.conftest import SMOL
from tests.serving import wait_until

_OUTSIDE = "TESTS_OUTER_NAMESPACE"
_LOOPBACK_UP = ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"]
_why_skipped = "Ray is slow to start; run make test-cluster"

_TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    node = cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
print(cluster.address, node.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
"""


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main():
    """pytest calls this only in the conftest of a folder that its command line names."""
    global _why_skipped
    if _OUTSIDE in os.environ:
        return
    _why_skipped = "no network namespace can be made here; it takes Linux, unshare and iproute2"
    for unshare in (["unshare", "-n"], ["unshare", "-rn"]):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([*unshare, *_LOOPBACK_UP, "true"], check=True, capture_output=True)
            load_model(SMOL)  # while there is a network to fetch it from
            inside = os.environ | {_OUTSIDE: _namespace(os.getpid()), "HF_HUB_OFFLINE": "1"}
            command = [*unshare, *_LOOPBACK_UP, sys.executable, *sys.orig_argv[1:]]
            os.execvpe("unshare", command, inside)


def _namespace(pid):
    with contextlib.suppress(OSError):  # a process that has ended has none
        return os.readlink(f"/proc/{pid}/ns/net")


@pytest.fixture(scope="package", autouse=True)
def only_loopback():
    if _OUTSIDE not in os.environ:
        pytest.skip(_why_skipped)
    assert _namespace(os.getpid()) != os.environ[_OUTSIDE]
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serving, "PATIENCE_SECONDS", 200)  # Ray starts fifteen processes
        # Or a replica that the machine held up for 0.1 s would lose a request to the next best.
        patch.setenv("RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S", "5")
        yield


def _started():
    ours = _namespace(os.getpid())
    return {each for each in psutil.process_iter() if _namespace(each.pid) == ours}


@pytest.fixture
def new_processes(only_loopback):
    """`new_processes()` lists the live processes that this test has started, orphans included."""
    before = _started()
    return lambda: list(_started() - before)


@pytest.fixture(scope="module")
def two_nodes(cluster):
    """The address of two nodes with a core each. The environment has what joining them takes."""
    return cluster[0]


@pytest.fixture
def second_raylet(cluster):
    """The id of the process that starts the second node's workers."""
    return cluster[1]


@pytest.fixture
def kill_second_node(second_raylet):
    """Calling it does what a power cut would. The module's later tests have one node."""
    return lambda: _kill_family(second_raylet)


def _kill_family(pid):
    parent = psutil.Process(pid)
    for process in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture(scope="module")
def cluster(only_loopback):
    before = _started()
    with tempfile.TemporaryDirectory(dir="/tmp") as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("RAY_worker_niceness", "0")
        patch.setenv("RAY_TMPDIR", home)
        kept = {"HF_HOME": constants.HF_HOME, "PACELINE_CACHE_DIR": str(cache_dir())}
        environment = os.environ | kept | {"HOME": home, "PYTHONUSERBASE": getuserbase()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", _TWO_NODES], env=environment, **pipes) as head:
            address, raylet = head.stdout.readline().split()
            yield address, int(raylet)
            _kill_family(head.pid)
        wait_until(lambda: _started() <= before)
