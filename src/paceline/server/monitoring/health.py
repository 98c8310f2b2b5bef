"""`GET /health`: whether requests are served, and by exactly which model."""

from importlib.metadata import version
from typing import Literal, NotRequired

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.errors import Unavailable
from paceline.server.http.failures import error_response
from paceline.server.http.responses import json_response
from paceline.server.routes.reference import documented


class Runtime(TypedDict):
    runtime: str
    version: str
    device: str


class ModelIdentity(TypedDict):
    model: str
    model_files: dict[str, str]
    fingerprint: str


class Health(ModelIdentity):
    status: Literal["ready"]
    engine: Runtime
    models: NotRequired[list[ModelIdentity]]  # if there are several


def health_routes(engines: Engines) -> APIRouter:
    router, usual = APIRouter(), engines.usual
    runtime = Runtime(runtime="paceline", version=version("paceline"), device=usual.device)
    several = {"models": list(map(_identity, engines))} if len(engines) > 1 else {}
    report = {"status": "ready", **_identity(usual), "engine": runtime, **several}

    @router.get("/health", **documented(Health))
    async def health(request: Request) -> Response:
        """200 if requests are being served, however busy the server is; otherwise 503."""
        if trouble := engines.trouble():
            return error_response(request.scope, Unavailable(trouble))
        return json_response(report)

    return router


def _identity(engine: Engine) -> ModelIdentity:
    files = engine.model.identity
    return {
        "model": engine.name,
        "model_files": files.file_hashes,
        "fingerprint": files.fingerprint,
    }
