"""The OpenAI routes."""

import time
from functools import partial

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.outputs import Completion
from paceline.protocols.decisions.listing import ListedModel, model_cards
from paceline.protocols.openai import shapes
from paceline.protocols.openai.endpoints import CHAT, COMPLETIONS, served_name, translate
from paceline.protocols.openai.replies import OpenAIReply
from paceline.protocols.openai.requests import ChatRequest, CompletionRequest
from paceline.protocols.wire import read_object
from paceline.records import Timing
from paceline.server.flow import Exchange, Flow
from paceline.server.http.responses import json_response, server_timing
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented


class Models(shapes.ModelList):
    models: list[ListedModel]  # where the clients of the decision route look


class OpenAIRoutes:
    def __init__(self, engine: Engine, relay: Relay) -> None:
        self._engine = engine
        self._flow = Flow(engine, relay)
        self._started = int(time.time())

    def router(self) -> APIRouter:
        chat = documented(shapes.ChatCompletion, ChatRequest, shapes.ChatCompletionChunk)
        text = documented(shapes.TextCompletion, CompletionRequest, shapes.TextCompletionChunk)
        router = APIRouter()
        router.post(CHAT, **chat)(self.chat_completions)
        router.post(COMPLETIONS, **text)(self.completions)
        router.get("/v1/models", **documented(Models))(self.models)
        router.get("/v1/models/{name:path}", **documented(shapes.ModelCard))(self.model)
        return router

    async def chat_completions(self, request: Request) -> Response:
        """Answer a conversation, in the model's own chat template."""
        return await self._flow.serve(request, partial(self._exchange, CHAT), chat=True)

    async def completions(self, request: Request) -> Response:
        """Continue a text or a list of token ids, or several of them."""
        return await self._flow.serve(request, partial(self._exchange, COMPLETIONS))

    async def models(self) -> Response:
        """List the one model that is served."""
        card = self._card(None)
        listed = model_cards(card["id"], self._started)
        return json_response(Models(object="list", data=[card], models=listed))

    async def model(self, name: str) -> Response:
        """Describe the model that a request with this name would get."""
        return json_response(self._card(name))

    def _exchange(self, path: str, body: bytes, received: float) -> Exchange:
        reply = translate(path, read_object(body), self._engine, received)
        headers = {"X-Request-Id": reply.id}
        return Exchange(reply.submission, partial(_whole, reply), reply.event, headers)

    def _card(self, asked_for: str | None) -> shapes.ModelCard:
        return {
            "id": served_name(self._engine, asked_for),
            "object": "model",
            "created": self._started,
            "owned_by": "paceline",
            "root": self._engine.model.name,
            "max_model_len": self._engine.max_model_len,
        }


def _whole(reply: OpenAIReply, completion: Completion) -> Response:
    document = reply.whole(completion)
    headers = {"X-Request-Id": reply.id, **server_timing(Timing(**document["timing"]))}
    return json_response(document, headers=headers)
