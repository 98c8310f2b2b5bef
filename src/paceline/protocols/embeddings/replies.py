"""From a request's body to its reply-to-be. The server and batch jobs both start here."""

import base64
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.engine.engine import Engine
from paceline.engine.outputs import Completion
from paceline.protocols.embeddings import shapes
from paceline.protocols.embeddings.requests import EmbeddingRequest, RerankRequest, is_one_input
from paceline.protocols.openai.endpoints import served_name
from paceline.protocols.openai.replies import timing_object


class EmbeddingReply:
    def __init__(self, given: Mapping[str, Any], engine: Engine, received: float) -> None:
        """Checks and tokenises the request, or raises `InvalidRequest`."""
        request = EmbeddingRequest.parse(given)
        inputs: Any = [request.input] if is_one_input(request.input) else request.input
        self._model = served_name(engine, request.model)
        self._in_base64 = request.encoding_format == "base64"
        self.submission = engine.texts.embedding(
            inputs,
            f"embd-{secrets.token_hex(12)}",
            received,
            prompt_name=request.chosen_prompt,
            dimensions=request.dimensions,
            truncate=request.truncate,
            background=request.background,
            scope=request.scope,
        )

    def whole(self, completion: Completion) -> shapes.EmbeddingList:
        vectors = (
            base64.b64encode(vector.astype("<f4")).decode() if self._in_base64 else vector.tolist()
            for vector in completion.vectors
        )
        return {
            "id": self.submission.id,
            "object": "list",
            "model": self._model,
            "data": [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(vectors)
            ],
            "usage": _usage(completion),
            "timing": timing_object(completion.timing, self.submission.received),
        }


class RerankReply:
    def __init__(self, given: Mapping[str, Any], engine: Engine, received: float) -> None:
        """Checks and tokenises the request, or raises `InvalidRequest`."""
        request = RerankRequest.parse(given)
        texts = request.texts()
        self._model = served_name(engine, request.model)
        self._relevance = engine.texts.relevance
        self._top_n = request.top_n
        self._returned_texts = texts if request.return_documents else None
        self.submission = engine.texts.reranking(
            request.query,
            texts,
            f"rerank-{secrets.token_hex(12)}",
            received,
            truncate=request.truncate,
            max_document_tokens=request.max_tokens_per_doc,
            background=request.background,
            scope=request.scope,
        )

    def whole(self, completion: Completion) -> shapes.Ranking:
        results = ranked(self._relevance(completion.scores))[: self._top_n]
        if self._returned_texts:
            for result in results:
                result["document"] = {"text": self._returned_texts[result["index"]]}
        return {
            "id": self.submission.id,
            "model": self._model,
            "results": results,
            "usage": _usage(completion),
            "timing": timing_object(completion.timing, self.submission.received),
        }


def ranked(scores: Sequence[float]) -> list[shapes.RankedDocument]:
    """Best first. Equal ones keep the order in which they came."""
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    return [{"index": index, "relevance_score": scores[index]} for index in order]


def _usage(completion: Completion) -> shapes.InputUsage:
    return {"prompt_tokens": completion.prompt_tokens, "total_tokens": completion.prompt_tokens}
