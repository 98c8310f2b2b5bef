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


class HealthRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._report = Health(
            status="ready",
            model=engine.settings.served_model_name or engine.model.name,
            model_files=engine.model.identity.file_hashes,
            fingerprint=engine.model.identity.fingerprint,
            engine=Runtime(runtime="paceline", version=version("paceline"), device=engine.device),
        )

    def router(self) -> APIRouter:
        router = APIRouter()
        router.get("/health", **documented(Health))(self.health)
        router.head("/health", include_in_schema=False)(self.health)
        return router

    async def health(self, request: Request) -> Response:
        """200 if requests are being served, however busy the server is; otherwise 503."""
        if trouble := self._engine.trouble():
            return error_response(request.scope, Unavailable(trouble))
        return json_response(self._report)
