"""The application: its routes, and what each kind of error becomes."""

from functools import partial
from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.engine.engine import Engine
from paceline.engine.outputs import Unavailable
from paceline.errors import PacelineError
from paceline.protocols.openai.errors import error_reply
from paceline.server.access import RequireKey
from paceline.server.metrics import Metrics
from paceline.server.openai import OpenAIRoutes, error_response
from paceline.server.reference import describe_api, documented
from paceline.server.relay import Relay
from paceline.server.responses import json_response


class Health(TypedDict):
    status: Literal["ready"]
    model: str


def create_app(engine: Engine, relay: Relay) -> FastAPI:
    """Every route is a coroutine that never waits for a step, so each answers under any load."""
    app = FastAPIOffline(title="Paceline", version="1", redoc_url=None, static_url="/docs/static")
    app.openapi = partial(describe_api, app)  # type: ignore[method-assign]
    app.include_router(OpenAIRoutes(engine, relay).router())
    if engine.settings.api_key:
        app.add_middleware(RequireKey, key=engine.settings.api_key)
    measures = Metrics(engine)
    _handle_errors(app, measures)

    @app.head("/health", include_in_schema=False)
    @app.get("/health", **documented(Health))
    async def health() -> Response:
        """200 if requests are being served, however busy the server is; otherwise 503."""
        if trouble := engine.trouble():
            return error_response(Unavailable(trouble))
        name = engine.settings.served_model_name or engine.model.name
        return json_response(Health(status="ready", model=name))

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Counters, gauges and histograms in Prometheus's text format."""
        return Response(measures.text(), media_type=Metrics.MEDIA_TYPE)

    return app


def _handle_errors(app: FastAPI, metrics: Metrics) -> None:
    @app.exception_handler(PacelineError)
    async def refused(request: Request, error: PacelineError) -> Response:
        response = error_response(error)
        metrics.count_refusal(response.status_code)
        return response

    @app.exception_handler(HTTPException)
    async def refused_by_http(request: Request, error: HTTPException) -> Response:
        status, message = error.status_code, error.detail
        if status in (404, 405):
            message = f"there is no route {request.method} {request.url.path}; /docs lists them"
        else:
            metrics.count_refusal(status)
        return json_response(error_reply(status, message), status, error.headers)

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        """Starlette raises the error again afterwards, which puts its traceback in the log."""
        return json_response(error_reply(500, "the server failed; its log has the cause"), 500)
