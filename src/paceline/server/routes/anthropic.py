"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.protocols.anthropic import shapes
from paceline.protocols.anthropic.replies import MessageReply, count_tokens
from paceline.protocols.anthropic.requests import COUNT_TOKENS, MESSAGES, MessagesRequest
from paceline.protocols.wire import read_object, to_json
from paceline.server.flow import Exchange, Flow, exchange_of
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented


def anthropic_routes(engines: Engines, relay: Relay) -> APIRouter:
    router, flow, error = APIRouter(), Flow(engines, relay), shapes.MessagesError

    def exchange(engine: Engine, body: bytes, received: float) -> Exchange:
        reply = MessageReply(read_object(body), engine, received)
        return exchange_of(reply, reply.keep_alive)

    @router.post(
        MESSAGES, **documented(shapes.Message, MessagesRequest, shapes.MessageEvent, error)
    )
    async def create_message(request: Request) -> Response:
        """Answer a conversation, or continue its last message if that is the assistant's."""
        return await flow.serve(request, exchange, chat=True)

    @router.post(COUNT_TOKENS, **documented(shapes.InputTokens, MessagesRequest, error=error))
    async def count_message_tokens(request: Request) -> Response:
        """How many tokens a request's prompt would have."""
        return await flow.serve_text(
            request, lambda engine, given: to_json(count_tokens(given, engine))
        )

    return router
