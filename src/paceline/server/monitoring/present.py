"""For the page: which launch this is, its models, and where one of them stands just now."""

import secrets

from fastapi import APIRouter, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.server.http.responses import json_response
from paceline.telemetry.reasons import why_still_queued


def present_routes(engines: Engines) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    launch = secrets.token_hex(8)  # a restart may be over between two polls

    @router.get("/ui/server")
    async def server() -> Response:
        trouble = engines.trouble()
        return json_response(
            {
                "launch": launch,
                "trouble": trouble and f"The server is not serving: {trouble}.",
                "models": [
                    {"id": each.name, "task": each.model.task, "loaded": each.is_loaded}
                    for each in engines
                ],
            }
        )

    return router


def present_load(engine: Engine) -> dict[str, object]:
    """This goes with the run, so that the page's tiles and its steps are of one moment."""
    load, history = engine.stats.load, engine.history
    # Those that came during the step in progress have yet to reach the scheduler.
    waiting = load.waiting + max(0, engine.open_requests - load.requests)
    why = why_still_queued(history.latest_step, history.settings, engine.is_loaded)
    return {
        "running": load.running,
        "kv_tokens": load.kv_tokens,
        "waiting": waiting,
        "why": why if waiting else "nobody is waiting",
    }
