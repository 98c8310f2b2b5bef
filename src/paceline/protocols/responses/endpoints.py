"""From a request's body to its reply-to-be. The server and batch jobs both start here."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from paceline.engine.engine import Engine
from paceline.engine.inputs.conversation import Conversation
from paceline.errors import ContextExceeded, InvalidRequest
from paceline.protocols.openai.endpoints import served_name
from paceline.protocols.responses.replies import ResponseReply
from paceline.protocols.responses.requests import ResponsesRequest
from paceline.protocols.responses.shapes import ResponseInputTokens
from paceline.protocols.responses.store import OwnResponses
from paceline.protocols.responses.tools import Toolbox
from paceline.protocols.wire import to_json

_KEPT_SHARE = 0.75  # of the context after a truncation, which leaves the rest for the answer


def translate(
    given: Mapping[str, Any], engine: Engine, received: float, stored: OwnResponses
) -> ResponseReply:
    """Check and tokenise what `read_object` or `checked_object` gave, or raise `InvalidRequest`."""
    request, toolbox = ResponsesRequest.parse(given), Toolbox()
    name, items = served_name(engine, request.model), request.items(stored, engine.prompts)
    conversation = request.conversation(items, toolbox)
    try:
        if request.truncation == "auto":
            conversation = _truncated(conversation, engine)
        submission = engine.chat.submission(
            conversation,
            request.sampling_params(),
            stored.new_id(),
            received,
            stream=request.stream,
            background=request.service_tier == "flex",
            user=request.user or request.safety_identifier or None,
            salt=request.cache_salt,
        )
    except InvalidRequest as error:
        error.field = "input" if error.field == "messages" else error.field
        raise
    submission.prompt_field = "input"
    keep = None
    if request.store:
        keep = partial(stored.add, history=to_json([item for _, item in items]))
    return ResponseReply(request, submission, name, toolbox.callees, engine.model.tokenizer, keep)


def count_tokens(
    given: Mapping[str, Any], engine: Engine, stored: OwnResponses
) -> ResponseInputTokens:
    request = ResponsesRequest.parse(given)
    served_name(engine, request.model)
    conversation = request.conversation(request.items(stored, engine.prompts), Toolbox())
    return {
        "object": "response.input_tokens",
        "input_tokens": len(engine.chat.prompt(conversation).tokens),
    }


def _truncated(whole: Conversation, engine: Engine) -> Conversation:
    """Drops the oldest turns until the rest fit. The leading system messages always stay."""
    starts = [at for at, message in enumerate(whole.messages) if message["role"] == "user"]
    lead = [one for one in whole.messages[: min(starts, default=0)] if one["role"] == "system"]
    conversation, most_tokens = whole, engine.max_model_len - 1
    while len(starts) > 1 and not _fits(conversation, engine, most_tokens):
        starts = starts[-int(len(starts) * _KEPT_SHARE) :]  # by a share, so that few are rendered
        conversation = replace(whole, messages=[*lead, *whole.messages[starts[0] :]])
        most_tokens = int(engine.max_model_len * _KEPT_SHARE)
    return conversation


def _fits(conversation: Conversation, engine: Engine, most_tokens: int) -> bool:
    try:
        return len(engine.chat.prompt(conversation).tokens) <= most_tokens
    except ContextExceeded:
        return False
