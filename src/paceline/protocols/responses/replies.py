"""Writes the engine's output as a whole response or as its events."""

import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Completion, Delta
from paceline.errors import InvalidRequest, PacelineError
from paceline.models import Tokenizer
from paceline.protocols.blocks import Block, BlockReply, StreamEvents, named_event
from paceline.protocols.openai.errors import describe
from paceline.protocols.openai.replies import chosen_logprobs, scored, timing_object
from paceline.protocols.openai.shapes import ChosenLogprob
from paceline.protocols.responses import shapes
from paceline.protocols.responses.requests import ResponsesRequest
from paceline.protocols.responses.store import item_id
from paceline.protocols.responses.tools import SEARCH, Callee
from paceline.protocols.turns import sealed
from paceline.protocols.wire import KEEP_ALIVE

_REPEATED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store", "tools"),
    *("previous_response_id", "safety_identifier", "temperature", "top_logprobs", "top_p"),
    *("truncation", "user"),
)
_ID_KINDS = {"thought": "rs", "text": "msg", "call": "fc"}


class ResponseReply(BlockReply):
    def __init__(
        self,
        request: ResponsesRequest,
        submission: Submission,
        model: str,
        callees: Mapping[str, Callee],
        tokenizer: Tokenizer,
        keep: Callable[[Mapping[str, Any]], None] | None,
    ) -> None:
        """`keep` gets the finished response before the client does."""
        super().__init__(submission)
        self._callees = callees
        self._tokenizer = tokenizer
        self._keep = keep
        self._seals_thoughts = "reasoning.encrypted_content" in request.include
        self._summarises = request.reasoning.summary not in (None, "none")
        self._numbers = count()
        self._logprobs: list[ChosenLogprob] = []  # of the answer's text
        self._sent_logprobs = 0
        self._unfinished = shapes.ResponseObject(
            id=submission.id,
            object="response",
            created_at=int(time.time()),
            model=model,
            status="in_progress",
            error=None,
            incomplete_details=None,
            output=[],
            usage=None,
        ) | _settings(request)

    def _document(self, completion: Completion) -> dict[str, Any]:
        (choice,) = completion.choices
        if not self.submission.stream:
            said = list(scored(choice) or ())[choice.reasoning_tokens :]
            self._logprobs = chosen_logprobs(said, self._tokenizer)
        cut = choice.finish_reason == "length"
        response = {
            **self._unfinished,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": None if cut else int(time.time()),
            "output": [self._item(block) for block in self._blocks],
            "usage": _usage(completion),
            "timing": timing_object(completion.timing, self.submission.received),
        }
        if self._keep:
            self._keep(response)
        return response

    def _start(self) -> StreamEvents:
        yield self._event("created", response=self._unfinished)
        yield self._event("in_progress", response=self._unfinished)

    def _extend_with(self, delta: Delta) -> StreamEvents:
        in_thought = self._blocks and self._blocks[-1].kind == "thought"
        if delta.logprobs and (delta.text or not (in_thought or delta.reasoning)):
            self._logprobs += chosen_logprobs(scored(delta) or (), self._tokenizer)
        return super()._extend_with(delta)

    def _open(self, block: Block) -> StreamEvents:
        item = self._item(block)
        item["status"] = "in_progress"
        item.pop("encrypted_content", None)
        if block.kind != "call":
            item["summary" if self._in_summary(block) else "content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part = self._part(block) | ({"logprobs": []} if block.kind == "text" else {})
            yield self._of_part(block, "part.added", part=part)

    def _extend(self, block: Block, text: str) -> StreamEvents:
        if block.kind == "text":
            new, self._sent_logprobs = self._logprobs[self._sent_logprobs :], len(self._logprobs)
            yield self._of_part(block, "text.delta", delta=text, logprobs=new)
        elif block.kind == "thought":
            yield self._of_part(block, "text.delta", delta=text)
        elif self._callees[block.name].type == "function":
            yield self._of_item(block, "function_call_arguments.delta", delta=text)

    def _close(self, block: Block) -> StreamEvents:
        item = self._item(block)
        if block.kind != "call":
            scores = {"logprobs": self._logprobs} if block.kind == "text" else {}
            yield self._of_part(block, "text.done", text=block.text, **scores)
            yield self._of_part(block, "part.done", part=self._part(block))
        elif item["type"] == "function_call":
            done = "function_call_arguments.done"
            yield self._of_item(block, done, name=item["name"], arguments=block.text)
        elif item["type"] == "custom_tool_call":  # the model wrote it as a JSON string
            yield self._of_item(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._of_item(block, "custom_tool_call_input.done", input=item["input"])
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _finish(self, completion: Completion) -> StreamEvents:
        response = self._document(completion)
        yield self._event(response["status"], response=response)

    def _fail(self, error: PacelineError) -> StreamEvents:
        """The SDK raises at the first of these, and Codex reads only the second."""
        yield error_event(error, next(self._numbers))
        code = "invalid_prompt" if isinstance(error, InvalidRequest) else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response={**self._unfinished, **failure})

    def _idle(self) -> str:
        """Codex times the wait for an event, and does not count a comment as one."""
        if self._blocks:  # a client might take the empty `output` for the present one
            return KEEP_ALIVE
        return named_event(self._event("in_progress", response=self._unfinished))

    def _item(self, block: Block) -> shapes.OutputItem:
        item = shapes.OutputItem(
            id=self._item_id(block), status="incomplete" if block.cut_short else "completed"
        )
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind == "thought":
            item |= {"type": "reasoning", "summary": []}
            item["summary" if self._summarises else "content"] = [self._part(block)]
            if self._seals_thoughts:
                item["encrypted_content"] = sealed(block.text)
            return item
        callee, item["call_id"] = self._callees[block.name], block.call_id
        if callee.type == SEARCH:
            return {
                **item,
                "type": "tool_search_call",
                "execution": "client",
                "arguments": block.arguments,
            }
        item["name"] = callee.name
        if callee.namespace:
            item["namespace"] = callee.namespace
        if callee.type == "custom":
            return {
                **item,
                "type": "custom_tool_call",
                "input": str(block.arguments.get("input", "")),
            }
        return {**item, "type": "function_call", "arguments": block.text}

    def _part(self, block: Block) -> shapes.OutputPart:
        if block.kind == "text":
            return {
                "type": "output_text",
                "text": block.text,
                "annotations": [],
                "logprobs": self._logprobs,
            }
        return {
            "type": "summary_text" if self._summarises else "reasoning_text",
            "text": block.text,
        }

    def _in_summary(self, block: Block) -> bool:
        return block.kind == "thought" and self._summarises

    def _item_id(self, block: Block) -> str:
        return item_id(_ID_KINDS[block.kind], self.id, block.index)

    def _of_part(self, block: Block, what: str, **more: object) -> dict[str, Any]:
        """`what` ends the event's type, which begins with the kind of part."""
        if self._in_summary(block):
            return self._of_item(block, f"reasoning_summary_{what}", summary_index=0, **more)
        owner = "output" if block.kind == "text" else "reasoning"
        if what.startswith("part"):
            owner = "content"
        return self._of_item(block, f"{owner}_{what}", content_index=0, **more)

    def _of_item(self, block: Block, kind: str, **more: object) -> dict[str, Any]:
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **more)

    def _event(self, kind: str, **more: object) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **more}


def error_event(error: PacelineError, number: int = 0) -> dict[str, Any]:
    """OpenAI's specification has the error's keys at the top, and its server nests them."""
    nested = describe(error)[1]
    return {**nested["error"], **nested, "type": "error", "sequence_number": number}


def _settings(request: ResponsesRequest) -> dict[str, Any]:
    choice = request.tool_choice
    chosen = choice.mode if choice.type == "mode" else choice.model_dump(exclude_unset=True)
    return {
        **{key: getattr(request, key) for key in _REPEATED},
        "tool_choice": chosen,
        "reasoning": {"effort": request.reasoning.effort, "summary": request.reasoning.summary},
        "text": request.text.model_dump(by_alias=True, exclude_none=True),
        "service_tier": "flex" if request.service_tier == "flex" else "default",
    }


def _usage(completion: Completion) -> shapes.ResponseUsage:
    return {
        "input_tokens": completion.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": completion.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": completion.output_tokens,
        "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        "total_tokens": completion.prompt_tokens + completion.output_tokens,
    }
