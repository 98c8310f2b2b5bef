"""The OpenAI routes."""

import time
from functools import partial

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.protocols.decisions.listing import ListedModel, model_cards
from paceline.protocols.openai import shapes
from paceline.protocols.openai.endpoints import translate
from paceline.protocols.openai.requests import CHAT, COMPLETIONS, ChatRequest, CompletionRequest
from paceline.protocols.wire import read_object
from paceline.server.flow import Exchange, Flow, exchange_of
from paceline.server.http.responses import json_response
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented


class Models(shapes.ModelList):
    models: list[ListedModel]  # where the clients of the decision route look


def openai_routes(engines: Engines, relay: Relay) -> APIRouter:
    router, flow, started = APIRouter(), Flow(engines, relay), int(time.time())
    chat = documented(shapes.ChatCompletion, ChatRequest, shapes.ChatCompletionChunk)
    text = documented(shapes.TextCompletion, CompletionRequest, shapes.TextCompletionChunk)

    @router.post(CHAT, **chat)
    async def chat_completions(request: Request) -> Response:
        """Answer a conversation, in the model's own chat template."""
        return await flow.serve(request, partial(_exchange, CHAT), chat=True)

    @router.post(COMPLETIONS, **text)
    async def completions(request: Request) -> Response:
        """Continue a text or a list of token ids, or several of them."""
        return await flow.serve(request, partial(_exchange, COMPLETIONS))

    @router.get("/v1/models", **documented(Models))
    async def models() -> Response:
        """List the models that are served."""
        cards = [_card(engine, started) for engine in engines]
        listed = model_cards(engines, started)
        return json_response(Models(object="list", data=cards, models=listed))

    @router.get("/v1/models/{name:path}", **documented(shapes.ModelCard))
    async def model(name: str) -> Response:
        """Describe the model that a request with this name would get."""
        return json_response(_card(engines.choose(name, task=None), started))

    return router


def _exchange(path: str, engine: Engine, body: bytes, received: float) -> Exchange:
    return exchange_of(translate(path, read_object(body), engine, received))


def _card(engine: Engine, started: int) -> shapes.ModelCard:
    return {
        "id": engine.name,
        "object": "model",
        "created": started,
        "owned_by": "paceline",
        "root": engine.model.name,
        "max_model_len": engine.max_model_len,
        "task": engine.model.task,
        "loaded": engine.is_loaded,
    }
