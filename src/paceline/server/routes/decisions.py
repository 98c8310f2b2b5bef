"""The decision route."""

import secrets
from functools import partial

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.outputs import Completion
from paceline.protocols.decisions import Decision, DecisionRequest
from paceline.protocols.decisions.shapes import DecisionError, DecisionReply
from paceline.records import Timing
from paceline.server.flow import Exchange, Flow
from paceline.server.http.responses import json_response, server_timing
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented


class DecisionRoutes:
    def __init__(self, engine: Engine, relay: Relay) -> None:
        self._engine = engine
        self._flow = Flow(engine, relay)

    def router(self) -> APIRouter:
        router = APIRouter()
        shapes = documented(DecisionReply, DecisionRequest, error=DecisionError)
        router.post("/v1/systemone", **shapes)(self.decide)
        return router

    async def decide(self, request: Request) -> Response:
        """Answer yes/no, choice and score questions about one text, with probabilities."""
        return await self._flow.serve(request, self._exchange, chat=True)

    def _exchange(self, body: bytes, received: float) -> Exchange:
        request_id = f"decision-{secrets.token_hex(12)}"
        decision = Decision(DecisionRequest.parse(body), self._engine, request_id, received)
        return Exchange(decision.submission, partial(_whole, decision))


def _whole(decision: Decision, completion: Completion) -> Response:
    reply = decision.reply(completion)
    ids = dict.fromkeys(("X-Request-Id", "X-TypeSafe-Request-Id"), decision.submission.id)
    return json_response(reply, headers={**ids, **server_timing(Timing(**reply["timing"]))})
