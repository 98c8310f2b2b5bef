"""The application: its routes, and what each kind of error becomes."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from paceline.engine.engines import Engines
from paceline.errors import PacelineError
from paceline.server.http.access import guard
from paceline.server.http.failures import error_response, refusal
from paceline.server.http.request_log import noted_model
from paceline.server.monitoring.burst import burst_routes
from paceline.server.monitoring.health import health_routes
from paceline.server.monitoring.history import history_routes
from paceline.server.monitoring.metrics import Metrics
from paceline.server.monitoring.page import page_routes
from paceline.server.monitoring.present import present_routes
from paceline.server.relay import Relay
from paceline.server.routes.anthropic import anthropic_routes
from paceline.server.routes.batches import batch_routes
from paceline.server.routes.decisions import decision_routes
from paceline.server.routes.embeddings import embedding_routes
from paceline.server.routes.ollama import ollama_routes
from paceline.server.routes.openai import openai_routes
from paceline.server.routes.reference import describe_api
from paceline.server.routes.responses import response_routes
from paceline.server.routes.tgi import tgi_routes
from paceline.server.routes.tokenize import token_routes


def create_app(
    engines: Engines, relay: Relay, keeps_jobs: bool = True, replica: str = ""
) -> FastAPI:
    """Every route is a coroutine that never waits for a step, so each answers under any load."""
    app = FastAPIOffline(title="Paceline", version="1", redoc_url=None, static_url="/docs/static")
    app.openapi = partial(describe_api, app)  # type: ignore[method-assign]
    measures = Metrics(engines)
    for router in (
        openai_routes(engines, relay),
        response_routes(engines, relay, replica),
        anthropic_routes(engines, relay),
        embedding_routes(engines, relay),
        ollama_routes(engines, relay),
        decision_routes(engines, relay),
        batch_routes(engines) if keeps_jobs else APIRouter(),
        tgi_routes(engines, relay),
        token_routes(engines, relay),
        history_routes(engines),
        page_routes(live=True, needs_key=bool(engines.settings.api_key)),
        present_routes(engines),
        burst_routes(engines, relay, measures.count_refusal),
        health_routes(engines),
    ):
        app.include_router(router)
        app.include_router(_heads_of(router))
    guard(app, engines.settings)
    handle_errors(app, measures.count_refusal)

    @app.head("/metrics", include_in_schema=False)
    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Counters, gauges and histograms in Prometheus's text format."""
        return Response(measures.text(), media_type=Metrics.MEDIA_TYPE)

    return app


def _heads_of(router: APIRouter) -> APIRouter:
    """HTTP has HEAD wherever it has GET, and FastAPI does not. Uvicorn leaves out the body."""
    heads = APIRouter(include_in_schema=False)
    for route in router.routes:
        if isinstance(route, APIRoute) and "GET" in (route.methods or ()):
            heads.add_api_route(
                route.path, route.endpoint, methods=["HEAD"], dependencies=route.dependencies
            )
    return heads


def handle_errors(app: FastAPI, count_refusal: Callable[[int, str], None]) -> None:
    """`count_refusal` takes the status, and which of several models it concerned, if any."""

    @app.exception_handler(PacelineError)
    async def refused(request: Request, error: PacelineError) -> Response:
        response = error_response(request.scope, error)
        count_refusal(response.status_code, noted_model(request.scope))
        return response

    @app.exception_handler(HTTPException)
    async def refused_by_http(request: Request, error: HTTPException) -> Response:
        status, message = error.status_code, error.detail
        if status in (404, 405):
            message = f"there is no route {request.method} {request.url.path}; /docs lists them"
        else:
            count_refusal(status, noted_model(request.scope))
        return refusal(request.scope, status, message, error.headers)

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        """Starlette raises the error again afterwards, which puts its traceback in the log."""
        return refusal(request.scope, 500, "the server failed; its log has the cause")
