"""Ollama's routes."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.protocols.ollama import listing, shapes
from paceline.protocols.ollama.replies import ChatReply, EmbedReply, GenerateReply, timestamp
from paceline.protocols.ollama.requests import (
    MEDIA_TYPE,
    OllamaChatRequest,
    OllamaEmbeddingsRequest,
    OllamaEmbedRequest,
    OllamaGenerateRequest,
    ShowRequest,
)
from paceline.protocols.wire import read_object, to_json
from paceline.server.flow import Exchange, Flow, exchange_of, unstreamed_exchange_of
from paceline.server.http.failures import refusal
from paceline.server.http.responses import json_response
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented

_GET_AND_SERVE = "run `paceline models pull MODEL`, and name the model to `paceline serve`"
_INSTEAD = {
    "pull": f"a request never starts a download; {_GET_AND_SERVE}",
    "create": "there are no Modelfiles; send the system message and options with each request",
    "blobs/{digest}": "give the file to `paceline serve`",
    "copy": "`--served-model-name` gives a model another name",
    "delete": "run `paceline models rm MODEL`",
    "push": "Paceline uploads nothing",
}


def ollama_routes(engines: Engines, relay: Relay) -> APIRouter:
    router, flow, started = APIRouter(), Flow(engines, relay), timestamp()
    described = partial(documented, error=shapes.OllamaError, stream_type=MEDIA_TYPE)

    @router.post("/api/chat", **described(shapes.ChatLine, OllamaChatRequest, shapes.ChatLine))
    async def ollama_chat(request: Request) -> Response:
        """Answer a conversation, as a stream of JSON lines unless `stream` is false."""
        return await flow.serve(request, partial(_generation, ChatReply), chat=True)

    @router.post(
        "/api/generate",
        **described(shapes.GenerateLine, OllamaGenerateRequest, shapes.GenerateLine),
    )
    async def ollama_generate(request: Request) -> Response:
        """Answer one message, or with `raw` continue a text."""
        return await flow.serve(request, partial(_generation, GenerateReply), chat=True)

    @router.post("/api/embed", **described(shapes.Vectors, OllamaEmbedRequest))
    async def ollama_embed(request: Request) -> Response:
        """Turn each text into a vector."""
        return await flow.serve(request, partial(_embedding, OllamaEmbedRequest), task="embed")

    @router.post("/api/embeddings", **described(shapes.OneVector, OllamaEmbeddingsRequest))
    async def ollama_embeddings(request: Request) -> Response:
        """Turn one text into a vector."""
        return await flow.serve(request, partial(_embedding, OllamaEmbeddingsRequest), task="embed")

    @router.get("/api/tags", **described(shapes.Tags))
    async def ollama_tags() -> Response:
        """List the models that are served."""
        return json_response(listing.tags(engines, started))

    @router.get("/api/ps", **described(shapes.LoadedTags))
    async def ollama_ps() -> Response:
        """List the models that are in memory."""
        return json_response(listing.loaded(engines))

    @router.post("/api/show", **described(shapes.ShownModel, ShowRequest))
    async def ollama_show(request: Request) -> Response:
        """Describe a model."""

        def show(_: Engine, given: dict[str, Any]) -> str:
            asked = ShowRequest.validated(given, also_known=["verbose"])
            return to_json(listing.show(engines.choose(asked.model or asked.name, None), started))

        return await flow.serve_text(request, show, task=None)

    @router.get("/api/version", **described(shapes.Version))
    async def ollama_version() -> Response:
        """The version of Ollama whose clients can use this server, and Paceline's own."""
        return json_response(listing.version())

    for name, instead in _INSTEAD.items():
        methods = ["DELETE" if name == "delete" else "POST"]
        refuse = partial(_refuse, f"/api/{name.partition('/')[0]} is not supported: {instead}")
        router.add_route(f"/api/{name}", refuse, methods, name, include_in_schema=False)
    return router


async def _refuse(message: str, request: Request) -> Response:
    return refusal(request.scope, 501, message)


def _generation(
    kind: type[ChatReply | GenerateReply], engine: Engine, body: bytes, received: float
) -> Exchange:
    reply = kind(read_object(body), engine, received)
    exchange = exchange_of(reply, reply.keep_alive)
    exchange.stream_headers = {**exchange.stream_headers, "Content-Type": MEDIA_TYPE}
    return exchange


def _embedding(
    kind: type[OllamaEmbedRequest | OllamaEmbeddingsRequest],
    engine: Engine,
    body: bytes,
    received: float,
) -> Exchange:
    return unstreamed_exchange_of(EmbedReply(kind.parse(read_object(body)), engine, received))
