"""One choice's answer as it grows: tokens in; its thought, text and tool calls out."""

from functools import lru_cache

from paceline.engine.decoding.forms.expected import Place
from paceline.engine.decoding.forms.parser import ReplyParser
from paceline.engine.decoding.stops import StopScanner
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Delta, FinishReason, ToolCall
from paceline.models import Model
from paceline.records import Logprobs


@lru_cache(maxsize=8)  # a request's thousand choices share one set of its thousand stop tokens
def _either(end_tokens: frozenset[int], stop_tokens: tuple[int, ...]) -> frozenset[int]:
    return end_tokens.union(stop_tokens)


class Answer:
    """Detokenises one sequence, and knows when an end token or a stop string has ended it.

    Stop strings are looked for in its text alone: one in a thought would leave no answer, and one
    in a call no valid arguments.
    """

    def __init__(self, index: int, submission: Submission, model: Model) -> None:
        params, grammar = submission.params, submission.grammar
        self._index = index
        self._end_tokens = frozenset() if params.ignore_eos else model.end_tokens
        self.stop_tokens = _either(self._end_tokens, tuple(params.stop_token_ids))
        self._keep_stop = params.include_stop_str_in_output
        self._min_tokens = params.min_tokens
        self._bound = grammar is not None and not grammar.free_text
        self._decoder = model.tokenizer.detokenizer()
        self._scanner = StopScanner(params.stop, self._keep_stop) if params.stop else None
        expected = submission.expected
        self._parser = ReplyParser(expected) if expected else None
        self._stand_ins = expected.markers.stand_ins if expected else {}
        # Numbers and strings only: a long answer leaves the garbage collector nothing to walk.
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._thought_pieces: list[str] = []
        self._calls: list[list[str]] = []  # each is an id, a name, and the arguments in pieces
        self._reasoning_tokens = 0
        self._logprobs: list[Logprobs] = []
        self._prompt_logprobs: list[Logprobs] | None = None
        self._finish_reason: FinishReason | None = None
        self.stopped = False

    def may_stop(self, after: int = 0) -> bool:
        """Whether it may be ended by the token that comes `after` that many more."""
        return len(self._tokens) + after >= self._min_tokens

    def score_prompt(self, start: int, scores: list[Logprobs]) -> None:
        """Add the logprobs from a chunk of the prompt. After a preemption the chunks come again."""
        self._prompt_logprobs = self._prompt_logprobs or []
        self._prompt_logprobs[start:] = scores

    def push(self, token: int, logprobs: Logprobs | None) -> Delta:
        """Add the sequence's next token."""
        self.stopped = token in self.stop_tokens
        silent = self.stopped and (token in self._end_tokens or not self._keep_stop)
        delta = Delta(self._index, token, "", logprobs)
        if not self._tokens:
            delta.prompt_logprobs = self._prompt_logprobs
        scan = self.may_stop()
        self._tokens.append(token)
        if token in self._stand_ins and not silent:
            self._add(self._decoder.flush() + self._stand_ins[token], delta, scan)
        elif not silent:
            self._add(self._decoder.push(token), delta, scan)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        return delta

    def finish(self, last: Delta) -> None:
        """End the answer at its `last` delta, which takes any text that was held back."""
        if not (self._scanner and self._scanner.found):
            self._add(self._decoder.flush(), last, scan=True, last=True)
        last.finish_reason = self._finish_reason = self._reason(last.token)

    def choice(self) -> Choice:
        """The whole of a finished answer."""
        assert self._finish_reason is not None
        return Choice(
            "".join(self._pieces),
            self._tokens,
            self._logprobs or None,
            self._finish_reason,
            self._prompt_logprobs,
            "".join(self._thought_pieces) or None,
            [ToolCall(id, name, "".join(pieces)) for id, name, *pieces in self._calls],
            self._reasoning_tokens,
            self._scanner.found if self._scanner else None,
        )

    def _add(self, text: str, delta: Delta, scan: bool, last: bool = False) -> None:
        if self._parser:
            text = self._parse(text, delta, last)
        if self._scanner and scan:
            text = self._scanner.push(text)
            self.stopped |= bool(self._scanner.found)
            if last or (self._parser and self._parser.in_calls):  # no text follows the calls
                text += self._scanner.flush()
        self._pieces.append(text)
        delta.text += text

    def _parse(self, text: str, delta: Delta, last: bool) -> str:
        """Keep the thought and the calls that are in `text`, and return the rest."""
        assert self._parser
        was_thinking = self._parser.place is Place.THOUGHT
        parts = self._parser.push(text, last)
        if was_thinking or self._parser.place is Place.THOUGHT:
            self._reasoning_tokens = len(self._tokens)
        if parts.reasoning:
            self._thought_pieces.append(parts.reasoning)
            delta.reasoning += parts.reasoning
        for piece in parts.calls:
            if piece.id and piece.name:
                self._calls.append([piece.id, piece.name])
            self._calls[-1].append(piece.arguments)
            delta.tool_calls = [*delta.tool_calls, piece]
        return parts.text

    def _reason(self, last_token: int) -> FinishReason:
        if self._parser and self._parser.in_calls:
            return "tool_calls" if self.stopped and self._parser.calls_are_whole else "length"
        # Under a grammar "stop" promises a valid answer, and only an end token marks one.
        whole = last_token in self._end_tokens if self._bound else self.stopped
        return "stop" if whole else "length"
