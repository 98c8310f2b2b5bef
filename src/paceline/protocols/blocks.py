"""An answer as a list of blocks, which a stream opens, extends and closes one at a time.

Responses calls them items, and Messages content blocks. Each protocol only renames them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

from pydantic_core import from_json

from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Completion, Delta, Event
from paceline.errors import PacelineError
from paceline.protocols.wire import to_json

Kind = Literal["thought", "text", "call"]
StreamEvents = Iterator[Mapping[str, Any]]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)

    @property
    def arguments(self) -> dict[str, Any]:
        """As much of them as was written."""
        try:
            arguments = from_json(self.text, allow_partial="trailing-strings")
        except ValueError:
            return {}
        return arguments if isinstance(arguments, dict) else {}


class BlockReply(ABC):
    """The reply to one request, which goes to the engine as `submission`."""

    def __init__(self, submission: Submission, hidden: tuple[Kind, ...] = ()) -> None:
        self.id = submission.id
        self.submission = submission
        self._hidden = hidden
        self._blocks: list[Block] = []
        self._started = False

    def whole(self, completion: Completion) -> dict[str, Any]:
        """The body of a reply that is not streamed."""
        (choice,) = completion.choices
        parts: list[tuple[Kind, str, str, str]] = [
            ("thought", "", "", choice.reasoning or ""),
            ("text", "", "", choice.text),
            *(("call", call.id, call.name, call.arguments) for call in choice.tool_calls),
        ]
        for kind, call_id, name, text in parts:
            if (text or call_id) and kind not in self._hidden:
                self._blocks.append(Block(len(self._blocks), kind, call_id, name, [text]))
        if self._lacks_an_answer(choice):
            self._blocks.append(Block(len(self._blocks), "text"))
        self._mark_the_cut(choice)
        return self._document(completion)

    def event(self, event: Event) -> str:
        """What a stream says of `event`."""
        return "".join(map(named_event, chain(self._start_once(), self._events(event))))

    def keep_alive(self) -> str:
        return "".join(map(named_event, self._start_once())) or self._idle()

    def _events(self, event: Event) -> StreamEvents:
        if isinstance(event, Delta):
            yield from self._extend_with(event)
        elif isinstance(event, Completion):
            if self._lacks_an_answer(event.choices[0]):
                yield from self._next_block("text")
            self._mark_the_cut(event.choices[0])
            if self._blocks:
                yield from self._close(self._blocks[-1])
            yield from self._finish(event)
        else:
            yield from self._fail(event)

    def _extend_with(self, delta: Delta) -> StreamEvents:
        texts: tuple[tuple[Kind, str], ...] = (("thought", delta.reasoning), ("text", delta.text))
        for kind, text in texts:
            if text and kind not in self._hidden:
                if not self._blocks or self._blocks[-1].kind != kind:
                    yield from self._next_block(kind)
                yield from self._add(text)
        for call in () if "call" in self._hidden else delta.tool_calls:
            if call.id and call.name:
                yield from self._next_block("call", call.id, call.name)
            if call.arguments:
                yield from self._add(call.arguments)

    def _next_block(self, kind: Kind, call_id: str = "", name: str = "") -> StreamEvents:
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._blocks.append(Block(len(self._blocks), kind, call_id, name))
        yield from self._open(self._blocks[-1])

    def _add(self, text: str) -> StreamEvents:
        self._blocks[-1].pieces.append(text)
        return self._extend(self._blocks[-1], text)

    def _start_once(self) -> StreamEvents:
        if not self._started:
            self._started = True
            yield from self._start()

    def _lacks_an_answer(self, choice: Choice) -> bool:
        """Clients read the last block without looking, so a model that says nothing gets one."""
        said = choice.text or choice.tool_calls or "text" in self._hidden
        return not said and not (self._blocks and choice.finish_reason == "length")

    def _mark_the_cut(self, choice: Choice) -> None:
        if self._blocks:
            self._blocks[-1].cut_short = choice.finish_reason == "length"

    @abstractmethod
    def _document(self, completion: Completion) -> dict[str, Any]: ...

    @abstractmethod
    def _start(self) -> StreamEvents: ...

    @abstractmethod
    def _open(self, block: Block) -> StreamEvents: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> StreamEvents: ...

    @abstractmethod
    def _close(self, block: Block) -> StreamEvents: ...

    @abstractmethod
    def _finish(self, completion: Completion) -> StreamEvents: ...

    @abstractmethod
    def _fail(self, error: PacelineError) -> StreamEvents: ...

    @abstractmethod
    def _idle(self) -> str: ...


def named_event(event: Mapping[str, Any]) -> str:
    return f"event: {event['type']}\ndata: {to_json(event)}\n\n"
