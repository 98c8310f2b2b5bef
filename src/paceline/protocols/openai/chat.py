"""The choices of a reply to a conversation."""

from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Delta, ToolCall, ToolCallDelta
from paceline.models import Tokenizer
from paceline.protocols.openai import shapes
from paceline.protocols.openai.replies import OpenAIReply, Scored, chosen_logprobs, scored
from paceline.protocols.openai.requests import ChatRequest


class ChatReply(OpenAIReply):
    _WHOLE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self, request: ChatRequest, submission: Submission, name: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(request, submission, name, tokenizer)
        self._begun = 0  # how many choices the stream has told of

    def _choice(self, index: int, choice: Choice) -> shapes.ChatChoice:
        message = shapes.AssistantMessage(role="assistant", content=choice.text)
        if choice.reasoning:  # vLLM's and Ollama's clients read one name, and llama.cpp's the other
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message["content"] = choice.text or None
            message["tool_calls"] = list(map(_tool_call, choice.tool_calls))
        ending = choice.finish_reason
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
        if delta.reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [{"index": c.index, **_tool_call(c)} for c in delta.tool_calls]
        if delta.reasoning or delta.tool_calls:  # some clients take any content for the answer
            message["content"] = delta.text or None
        return {
            "index": delta.index,
            "delta": message,
            "logprobs": self._logprobs(scored(delta)),
            "finish_reason": delta.finish_reason,
        }

    def _logprobs(self, tokens: Scored | None) -> shapes.ChatLogprobs | None:
        return None if tokens is None else {"content": chosen_logprobs(tokens, self._tokenizer)}


def _tool_call(call: ToolCall | ToolCallDelta) -> shapes.ToolCall:
    if call.id is None or call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = shapes.FunctionCall(name=call.name, arguments=call.arguments)
    return {"id": call.id, "type": "function", "function": function}
