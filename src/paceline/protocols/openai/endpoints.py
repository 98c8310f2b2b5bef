"""From a request's body to its reply-to-be. The server and batch jobs both start here."""

from collections.abc import Mapping
from typing import Any

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.protocols.openai.chat import ChatReply
from paceline.protocols.openai.replies import OpenAIReply
from paceline.protocols.openai.requests import CHAT, ChatRequest, CompletionRequest
from paceline.protocols.openai.text import CompletionReply


def translate(path: str, body: Mapping[str, Any], engine: Engine, received: float) -> OpenAIReply:
    """Check and tokenise what `read_object` or `checked_object` gave, or raise `InvalidRequest`.

    The caller hands the reply's `submission` to the engine, and what comes back to its `whole`, or
    for a stream to its `event`.
    """
    request = ChatRequest.parse(body) if path == CHAT else CompletionRequest.parse(body)
    name = served_name(engine, request.model)
    submission = request.submission(engine, received)
    if isinstance(request, ChatRequest):
        return ChatReply(request, submission, name, engine.model.tokenizer)
    return CompletionReply(request, submission, name, engine.model.tokenizer)


def served_name(engine: Engine, asked_for: str | None) -> str:
    """The model's name in replies. Any name gets the model, unless it has been given one."""
    return Engines(engine).choose(asked_for, task=None).name
