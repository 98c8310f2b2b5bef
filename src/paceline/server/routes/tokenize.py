"""The routes between text and token ids. They use no seat, so they answer under any load."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.protocols import tokens
from paceline.protocols.openai import errors as openai_errors
from paceline.protocols.wire import read_object, to_json, to_json_in_slices
from paceline.server.flow import SHORT_BODY_BYTES, text_work
from paceline.server.http.body import read_body
from paceline.server.http.failures import use_shape
from paceline.server.http.responses import json_response
from paceline.server.routes.reference import documented


def token_routes(engine: Engine) -> APIRouter:
    router = APIRouter()
    either = list[tokens.TokenSpan] | tokens.TokenCount

    @router.post("/tokenize", **documented(either, tokens.TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The tokens that the model would get for a text or a conversation."""

        def answer(given: dict[str, Any]) -> str:
            if "inputs" in given:
                return to_json_in_slices(tokens.token_spans(given, engine), depth=1)
            use_shape(request.scope, openai_errors)
            return to_json(tokens.token_count(given, engine))

        return await _serve(request, answer)

    @router.post("/detokenize", **documented(tokens.Detokenized, tokens.DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of some token ids, with control tokens spelled out."""
        return await _serve(request, lambda given: to_json(tokens.detokenize(given, engine)))

    @router.get("/tokenizer_info", **documented(tokens.TokenizerInfo))
    async def tokenizer_info() -> Response:
        """The chat template and the named tokens."""
        return json_response(tokens.tokenizer_info(engine))

    return router


async def _serve(request: Request, answer: Callable[[dict[str, Any]], str]) -> Response:
    body = await read_body(request)
    long = len(body) > SHORT_BODY_BYTES
    text = await text_work(request, lambda: answer(read_object(body)), long, chat=True)
    return Response(text, media_type="application/json")
