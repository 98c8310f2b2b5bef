"""`paceline serve`."""

import io
import logging
import signal
import socket
import sys
from typing import Annotated

import typer

from paceline.cli.options import Value, option, with_settings
from paceline.engine import DEFAULT_MODEL
from paceline.errors import PacelineError
from paceline.machine import share_heaps
from paceline.server.http.logs import server_log
from paceline.server.http.sockets import listen
from paceline.settings import Settings

_MODEL_HELP = f"A Hugging Face id, a folder or a GGUF file. Default {DEFAULT_MODEL}."

_log = logging.getLogger(__name__)


@with_settings()
def serve(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=_MODEL_HELP)] = None,
    model_id: Annotated[Value, option("MODEL", "TGI's way to give MODEL.", "--model-id")] = None,
    *,
    settings: Settings,
) -> None:
    """Serve a model over HTTP, with OpenAI's, TGI's and jev's APIs."""
    if len({model, model_id} - {None}) > 1:
        raise PacelineError(f"MODEL is {model} but --model-id is {model_id}; give only one")
    chosen = next(name for name in (model, model_id, DEFAULT_MODEL) if name is not None)
    settings = settings.for_server()
    run = _with_replicas if settings.uses_ray else _in_this_process
    with (
        server_log(settings.log_format == "json"),
        listen(settings.host, settings.port) as listener,
    ):
        run(chosen, settings, listener)


def _in_this_process(model: str, settings: Settings, listener: socket.socket) -> None:
    from paceline.engine.launch import launch, summary

    share_heaps()
    engine = launch(model, settings)
    try:
        engine.model.tokenizer.template.start()
        from paceline.server.process import serve_forever

        for line in summary(engine):
            _log.info("%s", line)
        serve_forever(engine, listener)
    finally:
        engine.close()


def _with_replicas(model: str, settings: Settings, listener: socket.socket) -> None:
    from paceline.cluster.ray.session import ray_session
    from paceline.cluster.ray.shares import prepare_locally

    # Ray prints the replicas' lines. Unbuffered, one of ours could come between one and its end.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    if not settings.ray_address:
        settings = prepare_locally(model, settings)  # a wrong name then costs no wait for Ray
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Ray is stopped with us

    def free_the_cluster() -> None:
        from paceline.cluster.serving import clear_leftovers

        clear_leftovers(listener)

    with ray_session(settings, log_to_driver=True, on_joining=free_the_cluster) as share:
        from paceline.cluster.serving import serve_replicas

        serve_replicas(model, share, listener)
