"""Serves the page with no model, for `paceline view`."""

import contextlib
import socket

import uvicorn
from fastapi import FastAPI

from paceline.errors import PacelineError
from paceline.server.http.access import guard
from paceline.server.http.failures import error_response
from paceline.server.monitoring.page import page_routes
from paceline.settings import Settings


def serve_page(report: str, listener: socket.socket) -> None:
    """Serve until Ctrl-C."""
    app = FastAPI(openapi_url=None)
    app.include_router(page_routes(live=False, report=report))
    app.exception_handler(PacelineError)(
        lambda request, error: error_response(request.scope, error)
    )
    guard(app, Settings())
    config = uvicorn.Config(app, ws="none", lifespan="off", log_level="warning")
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
