"""`paceline serve`."""

import logging
from dataclasses import replace
from typing import Annotated

import typer

from paceline.cli.options import with_settings
from paceline.engine import DEFAULT_MODEL, DEFAULT_QUEUE_LIMIT
from paceline.errors import PacelineError
from paceline.server.logs import server_log
from paceline.server.sockets import listen
from paceline.settings import Settings

_MODEL_HELP = f"A Hugging Face id, or a folder. Default {DEFAULT_MODEL}."


@with_settings()
def serve(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=_MODEL_HELP)] = None,
    model_id: Annotated[
        str | None, typer.Option("--model-id", metavar="MODEL", help="TGI's way to give MODEL.")
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Serve a model over HTTP, with OpenAI's, TGI's and jev's APIs."""
    if len({model, model_id} - {None}) > 1:
        raise PacelineError(f"MODEL is {model} but --model-id is {model_id}; give only one")
    chosen = next(name for name in (model, model_id, DEFAULT_MODEL) if name is not None)
    queue_limit = settings.max_concurrent_requests or DEFAULT_QUEUE_LIMIT

    with server_log(settings.log_format == "json"), listen(settings.host, settings.port) as socket:
        from paceline.engine.launch import launch, summary

        engine = launch(chosen, replace(settings, max_concurrent_requests=queue_limit))
        try:
            from paceline.server.process import serve_forever

            for line in summary(engine):
                logging.getLogger(__name__).info("%s", line)
            serve_forever(engine, socket)
        finally:
            engine.close()
