"""From a conversation to what the engine runs: its prompt, and how its reply is held and read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from paceline.engine.decoding.forms.expected import Expected, Place
from paceline.engine.decoding.forms.families import HARMONY_THOUGHT
from paceline.engine.decoding.forms.markers import Markers
from paceline.engine.decoding.forms.parser import ReplyParser
from paceline.engine.decoding.forms.reply_grammar import reply_grammar
from paceline.engine.decoding.grammar import Grammar
from paceline.engine.decoding.thought_limit import ThoughtLimit
from paceline.engine.inputs.conversation import Conversation
from paceline.engine.inputs.history import History, Plain
from paceline.engine.inputs.messages import plain
from paceline.engine.inputs.params import SamplingParams, grammar_of
from paceline.engine.inputs.prompts import Prompts
from paceline.engine.inputs.submission import Submission
from paceline.engine.inputs.template_traits import TemplateTraits
from paceline.errors import InvalidRequest
from paceline.models import RenderBudget, Tokenizer
from paceline.records import CacheScope

_NOBODYS_TEXT = "\U0010fffd"  # a private-use character, with which no real message starts
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    tokens: list[int]
    ends_at: Place  # in the reply, which the prompt may have begun
    begun_text: str  # of a message that is continued


@dataclass(frozen=True, slots=True)
class _Begun:
    """What is given of the reply."""

    thought: str = ""
    text: str = ""
    done_thinking: bool = False


class Chat:
    """Prepares conversations for one model. It renders the template, so no event loop may call."""

    def __init__(self, tokenizer: Tokenizer, prompts: Prompts) -> None:
        self._tokenizer = tokenizer
        self._prompts = prompts
        self.traits = TemplateTraits(tokenizer)
        self._history = History(self.traits, tokenizer.controls.activate)
        self._markers = Markers(tokenizer.silent_tokens)

    def submission(
        self,
        conversation: Conversation,
        params: SamplingParams,
        id: str,
        received: float,
        stream: bool = False,
        background: bool = False,
        user: str | None = None,
        salt: str | None = None,
    ) -> Submission:
        prompt = self.prompt(conversation)
        text_format = conversation.response_format or grammar_of(params)
        expected = self._expected(conversation, prompt, text_format)
        grammar = self._grammar(expected, conversation.max_thought_tokens(params.max_tokens))
        if grammar and expected.text_format:
            grammar = replace(grammar, begun=prompt.begun_text)
        shared = self._system_tokens(conversation, prompt.tokens) if user else 0
        return Submission(
            id,
            prompt.tokens,
            params,
            received,
            stream=stream,
            background=background,
            scope=CacheScope(user, salt, shared),
            prompt_field="messages",
            grammar=grammar,
            expected=expected if expected.thought or expected.calls else None,
        )

    def prompt(self, conversation: Conversation, budget: RenderBudget | None = None) -> ChatPrompt:
        """The conversation in the model's template, up to where the model is to go on."""
        self._prompts.check_task()
        given = conversation.messages
        if not isinstance(given, list | tuple) or not given:
            raise InvalidRequest("messages must be a list of at least one message", "messages")
        self._prompts.check_count(len(given), "messages")
        messages = [plain(one, f"messages[{at}]") for at, one in enumerate(given)]
        variables = self._variables(conversation)
        parts = [*(part for one in messages for part in one.values()), *conversation.shown_tools]
        self._prompts.check_size("\n".join(map(str, [*parts, variables])), "messages")
        thinks = variables.get("enable_thinking") is not False
        begun = self._begun(messages) if conversation.continue_last else _Begun()
        messages, tools = self._history.fitted(messages, conversation.shown_tools, thinks)
        text = self._tokenizer.render_chat(messages, tools, variables, budget)
        more, place = self._beginning(text, begun, thinks, bool(conversation.callable_tools))
        return ChatPrompt(self._tokenizer.encode_rendered(text + more), place, begun.text)

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if conversation.thinks is not None:
            variables["enable_thinking"] = conversation.thinks
        if (effort := conversation.reasoning_effort) and self.traits.thought is HARMONY_THOUGHT:
            variables["reasoning_effort"] = _HARMONY_EFFORTS.get(effort, effort)
        return variables | dict(conversation.template_variables or {})

    def _begun(self, messages: list[Plain]) -> _Begun:
        """Takes the message that is to be continued off the end."""
        last = messages.pop()
        if last["role"] != "assistant" or "tool_calls" in last or not messages:
            rule = "only an assistant's message that follows another and has no tool calls"
            raise InvalidRequest(f"{rule} can be continued", "messages")
        form, text = self.traits.thought, last["content"]
        if form and text.lstrip().startswith(form.opening):
            thought, closed, text = text.partition(form.opening)[2].partition(form.closing)
            thought = thought.strip("\n") if closed else thought.lstrip("\n")
            return _Begun(thought, text.lstrip("\n"), bool(closed))
        return _Begun(last.get("reasoning", ""), text, bool(text))

    def _beginning(
        self, rendered: str, begun: _Begun, thinks: bool, may_call: bool
    ) -> tuple[str, Place]:
        """What follows the template's own prompt, as the model would have written it."""
        hide, traits, form = self._tokenizer.controls.hide, self.traits, self.traits.thought
        if form is None:
            return hide(begun.text), Place.TEXT if begun.text else Place.ANSWER
        more, place = "", Place.START
        if rendered.rstrip().endswith(form.opening):
            place = Place.THOUGHT
        elif rendered.rstrip().endswith(form.closing) and not form.text_header:
            place = Place.ANSWER
        over = begun.done_thinking or not thinks
        # A template that has a switch knows best how its model is kept from thinking.
        empty = over and traits.expects_a_thought and (thinks or not traits.has_thinking_switch)
        if place is Place.START and (begun.thought or empty):
            more, place = form.start, Place.THOUGHT
        if place is Place.THOUGHT:
            more += hide(begun.thought) + (form.end if over else "")
            place = Place.ANSWER if over else place
        if begun.text or (place is Place.ANSWER and form.text_header and not may_call):
            return more + form.text_header + hide(begun.text), Place.TEXT
        return more, place

    def _expected(
        self, conversation: Conversation, prompt: ChatPrompt, text_format: Grammar | None
    ) -> Expected:
        tools, must_call = conversation.callable_tools, conversation.tool_choice == "required"
        if tools and prompt.ends_at is Place.TEXT:
            if must_call and not self.traits.calls.opening:
                rule = "this model's calls are whole messages, so none can continue a message"
                raise InvalidRequest(f"tool_choice asks for a call, but {rule}", "tool_choice")
            if not must_call and (text_format or not self.traits.calls.opening):
                tools = []  # the answer has begun as text
        thought = self.traits.thought
        if prompt.ends_at in (Place.ANSWER, Place.TEXT) and thought and not thought.text_header:
            thought = None
        return Expected(
            self._markers,
            prompt.ends_at,
            thought,
            self.traits.calls if tools else None,
            {tool.name: tool.function() for tool in tools},
            must_call,
            conversation.parallel_calls,
            None if must_call else text_format,
        )

    def _grammar(self, expected: Expected, max_thought_tokens: int | None) -> Grammar | None:
        form = expected.thought if expected.begins_at in (Place.START, Place.THOUGHT) else None
        if form is None:
            return reply_grammar(expected) if expected.calls else expected.text_format
        if max_thought_tokens is None:
            return reply_grammar(expected) if expected.calls or expected.text_format else None
        closing = [
            token
            for piece in self._markers.pieces(form.end.rstrip())
            for token in (
                [piece] if isinstance(piece, int) else self._tokenizer.encode_piece(piece)
            )
        ]
        limit = ThoughtLimit(max_thought_tokens, closing, partial(self._place_after, expected))
        return replace(reply_grammar(expected), thought_limit=limit)

    def _place_after(self, expected: Expected, tokens: Sequence[int]) -> Place:
        decoder, stand_ins = self._tokenizer.detokenizer(), self._markers.stand_ins
        parser = ReplyParser(expected)
        parser.push("".join(stand_ins.get(token) or decoder.push(token) for token in tokens))
        return parser.place

    def _system_tokens(self, conversation: Conversation, tokens: list[int]) -> int:
        """How much of a conversation's prompt is its leading system message and its tools.

        Templates put those in different places, so this finds how far the prompt agrees with that
        of a conversation that has them and nothing else of this one.
        """
        first = conversation.messages[0]
        system = [first] if plain(first, "messages[0]")["role"] == "system" else []
        messages = [*system, {"role": "user", "content": _NOBODYS_TEXT}]
        try:
            other = self.prompt(replace(conversation, messages=messages, continue_last=False))
        except InvalidRequest:
            return 0
        differences = (
            at for at, token in enumerate(tokens) if other.tokens[at : at + 1] != [token]
        )
        return next(differences, 0)
