"""The routes of OpenAI's Responses API."""

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.protocols.responses import shapes
from paceline.protocols.responses.endpoints import count_tokens, translate
from paceline.protocols.responses.requests import RESPONSES, ResponsesRequest
from paceline.protocols.responses.store import OwnResponses, ResponseStore
from paceline.protocols.wire import read_object, to_json
from paceline.server.flow import Exchange, Flow, exchange_of, is_long
from paceline.server.http.access import given_keys
from paceline.server.http.responses import json_response
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented


def response_routes(engines: Engines, relay: Relay, replica: str) -> APIRouter:
    router, flow, store = APIRouter(), Flow(engines, relay), ResponseStore(replica)

    def own(request: Request) -> OwnResponses:
        """A server with no key of its own takes any, and still keeps each one's responses apart."""
        keys = [engines.settings.api_key or "", *given_keys(request.scope)]
        return OwnResponses(store, next(filter(None, keys), ""))

    @router.post(
        RESPONSES, **documented(shapes.ResponseObject, ResponsesRequest, shapes.ResponseEvent)
    )
    async def create_response(request: Request) -> Response:
        """Answer a conversation of items."""

        def exchange(engine: Engine, body: bytes, received: float) -> Exchange:
            reply = translate(read_object(body), engine, received, own(request))
            return exchange_of(reply, reply.keep_alive)

        return await flow.serve(request, exchange, chat=True, is_long=_is_or_recalls_much)

    @router.post(
        f"{RESPONSES}/input_tokens", **documented(shapes.ResponseInputTokens, ResponsesRequest)
    )
    async def count_input_tokens(request: Request) -> Response:
        """How many tokens a request's prompt would have."""
        return await flow.serve_text(
            request,
            lambda engine, given: to_json(count_tokens(given, engine, own(request))),
            _is_or_recalls_much,
        )

    @router.get(RESPONSES + "/{response_id}", **documented(shapes.ResponseObject))
    async def read_response(request: Request, response_id: str) -> Response:
        """A recent response."""
        return Response(own(request).response(response_id), media_type="application/json")

    @router.delete(RESPONSES + "/{response_id}", **documented(shapes.ResponseDeleted))
    async def delete_response(request: Request, response_id: str) -> Response:
        """Forget a response. Later ones keep their own copies of the conversation."""
        own(request).delete(response_id)
        return json_response(
            shapes.ResponseDeleted(id=response_id, object="response", deleted=True)
        )

    return router


def _is_or_recalls_much(body: bytes) -> bool:
    """A short body can name a long conversation."""
    return is_long(body) or b'"previous_response_id"' in body or b'"id"' in body
