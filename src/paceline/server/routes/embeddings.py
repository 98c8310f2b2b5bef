"""The routes for embeddings and reranking."""

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.protocols.embeddings import shapes
from paceline.protocols.embeddings.replies import EmbeddingReply, RerankReply
from paceline.protocols.embeddings.requests import (
    EMBEDDINGS,
    RERANK,
    RERANK_V2,
    EmbeddingRequest,
    RerankRequest,
)
from paceline.protocols.wire import read_object
from paceline.server.flow import Exchange, Flow, unstreamed_exchange_of
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented


def embedding_routes(engines: Engines, relay: Relay) -> APIRouter:
    router, flow = APIRouter(), Flow(engines, relay)

    @router.post(EMBEDDINGS, **documented(shapes.EmbeddingList, EmbeddingRequest))
    async def embeddings(request: Request) -> Response:
        """Turn each text into a vector."""
        return await flow.serve(request, _embedding, task="embed")

    @router.post(RERANK_V2, **documented(shapes.Ranking, RerankRequest))
    @router.post(RERANK, **documented(shapes.Ranking, RerankRequest))
    async def rerank(request: Request) -> Response:
        """Put documents in order of how well they answer a query."""
        return await flow.serve(request, _reranking, task="rerank")

    return router


def _embedding(engine: Engine, body: bytes, received: float) -> Exchange:
    return unstreamed_exchange_of(EmbeddingReply(read_object(body), engine, received))


def _reranking(engine: Engine, body: bytes, received: float) -> Exchange:
    return unstreamed_exchange_of(RerankReply(read_object(body), engine, received))
