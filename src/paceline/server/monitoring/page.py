"""The page's routes, for a model server and for `paceline view` alike. They are private."""

import asyncio
import json
from functools import cache

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from paceline.errors import Aborted
from paceline.protocols.wire import read_object
from paceline.server.http.body import read_body


def page_routes(*, live: bool, needs_key: bool = False, report: str = "null") -> APIRouter:
    """The page is open to all, so on a server with a key it must hold nothing but its own code."""
    router, one_at_a_time = APIRouter(include_in_schema=False), asyncio.Lock()

    @cache
    def document() -> bytes:
        from paceline.web.page import page  # kept out of the launch
        from paceline.web.what_if import controls

        served = json.dumps({"live": live, "needs_key": needs_key, "what_if": controls()})
        return page(f'{{"served": {served}, "report": {report}}}', chat=live).encode()

    # Addresses are relative, here and in the page, for a proxy that puts a path in front.
    @router.get("/")
    async def from_the_root() -> Response:
        return RedirectResponse("ui")

    @router.get("/ui/")
    async def from_the_folder() -> Response:
        return RedirectResponse("../ui")

    @router.get("/ui")
    async def the_page() -> Response:
        headers = {"Cache-Control": "no-cache", "X-Frame-Options": "DENY"}
        return HTMLResponse(document(), headers=headers)

    @router.post("/ui/what-if")
    async def what_if(request: Request) -> Response:
        from paceline.web.what_if import answer_in_subprocess, checked_question

        question = checked_question(read_object(await read_body(request)))
        async with one_at_a_time:
            if await request.is_disconnected():
                raise Aborted("the client closed the connection")
            run = await answer_in_subprocess(question)
        return Response(run, media_type="application/json")

    return router
