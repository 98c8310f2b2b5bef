"""The OpenAI routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.outputs import Completion
from paceline.engine.submission import Submission
from paceline.errors import PacelineError
from paceline.protocols.openai import shapes
from paceline.protocols.openai.errors import UnknownModel, describe
from paceline.protocols.openai.replies import ChatReply, CompletionReply, Reply
from paceline.protocols.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from paceline.records import Timing
from paceline.server.body import read_body
from paceline.server.reference import documented
from paceline.server.relay import Relay
from paceline.server.responses import EventStream, json_response, server_timing, wait_for_ending

# Work up to these sizes takes about a millisecond, so it is done on the event loop.
_SHORT_BODY_BYTES = 2048
_FEW_LOGPROBS = 256

_Result = TypeVar("_Result")


def error_response(error: PacelineError) -> Response:
    status, body = describe(error)
    return json_response(body, status, {"Retry-After": "1"} if status in (429, 503) else None)


class OpenAIRoutes:
    def __init__(self, engine: Engine, relay: Relay) -> None:
        self._engine = engine
        self._relay = relay
        self._name = engine.settings.served_model_name or engine.model.name
        self._started = int(time.time())
        # One thread, so that a burst of long prompts takes at most one core from the batch.
        self._worker = ThreadPoolExecutor(1, "paceline-text")

    def router(self) -> APIRouter:
        chat = documented(shapes.ChatCompletion, ChatRequest, shapes.ChatCompletionChunk)
        text = documented(shapes.TextCompletion, CompletionRequest, shapes.TextCompletionChunk)
        router = APIRouter(prefix="/v1")
        router.post("/chat/completions", **chat)(self.chat_completions)
        router.post("/completions", **text)(self.completions)
        router.get("/models", **documented(shapes.ModelList))(self.models)
        router.get("/models/{name:path}", **documented(shapes.ModelCard))(self.model)
        return router

    async def chat_completions(self, request: Request) -> Response:
        """Answer a conversation, in the model's own chat template."""
        return await self._generate(request, ChatRequest, ChatReply)

    async def completions(self, request: Request) -> Response:
        """Continue a text or a list of token ids."""
        return await self._generate(request, CompletionRequest, CompletionReply)

    async def models(self) -> Response:
        """List the one model that is served."""
        return json_response(shapes.ModelList(object="list", data=[self._card()]))

    async def model(self, name: str) -> Response:
        """Describe the model that a request with this name would get."""
        self._check_name(name)
        return json_response(self._card())

    async def _generate(
        self, request: Request, schema: type[GenerationRequest], reply_class: type[Reply]
    ) -> Response:
        received = time.monotonic()
        body = await read_body(request)
        self._engine.check_room()  # under overload, spend nothing on a request that gets no place

        def translate() -> tuple[Reply, Submission]:
            parsed = schema.parse(body)
            self._check_name(parsed.model)
            reply = reply_class(parsed, self._name, self._engine.model.tokenizer, received)
            return reply, parsed.submission(reply.id, self._engine.prompts, received)

        reply, submission = await self._do(translate, long=len(body) > _SHORT_BODY_BYTES)
        inbox = self._relay.open(submission)
        if submission.stream:
            return EventStream(self._relay, inbox, reply.event, {"X-Request-Id": reply.id})
        ending = await wait_for_ending(self._relay, inbox, request.receive)
        if not isinstance(ending, Completion):
            return error_response(ending)
        alternatives = submission.params.logprobs
        logprobs = 0 if alternatives is None else ending.output_tokens * (alternatives + 1)
        return await self._do(lambda: _whole(reply, ending), long=logprobs > _FEW_LOGPROBS)

    async def _do(self, work: Callable[[], _Result], long: bool) -> _Result:
        if not long:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._worker, work)

    def _check_name(self, name: str | None) -> None:
        if self._engine.settings.served_model_name and name not in (None, self._name):
            raise UnknownModel(f"this server has only the model {self._name!r}", "model")

    def _card(self) -> shapes.ModelCard:
        return {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": "paceline",
            "root": self._engine.model.name,
            "max_model_len": self._engine.max_model_len,
        }


def _whole(reply: Reply, completion: Completion) -> Response:
    document = reply.whole(completion)
    headers = {"X-Request-Id": reply.id, **server_timing(Timing(**document["timing"]))}
    return json_response(document, headers=headers)
