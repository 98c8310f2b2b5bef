"""The routes that look back: the recent past as a run file, and one request's story."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from fastapi import APIRouter, Response

from paceline.constraints import CountOrZero, Duration, checked_field
from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.protocols.openai.errors import error_reply
from paceline.records import Timing
from paceline.server.http.responses import json_response
from paceline.server.monitoring.present import present_load
from paceline.telemetry.findings import with_findings
from paceline.telemetry.history import MOST_REQUESTS, MOST_STEPS
from paceline.telemetry.story import story


def _setup(engine: Engine) -> dict[str, object]:
    """The options that change its speed, and which a simulation knows only as a step cost."""
    return {
        "device": engine.device,
        "quantization": engine.config.quantization,
        "threads": engine.config.threads,
        "draft_model": engine.settings.draft_model,
    }


def history_routes(engines: Engines) -> APIRouter:
    router = APIRouter()
    # One thread: however many ask, the sums stay off the event loop and take one core at most.
    worker = ThreadPoolExecutor(1, "paceline-history")

    @router.get("/run")
    async def run(
        last: str | None = None, steps: str | None = None, model: str | None = None
    ) -> Response:
        """The recent past as a run file, with no text.

        `last` keeps only what ended within a time such as 30s, and `steps` only so many steps.
        `model` chooses among several.
        """
        engine = engines.choose(model, task=None) if model and len(engines) > 1 else engines[0]
        history, name = engine.history, engine.name if len(engines) > 1 else engine.model.name
        seconds = None if last is None else checked_field("last", Duration, last)
        most = MOST_STEPS if steps is None else checked_field("steps", CountOrZero, steps)

        def write() -> Response:
            began = time.thread_time()
            present = present_load(engine)
            past = history.run(name, seconds, most)
            past = replace(past, measurement=past.about | {"engine": _setup(engine)})
            text = with_findings(past, present=present)
            # What this cost, by which the page paces its polling.
            cost = {"Server-Timing": f"cpu;dur={1000 * (time.thread_time() - began):.3f}"}
            return Response(text, headers=cost, media_type="application/json")

        return await asyncio.wrap_future(worker.submit(write))

    @router.get("/requests/{id:path}")
    async def request(id: str) -> Response:
        """Where a recent request's time went, by the id of its response."""

        def tell() -> Response:
            for engine in engines:
                if recalled := engine.history.recall(id):
                    break
            else:
                message = f"no request has this id among the last {MOST_REQUESTS:,} or fewer"
                return json_response(error_reply(404, message), 404)
            state = recalled.state
            return json_response(
                {
                    "model": engine.name,
                    "story": story(recalled, engine.is_loaded),
                    "request": vars(recalled.record),
                    "timing": asdict(state) if isinstance(state, Timing) else None,
                    "steps": [asdict(step) for step in recalled.steps],
                }
            )

        return await asyncio.wrap_future(worker.submit(tell))

    return router
