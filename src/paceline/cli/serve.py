"""`paceline serve`."""

import io
import logging
import os
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli.options import Value, Values, option, with_settings
from paceline.engine import DEFAULT_MODEL
from paceline.errors import PacelineError
from paceline.machine import share_heaps
from paceline.server.http.logs import server_log
from paceline.server.http.sockets import listen
from paceline.settings import CONFIG_VARIABLE, ServedModel, warn_of_unknown_variables

_MODEL_HELP = f"Hugging Face ids, folders or GGUF files. Default {DEFAULT_MODEL}."
_CONFIG_HELP = "TOML with these options' names, and a table for each model. Flags override it."

_log = logging.getLogger(__name__)


@with_settings()
def serve(
    models: Annotated[Values, typer.Argument(metavar="[MODEL]...", help=_MODEL_HELP)] = None,
    model_id: Annotated[Value, option("MODEL", "TGI's way to give MODEL.", "--model-id")] = None,
    config: Annotated[Value, option("FILE", _CONFIG_HELP)] = None,
    *,
    flags: dict[str, Any],
) -> None:
    """Serve one model or several over HTTP."""
    from paceline.cli.config_file import served_models

    if models and model_id is not None and models != [model_id]:
        raise PacelineError(
            f"MODEL is {' '.join(models)} but --model-id is {model_id}; give only one"
        )
    config = config or os.environ.get(CONFIG_VARIABLE, "").strip()
    named = models or ([] if model_id is None else [model_id])
    served = served_models(named, flags, Path(config).expanduser() if config else None)
    settings = served[0].settings
    run = _with_replicas if settings.uses_ray else _in_this_process
    with server_log(settings.log_format == "json"):
        warn_of_unknown_variables()
        with listen(settings.host, settings.port) as listener:
            run(served, listener)


def _in_this_process(served: list[ServedModel], listener: socket.socket) -> None:
    from paceline.engine.sharing.launch import launch_all

    share_heaps()
    engines, summary = launch_all(served)
    try:
        engines.usual.model.tokenizer.template.start()
        from paceline.server.process import serve_forever

        for line in summary:
            _log.info("%s", line)
        serve_forever(engines, listener)
    finally:
        engines.close()


def _with_replicas(served: list[ServedModel], listener: socket.socket) -> None:
    from paceline.cluster.ray.session import ray_session
    from paceline.cluster.ray.shares import prepare_locally
    from paceline.engine.sharing.launch import find_all

    # Ray prints the replicas' lines. Unbuffered, one of ours could come between one and its end.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    settings = served[0].settings
    if len(served) > 1 and settings.device == "auto":
        settings = replace(settings, device="cpu")
    if not settings.ray_address:  # a wrong name then costs no wait for Ray
        if len(served) > 1:
            find_all(served)
        else:
            settings = prepare_locally(*served[0])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Ray is stopped with us

    def free_the_cluster() -> None:
        from paceline.cluster.serving import clear_leftovers

        clear_leftovers(listener)

    with ray_session(settings, log_to_driver=True, on_joining=free_the_cluster) as share:
        from paceline.cluster.serving import serve_replicas

        serve_replicas(served, share, listener)
