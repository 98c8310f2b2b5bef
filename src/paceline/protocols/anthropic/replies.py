"""From a request's body to its reply-to-be, which is written whole or as Anthropic's events."""

import secrets
from collections.abc import Mapping
from typing import Any

from paceline.engine.engine import Engine
from paceline.engine.outputs import Completion
from paceline.errors import PacelineError
from paceline.protocols.anthropic import shapes
from paceline.protocols.anthropic.errors import describe
from paceline.protocols.anthropic.requests import MessagesRequest
from paceline.protocols.blocks import Block, BlockReply, Kind, StreamEvents, named_event
from paceline.protocols.openai.endpoints import served_name
from paceline.protocols.openai.replies import timing_object
from paceline.protocols.turns import sealed

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(given: Mapping[str, Any], engine: Engine) -> shapes.InputTokens:
    request = MessagesRequest.parse(given)
    served_name(engine, request.model)
    return {"input_tokens": len(engine.chat.prompt(request.conversation(engine.prompts)).tokens)}


class MessageReply(BlockReply):
    def __init__(self, given: Mapping[str, Any], engine: Engine, received: float) -> None:
        """Checks and tokenises the request, or raises `InvalidRequest`."""
        request = MessagesRequest.parse(given)
        self._model = served_name(engine, request.model)
        self._max_tokens = request.max_tokens
        self._context_tokens = engine.max_model_len
        self._omits_thoughts = request.thinking.display == "omitted"
        submission = engine.chat.submission(
            request.conversation(engine.prompts),
            request.sampling_params(),
            f"msg_{secrets.token_hex(12)}",
            received,
            stream=request.stream,
            background=request.service_tier == "flex",
            user=request.metadata.user_id or None,
            salt=request.cache_salt,
        )
        # A client that asked for no thought takes the first block for the answer.
        hidden: tuple[Kind, ...] = () if request.thinking.on else ("thought",)
        super().__init__(
            submission, ("thought", "text", "call") if self._max_tokens == 0 else hidden
        )

    def _document(self, completion: Completion) -> dict[str, Any]:
        content = [self._content(block) for block in self._blocks]
        return {
            **self._message(),
            "content": content,
            **self._stop(completion),
            **self._cost(completion),
        }

    def _start(self) -> StreamEvents:
        yield {"type": "message_start", "message": self._message()}

    def _open(self, block: Block) -> StreamEvents:
        content = self._content(block)
        if content["type"] == "thinking":
            content["signature"] = ""
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _extend(self, block: Block, text: str) -> StreamEvents:
        if block.kind != "thought" or not self._omits_thoughts:
            yield _delta(block, *_DELTAS[block.kind], text)

    def _close(self, block: Block) -> StreamEvents:
        if block.kind == "thought":
            yield _delta(block, "signature_delta", "signature", self._signature(block))
        yield {"type": "content_block_stop", "index": block.index}

    def _finish(self, completion: Completion) -> StreamEvents:
        yield {"type": "message_delta", "delta": self._stop(completion), **self._cost(completion)}
        yield {"type": "message_stop"}

    def _fail(self, error: PacelineError) -> StreamEvents:
        yield describe(error)[1]

    def _idle(self) -> str:
        return named_event({"type": "ping"})

    def _message(self) -> shapes.Message:
        """As it is before the first token, when the cache's share is not yet known."""
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(0, 0, 0),
        }

    def _content(self, block: Block) -> shapes.Content:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {
                "type": "tool_use",
                "id": block.call_id,
                "name": block.name,
                "input": block.arguments,
            }
        text = "" if self._omits_thoughts else block.text
        return {"type": "thinking", "thinking": text, "signature": self._signature(block)}

    def _signature(self, block: Block) -> str:
        return sealed(block.text if self._omits_thoughts else "")

    def _stop(self, completion: Completion) -> dict[str, object]:
        (choice,) = completion.choices
        reason: shapes.StopReason = "end_turn"
        if self._max_tokens == 0:
            reason = "max_tokens"
        elif choice.finish_reason == "tool_calls":
            reason = "tool_use"
        elif choice.finish_reason == "length":
            full = completion.prompt_tokens + completion.output_tokens >= self._context_tokens
            early = completion.output_tokens != self._max_tokens
            reason = "model_context_window_exceeded" if full and early else "max_tokens"
        elif choice.stop_string is not None:
            reason = "stop_sequence"
        matched = choice.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": matched}

    def _cost(self, completion: Completion) -> dict[str, object]:
        written = (completion.output_tokens, completion.reasoning_tokens)
        usage = self._usage(
            completion.cached_tokens, *((0, 0) if self._max_tokens == 0 else written)
        )
        return {
            "usage": usage,
            "timing": timing_object(completion.timing, self.submission.received),
        }

    def _usage(self, cached: int, output: int, thought: int) -> shapes.MessageUsage:
        return {
            "input_tokens": self.submission.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output,
            "output_tokens_details": {"thinking_tokens": thought},
        }


def _delta(block: Block, kind: str, key: str, text: str) -> dict[str, Any]:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
