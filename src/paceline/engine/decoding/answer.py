"""One choice's answer as it grows: tokens in, text out."""

from functools import lru_cache

from paceline.engine.decoding.stops import StopScanner
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Delta, FinishReason
from paceline.models import Model
from paceline.records import Logprobs


@lru_cache(maxsize=8)  # a request's thousand choices share one set of its thousand stop tokens
def _either(end_tokens: frozenset[int], stop_tokens: tuple[int, ...]) -> frozenset[int]:
    return end_tokens.union(stop_tokens)


class Answer:
    """Detokenises one sequence, and knows when an end token or a stop string has ended it."""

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
        # Numbers and strings only: a long answer leaves the garbage collector nothing to walk.
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[Logprobs] = []
        self._prompt_logprobs: list[Logprobs] | None = None
        self._finish_reason: FinishReason | None = None
        self.stopped = False

    @property
    def may_stop(self) -> bool:
        """Whether its next token may end it."""
        return len(self._tokens) >= self._min_tokens

    def score_prompt(self, start: int, scores: list[Logprobs]) -> None:
        """Add the logprobs from a chunk of the prompt. After a preemption the chunks come again."""
        self._prompt_logprobs = self._prompt_logprobs or []
        self._prompt_logprobs[start:] = scores

    def push(self, token: int, logprobs: Logprobs | None) -> Delta:
        """Add the sequence's next token."""
        self.stopped = token in self.stop_tokens
        silent = self.stopped and (token in self._end_tokens or not self._keep_stop)
        text = "" if silent else self._decoder.push(token)
        if self._scanner is not None and self.may_stop:
            text = self._scan(text)
        delta = Delta(self._index, token, text, logprobs)
        if not self._tokens:
            delta.prompt_logprobs = self._prompt_logprobs
        self._tokens.append(token)
        self._pieces.append(text)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        return delta

    def finish(self, last: Delta) -> None:
        """End the answer at its `last` delta, which takes any text that was held back."""
        rest = ""
        if self._scanner is None:
            rest = self._decoder.flush()
        elif not self._scanner.found:
            rest = self._scan(self._decoder.flush()) + self._scanner.flush()
        self._pieces.append(rest)
        last.text += rest
        # Under a grammar "stop" promises a valid answer, and only an end token marks one.
        whole = last.token in self._end_tokens if self._bound else self.stopped
        last.finish_reason = self._finish_reason = "stop" if whole else "length"

    def choice(self) -> Choice:
        """The whole of a finished answer."""
        assert self._finish_reason is not None
        text = "".join(self._pieces)
        logprobs = self._logprobs or None
        return Choice(text, self._tokens, logprobs, self._finish_reason, self._prompt_logprobs)

    def _scan(self, text: str) -> str:
        assert self._scanner is not None
        text = self._scanner.push(text)
        self.stopped |= self._scanner.found
        return text
