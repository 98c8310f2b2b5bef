"""The choices of a reply to a conversation."""

from collections import defaultdict

from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Delta, FinishReason
from paceline.models import Tokenizer
from paceline.protocols.openai import shapes
from paceline.protocols.openai.calls import CallReader, ParsedToolCall
from paceline.protocols.openai.replies import LEAST_LOGPROB, OpenAIReply, Scored, scored
from paceline.protocols.openai.requests import ChatRequest


class ChatReply(OpenAIReply):
    _WHOLE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self, request: ChatRequest, submission: Submission, name: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(request, submission, name, tokenizer)
        self._begun = 0  # how many choices the stream has told of
        self._readers: dict[int, CallReader] | None = None  # by choice
        if request.calls_tools and (grammar := submission.grammar):
            self._readers = defaultdict(lambda: CallReader(after_words=grammar.free_text))
            self._templated = False

    def _choice(self, index: int, choice: Choice) -> shapes.ChatChoice:
        message = shapes.AssistantMessage(role="assistant", content=choice.text)
        ending: shapes.ChatFinishReason = choice.finish_reason
        if self._readers is not None:
            reader = self._readers[index]
            message["content"], calls = reader.push(choice.text, last=True)
            ending = _ending(reader, choice.finish_reason)
            if calls:
                message["content"] = message["content"] or None
                message["tool_calls"] = [_tool_call(call) for call in calls]
        logprobs = self._logprobs(scored(choice))
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": ending}

    def _delta_event(self, delta: Delta, first: bool) -> str:
        # OpenAI's SDK fails on a choice that it hears of before a lower one, so those open empty.
        skipped = range(self._begun, delta.index)
        empty = (self._chunk_choice(Delta(at, 0, "", None), first=True) for at in skipped)
        return "".join([*(self._chunk([c]) for c in empty), super()._delta_event(delta, first)])

    def _chunk_choice(self, delta: Delta, first: bool) -> shapes.ChatChunkChoice:
        # The role travels with the first token, so no load tool can time an empty chunk as one.
        message = shapes.MessageDelta(content=delta.text)
        if first and delta.index >= self._begun:
            message, self._begun = {"role": "assistant", **message}, delta.index + 1
        ending: shapes.ChatFinishReason | None = delta.finish_reason
        if self._readers is not None:
            reader = self._readers[delta.index]
            words, calls = reader.push(delta.text, last=ending is not None)
            message["content"] = words or None
            ending = delta.finish_reason and _ending(reader, delta.finish_reason)
            if calls:
                message["tool_calls"] = [{"index": c.index, **_tool_call(c)} for c in calls]
        return {
            "index": delta.index,
            "delta": message,
            "logprobs": self._logprobs(scored(delta)),
            "finish_reason": ending,
        }

    def _logprobs(self, tokens: Scored | None) -> shapes.ChatLogprobs | None:
        if tokens is None:
            return None
        content: list[shapes.ChosenLogprob] = []
        for token, logprobs in tokens:
            top = [self._token(*alternative) for alternative in logprobs.top]
            content.append({**self._token(token, logprobs.chosen), "top_logprobs": top})
        return {"content": content}

    def _token(self, token: int, logprob: float) -> shapes.TokenLogprob:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": max(LEAST_LOGPROB, logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _ending(reader: CallReader, reason: FinishReason) -> shapes.ChatFinishReason:
    """`tool_calls` promises that every call is whole."""
    if reason == "length" or reader.in_tags:
        return "length"
    return "tool_calls" if reader.calls else "stop"


def _tool_call(call: ParsedToolCall) -> shapes.ToolCall:
    if call.id is None or call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = shapes.FunctionCall(name=call.name, arguments=call.arguments)
    return {"id": call.id, "type": "function", "function": function}
