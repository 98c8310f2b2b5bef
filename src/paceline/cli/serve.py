"""`paceline serve`."""

import logging
from dataclasses import replace
from typing import Annotated

import typer

from paceline.cli.options import with_settings
from paceline.engine import DEFAULT_MODEL, DEFAULT_QUEUE_LIMIT
from paceline.server.sockets import listen
from paceline.settings import Settings


@with_settings()
def serve(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face id, or a folder.")
    ] = DEFAULT_MODEL,
    *,
    settings: Settings,
) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    logging.basicConfig(format="%(message)s")
    log = logging.getLogger("paceline")
    log.setLevel(logging.INFO)
    queue_limit = settings.max_concurrent_requests or DEFAULT_QUEUE_LIMIT

    with listen(settings.host, settings.port) as listener:
        from paceline.engine.launch import launch, summary

        engine = launch(model, replace(settings, max_concurrent_requests=queue_limit))
        try:
            from paceline.server.process import serve_forever

            for line in summary(engine):
                log.info("%s", line)
            serve_forever(engine, listener)
        finally:
            engine.close()
