"""The routes between text and token ids. They use no seat, so they answer under any load."""

from typing import Any

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.protocols import tokens
from paceline.protocols.openai import errors as openai_errors
from paceline.protocols.wire import to_json, to_json_in_slices
from paceline.server.flow import Flow
from paceline.server.http.failures import use_shape
from paceline.server.http.responses import json_response
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented


def token_routes(engines: Engines, relay: Relay) -> APIRouter:
    router, flow = APIRouter(), Flow(engines, relay)
    either = list[tokens.TokenSpan] | tokens.TokenCount

    @router.post("/tokenize", **documented(either, tokens.TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The tokens that the model would get for a text or a conversation."""

        def answer(engine: Engine, given: dict[str, Any]) -> str:
            if "inputs" in given:
                return to_json_in_slices(tokens.token_spans(given, engine), depth=1)
            use_shape(request.scope, openai_errors)
            return to_json(tokens.token_count(given, engine))

        return await flow.serve_text(request, answer, task=None)

    @router.post("/detokenize", **documented(tokens.Detokenized, tokens.DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of some token ids, with control tokens spelled out."""
        return await flow.serve_text(
            request, lambda engine, given: to_json(tokens.detokenize(given, engine)), task=None
        )

    @router.get("/tokenizer_info", **documented(tokens.TokenizerInfo))
    async def tokenizer_info(model: str | None = None) -> Response:
        """The chat template and the named tokens."""
        return json_response(tokens.tokenizer_info(engines.choose(model, task=None)))

    return router
