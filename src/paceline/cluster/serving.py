"""The two ways to run replicas on Ray Serve: `paceline serve --replicas`, and a config file."""

import logging
import re
import signal
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import LoggingConfig
from starlette.types import ASGIApp

from paceline.cluster.front import Front
from paceline.cluster.replica import Replica
from paceline.cluster.router import AffinityRouter
from paceline.cluster.shares import Share
from paceline.engine import DEFAULT_MODEL, DEFAULT_QUEUE_LIMIT
from paceline.errors import PacelineError
from paceline.machine import granted_cpus
from paceline.server.logs import server_log
from paceline.server.process import DRAIN_SECONDS, DrainingServer
from paceline.server.request_log import RequestLog
from paceline.settings import Settings

# Ray would pass on five requests at once, and queue the rest where the scheduler cannot see them.
_NO_CAP = 1_000_000
_LAST_LINES_SECONDS = 0.3  # Ray looks for replicas' new log lines ten times a second
_ONLY_ERRORS = LoggingConfig(log_level="ERROR", enable_access_log=False)
_SET_BY_THE_FILE = {
    "replicas": "num_replicas or autoscaling_config",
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
    model = str(given.pop("model", DEFAULT_MODEL))
    settings = Settings.from_env(**given)
    settings = replace(
        settings,
        device="cuda" if settings.device == "cuda" else "cpu",
        threads=settings.threads or 1,
        max_concurrent_requests=settings.max_concurrent_requests or DEFAULT_QUEUE_LIMIT,
    )
    share = Share(1, settings, per_machine=max(granted_cpus() // (settings.threads or 1), 1))
    front = serve.deployment(
        serve.ingress()(_Ingress),
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_NO_CAP,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=_ONLY_ERRORS,
    )
    return front.bind(_replicas(model, share, keeps_jobs=False), settings)


class _Ingress:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        self._logging = server_log(settings.log_format == "json")
        self._logging.__enter__()  # for as long as the process lives
        self._app = RequestLog(Front(replicas, settings, keeps_jobs=False), settings.request_log)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


def _replicas(model: str, share: Share, keeps_jobs: bool, **options: Any) -> serve.Application:
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        max_ongoing_requests=_NO_CAP,
        request_router_config=RequestRouterConfig(request_router_class=AffinityRouter),
        health_check_period_s=2,  # which is also how soon a dead one is replaced
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=_ONLY_ERRORS,
        **options,
    )
    return deployment.bind(model, share, keeps_jobs)


def serve_replicas(model: str, share: Share, listener: socket.socket) -> None:
    """Serve until a signal comes, as the driver of a Ray session.

    The front runs here and not behind Ray's proxy, which saves a hop and keeps our own limits on
    connections, and our drain.
    """
    settings = share.settings
    is_local = not settings.ray_address
    # No other server can have this name now, and a later one replaces what a killed one left.
    name = f"paceline-{socket.gethostname()}-{listener.getsockname()[1]}"
    try:
        replicas = _deploy(name, model, share, keeps_jobs=is_local)
        _log.info("%d replica%s of this:", share.replicas, "s" * (share.replicas > 1))
        for line in replicas.options(method_name="summary").remote().result():  # type: ignore[union-attr]
            _log.info("%s", line)
        _FrontServer(Front(replicas, settings, keeps_jobs=is_local), settings).run([listener])
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        time.sleep(_LAST_LINES_SECONDS)
        if not is_local:  # a Ray of our own is about to go, with all that is on it
            _withdraw(name)


def _deploy(name: str, model: str, share: Share, keeps_jobs: bool) -> DeploymentHandle[Any]:
    logging.getLogger("ray.serve").disabled = True
    silent = LoggingConfig(log_level="CRITICAL", enable_access_log=False)
    # The controller would warn the user about a call that it makes itself.
    quiet = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore::DeprecationWarning"}}}
    serve.start(proxy_location="Disabled", logging_config=silent, controller_options=quiet)
    options = {"num_replicas": share.replicas, "max_constructor_retry_count": 1}
    try:
        return serve.run(
            _replicas(model, share, keeps_jobs, **options), name=name, route_prefix=None
        )
    except RuntimeError:
        told = serve.status().applications[name].deployments[Replica.__name__].message
        cause = re.findall(r"^[\w.]*Error: (.+)$", told, re.MULTILINE)[-1:]  # of its traceback
        raise PacelineError(f"a replica could not start: {''.join(cause) or told}") from None


def _withdraw(name: str) -> None:
    """Leave the cluster as it was found. A Serve with no proxy would be of no use to others."""
    with suppress(RayError, RayServeException):  # the cluster may have gone first
        serve.delete(name)
        status = serve.status()
        if not (status.applications or status.proxies):
            serve.shutdown()


class _FrontServer(DrainingServer):
    def __init__(self, front: Front, settings: Settings) -> None:
        super().__init__(front, settings, front, front)
        self._front = front

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._front.close()
