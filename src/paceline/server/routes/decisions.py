"""The decision route."""

import secrets
from functools import partial

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.protocols.decisions import Decision, DecisionRequest
from paceline.protocols.decisions.listing import without_alias
from paceline.protocols.decisions.shapes import DecisionError, DecisionReply
from paceline.server.flow import Exchange, Flow
from paceline.server.http.responses import timed_response
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented


def decision_routes(engines: Engines, relay: Relay) -> APIRouter:
    router, flow = APIRouter(), Flow(engines, relay, partial(without_alias, engines))

    @router.post("/v1/systemone", **documented(DecisionReply, DecisionRequest, error=DecisionError))
    async def decide(request: Request) -> Response:
        """Answer yes/no, choice and score questions about one text, with probabilities."""
        return await flow.serve(request, _exchange, chat=True)

    return router


def _exchange(engine: Engine, body: bytes, received: float) -> Exchange:
    request_id = f"decision-{secrets.token_hex(12)}"
    decision = Decision(DecisionRequest.parse(body), engine, request_id, received)
    headers = {"X-Request-Id": request_id, "X-TypeSafe-Request-Id": request_id}
    prior = decision.prior()
    return Exchange(
        decision.submission,
        lambda done: timed_response(decision.reply(done), headers),
        first=(prior, decision.take_prior) if prior else None,
    )
