"""Starts a Ray that keeps to this machine and leaves nothing behind, or joins a cluster."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from site import getuserbase
from typing import Any

from paceline.cluster.ray.shares import Share, cluster_share, local_share
from paceline.errors import PacelineError
from paceline.settings import Settings

_MODULES_OF_THE_EXTRA = ("ray", "psutil", "grpc", "pyarrow")
_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 512 * 2**20  # only text passes through it; Ray would take 30% of memory
_LONGEST_TEMP_FOLDER = 16  # Ray's sockets lie 87 characters below it, and may have 103 in all

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a thread's late call would start a Ray with its defaults
    "RAY_DEDUP_LOGS": "0",  # workers' lines, where they are shown, are shown as written
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a C++ stack on SIGTERM
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, it would upload the working folder
}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its own address by way of 8.8.8.8
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # at its 15, any other program would starve a replica
    "RAY_enable_worker_prestart": "0",  # spare workers lack our environment, so none is ever used
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def ray_session(
    settings: Settings, log_to_driver: bool = False, on_joining: Callable[[], None] = lambda: None
) -> Iterator[Share]:
    """Be Ray's driver for this block, on the main thread, and say what each replica gets.

    With `log_to_driver`, what the workers print is printed here. On a cluster, `on_joining` may
    free some of it before the shares are worked out.
    """
    if not all(map(find_spec, _MODULES_OF_THE_EXTRA)):
        raise PacelineError(
            '--replicas and --ray-address need Ray; run pip install ".[ray]" in Paceline\'s '
            'folder, or pip install "paceline[ray] @ git+URL" with its repository\'s URL'
        )
    # Ray's C++ prints advice as errors. Raising its level stops that, but each worker then
    # announces the level, so we do it only where the workers' output is hidden.
    quiet = _QUIET if log_to_driver else _QUIET | {"RAY_BACKEND_LOG_LEVEL": "fatal"}
    if settings.ray_address:
        with _environment(quiet), _joined(settings.ray_address, log_to_driver):
            on_joining()
            yield cluster_share(settings, free_resources())
    else:
        share = local_share(settings)
        secret = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}  # Ray's ports run code for any caller
        with _environment(quiet | _LOCAL | secret), _local(share, log_to_driver):
            yield share


def free_resources() -> list[Mapping[str, float]]:
    """What each live node has left. A kind that it has, but all in use, is there as 0."""
    from ray._private import state  # Ray's public functions give only the sums

    free = state.available_resources_per_node()  # type: ignore[no-untyped-call]
    totals = state.total_resources_per_node()  # type: ignore[no-untyped-call]
    return [dict.fromkeys(kinds, 0.0) | free.get(node, {}) for node, kinds in totals.items()]


@contextmanager
def _local(share: Share, log_to_driver: bool) -> Iterator[None]:
    import ray

    is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    folder = tempfile.mkdtemp(prefix="paceline-ray-", dir=None if is_short else "/tmp")
    with _janitor(folder) as tell_janitor:
        # Ray asks the clouds' metadata addresses where it is, even with usage statistics off,
        # unless it finds this file at home. Its workers get the real home, with the caches in it.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        real_home = {"HOME": str(Path.home())}
        try:
            with _environment({"HOME": folder, "PYTHONUSERBASE": getuserbase()}):
                _init(
                    "local",
                    log_to_driver,
                    num_cpus=share.replicas * share.cpus,
                    num_gpus=share.replicas * share.gpus,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    runtime_env={"env_vars": real_home},
                    _node_ip_address="127.0.0.1",
                    _temp_dir=folder,
                )
            tell_janitor()
            yield
        finally:
            with _uninterrupted():
                tell_janitor()
                ray.shutdown()


@contextmanager
def _joined(address: str, log_to_driver: bool) -> Iterator[None]:
    import ray

    try:
        if address != "auto":  # Ray would go on trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        _init(address, log_to_driver)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")
        raise PacelineError(
            f"cannot join the Ray cluster at {address}: {cause}; run this on one of its nodes, "
            "with the address that `ray start` printed"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _init(address: str, log_to_driver: bool, **options: Any) -> None:
    import ray

    # Ray tells of a dead worker on standard output, where a job's answers go, and has no option.
    ray._private.worker._worker_logs_enabled = log_to_driver
    on_terminate = signal.getsignal(signal.SIGTERM)
    with open(os.dup(2)) as stderr, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)  # its C++ announces even that it has been told to be quiet
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=log_to_driver, **options)
        finally:
            os.dup2(stderr.fileno(), 2)
    signal.signal(signal.SIGTERM, on_terminate)  # Ray puts its own handler there


@contextmanager
def _janitor(folder: str) -> Iterator[Callable[[], None]]:
    """Gives a function that tells the janitor of every process that was started in the block."""
    import psutil

    command = [sys.executable, "-P", "-m", "paceline.cluster.ray.janitor", folder]
    janitor = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
    others = set(psutil.Process().children(recursive=True))

    def tell() -> None:
        assert janitor.stdin
        for process in set(psutil.Process().children(recursive=True)) - others:
            with suppress(BrokenPipeError):
                janitor.stdin.write(b"%d\n" % process.pid)

    try:
        yield tell
    finally:
        janitor.communicate()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not break off the shutdown that the first one began."""
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, on_interrupt)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
