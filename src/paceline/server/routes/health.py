"""`GET /health`: whether requests are served, and by exactly which model."""

import asyncio
import logging
import threading
from importlib.metadata import version
from typing import Literal, NotRequired

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.engine.engine import Engine
from paceline.errors import PacelineError, Unavailable
from paceline.protocols.decisions.listing import file_hashes, fingerprint
from paceline.server.http.failures import error_response
from paceline.server.http.responses import json_response
from paceline.server.routes.reference import documented

_FIRST_WAIT_SECONDS = 0.25

_log = logging.getLogger(__name__)


class Runtime(TypedDict):
    runtime: str
    version: str
    device: str


class Health(TypedDict):
    status: Literal["ready"]
    model: str
    model_files: NotRequired[dict[str, str]]
    fingerprint: NotRequired[str]
    engine: Runtime


class HealthRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._report = Health(
            status="ready",
            model=engine.settings.served_model_name or engine.model.name,
            engine=Runtime(runtime="paceline", version=version("paceline"), device=engine.device),
        )
        self._hashing: threading.Thread | None = None

    def router(self) -> APIRouter:
        router = APIRouter()
        router.get("/health", **documented(Health))(self.health)
        router.head("/health", include_in_schema=False)(self.health)
        return router

    async def health(self, request: Request) -> Response:
        """200 if requests are being served, however busy the server is; otherwise 503."""
        if trouble := self._engine.trouble():
            return error_response(request.scope, Unavailable(trouble))
        if self._hashing is None:
            # Gigabytes take seconds to hash, and neither the launch nor a probe waits for that.
            self._hashing = threading.Thread(target=self._hash, name="paceline-hash", daemon=True)
            self._hashing.start()
            await asyncio.to_thread(self._hashing.join, _FIRST_WAIT_SECONDS)
        return json_response(self._report)

    def _hash(self) -> None:
        try:
            hashes = file_hashes(self._engine.model.folder)
        except (OSError, PacelineError) as error:
            _log.warning("/health will list no model files: %s", error)
        else:
            self._report = self._report | {
                "model_files": hashes,
                "fingerprint": fingerprint(hashes),
            }
