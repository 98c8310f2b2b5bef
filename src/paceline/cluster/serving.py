"""The two ways to run replicas on Ray Serve: `paceline serve --replicas`, and a config file."""

import logging
import math
import re
import signal
import socket
import time
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import LoggingConfig
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.cluster.ray.shares import FirstReplicaWait, Share
from paceline.cluster.serve.front import Front
from paceline.cluster.serve.replica import Replica
from paceline.cluster.serve.router import AffinityRouter
from paceline.engine import DEFAULT_MODEL
from paceline.errors import PacelineError
from paceline.machine import granted_cpus
from paceline.server.http.logs import server_log
from paceline.server.http.request_log import RequestLog
from paceline.server.process import DRAIN_SECONDS, DrainingServer
from paceline.settings import ServedModel, Settings

# Ray would pass on five requests at once, and queue the rest where the scheduler cannot see them.
_NO_CAP = 1_000_000
_STRAGGLER_SECONDS = 10.0
_POLL_SECONDS = 0.1
_RELEASE_SECONDS = 1.0  # for Ray's count of free cores to catch up with a replica's end
_LAST_LINES_SECONDS = 0.3  # Ray looks for replicas' new log lines ten times a second
_ONLY_ERRORS = LoggingConfig(log_level="ERROR", enable_access_log=False)
_SET_BY_THE_FILE = {
    "replicas": "num_replicas or autoscaling_config",
    "host": "http_options",
    "port": "http_options",
    "ray_address": "the cluster that it is deployed to",
}

_log = logging.getLogger(__name__)


def application(args: Mapping[str, Any]) -> serve.Application:
    """What a Serve config file imports. Its `args` are `model` and any of the settings."""
    given = {name.replace("-", "_"): value for name, value in args.items()}
    for name in given.keys() & _SET_BY_THE_FILE.keys():
        raise PacelineError(
            f"{name} is not for args; in a config file, use {_SET_BY_THE_FILE[name]}"
        )
    if given.get("api_key", "") is None:  # how YAML reads a key that a template left blank
        raise PacelineError("api_key in args is empty; set it to the key, or remove its line")
    model = str(given.pop("model", DEFAULT_MODEL))
    settings = Settings.from_env(**given).for_server()
    threads, on_gpu = settings.threads or 1, settings.device == "cuda"
    settings = replace(settings, device="cuda" if on_gpu else "cpu", threads=threads)
    share = Share(1, settings, per_machine=max(granted_cpus() // threads, 1))
    front: serve.Deployment = serve.deployment(
        serve.ingress()(_Ingress),
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_NO_CAP,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=_ONLY_ERRORS,
    )
    return front.bind(_replicas([ServedModel(model, settings)], share, keeps_jobs=False), settings)


class _Ingress:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        self._logging = server_log(settings.log_format == "json")
        self._logging.__enter__()  # for as long as the process lives
        self._app = RequestLog(Front(replicas, settings, keeps_jobs=False), settings.request_log)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def http_only(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._app(scope, receive, send)

        return http_only


def _replicas(
    served: list[ServedModel], share: Share, keeps_jobs: bool, **options: Any
) -> serve.Application:
    routing: dict[str, Any] = {
        "request_router_class": AffinityRouter,
        "request_routing_stats_period_s": 0.5,
    }
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        max_ongoing_requests=_NO_CAP,
        request_router_config=RequestRouterConfig(**routing),
        health_check_period_s=2,  # which is also how soon a dead one is replaced
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=_ONLY_ERRORS,
        **options,
    )
    return deployment.bind(served, share, keeps_jobs)


def clear_leftovers(listener: socket.socket) -> None:
    """A server that was killed left its replicas on the cluster, where they hold its cores."""
    logging.getLogger("ray.serve").disabled = True
    if _name(listener) in serve.status().applications:
        serve.delete(_name(listener))
        time.sleep(_RELEASE_SECONDS)


def _name(listener: socket.socket) -> str:
    return f"paceline-{socket.gethostname()}-{listener.getsockname()[1]}"


def serve_replicas(served: list[ServedModel], share: Share, listener: socket.socket) -> None:
    """Serve until a signal comes, as the driver of a Ray session.

    The front runs here and not behind Ray's proxy, which saves a hop and keeps our own limits on
    connections, and our drain.
    """
    settings = share.settings
    is_local = not settings.ray_address
    name = _name(listener)
    try:
        _log.info("Starting replicas on Ray: %d. What follows is true of each.", share.replicas)
        replicas = _deploy(name, served, share, keeps_jobs=is_local)
        for line in replicas.options(method_name="summary").remote().result():
            _log.info("%s", line)
        _FrontServer(Front(replicas, settings, keeps_jobs=is_local), settings).run([listener])
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        time.sleep(_LAST_LINES_SECONDS)
        if not is_local:  # a Ray of our own is about to go, with all that is on it
            _withdraw(name)


def _deploy(
    name: str, served: list[ServedModel], share: Share, keeps_jobs: bool
) -> DeploymentHandle[Any]:
    logging.getLogger("ray.serve").disabled = True
    silent = LoggingConfig(log_level="CRITICAL", enable_access_log=False)
    # The controller would warn the user about a call that it makes itself.
    quiet = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore::DeprecationWarning"}}}
    serve.start(proxy_location="Disabled", logging_config=silent, controller_options=quiet)
    options = {"num_replicas": share.replicas, "max_constructor_retry_count": 1}
    target = serve.RunTarget(_replicas(served, share, keeps_jobs, **options), name, None)
    (replicas,) = serve.run_many([target], wait_for_applications_running=False)
    _wait_for_replicas(name, share)
    return replicas


def _wait_for_replicas(name: str, share: Share) -> None:
    """For all of them, unless some are far behind the first, as when the cluster is full."""
    wanted, deadline, wait = share.replicas, math.inf, FirstReplicaWait(share)
    while True:
        status = serve.status().applications[name].deployments[Replica.__name__]
        if status.status == "DEPLOY_FAILED":
            cause = re.findall(r"^[\w.]*Error: (.+)$", status.message, re.MULTILINE)  # a traceback
            raise PacelineError(f"a replica could not start: {(cause or [status.message])[-1]}")
        running = sum(n for state, n in status.replica_states.items() if state == "RUNNING")
        if running >= wanted:
            return
        if time.monotonic() > deadline:
            _log.warning("Only %d of the %d are running; the rest join later.", running, wanted)
            return
        if running:
            deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
        else:
            wait.warn_once_if_long()
        time.sleep(_POLL_SECONDS)


def _withdraw(name: str) -> None:
    """Leave the cluster as it was found. A Serve with no proxy would be of no use to others."""
    # The cluster may have gone first. And Ray prints the end of Serve's controller as a failure.
    with suppress(RayError, RayServeException), redirect_stdout(None):
        serve.delete(name)
        status = serve.status()
        if not (status.applications or status.proxies):
            serve.shutdown()  # type: ignore[no-untyped-call]


class _FrontServer(DrainingServer):
    def __init__(self, front: Front, settings: Settings) -> None:
        queues = (settings.max_concurrent_requests or 1) * (settings.replicas or 1)
        # The limit on connections follows from this. Ray has raised the one on open files.
        super().__init__(front, replace(settings, max_concurrent_requests=queues), front, front)
        self._front = front

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._front.close()
