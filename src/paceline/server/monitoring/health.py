"""`GET /health`: whether requests are served, and by exactly which model."""

from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.engine.engine import Engine
from paceline.errors import Unavailable
from paceline.server.http.failures import error_response
from paceline.server.http.responses import json_response
from paceline.server.routes.reference import documented


class Runtime(TypedDict):
    runtime: str
    version: str
    device: str


class Health(TypedDict):
    status: Literal["ready"]
    model: str
    model_files: dict[str, str]
    fingerprint: str
    engine: Runtime


def health_routes(engine: Engine) -> APIRouter:
    router = APIRouter()
    report = Health(
        status="ready",
        model=engine.settings.served_model_name or engine.model.name,
        model_files=engine.model.identity.file_hashes,
        fingerprint=engine.model.identity.fingerprint,
        engine=Runtime(runtime="paceline", version=version("paceline"), device=engine.device),
    )

    @router.get("/health", **documented(Health))
    async def health(request: Request) -> Response:
        """200 if requests are being served, however busy the server is; otherwise 503."""
        if trouble := engine.trouble():
            return error_response(request.scope, Unavailable(trouble))
        return json_response(report)

    return router
