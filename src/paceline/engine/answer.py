"""One choice's answer as it grows: tokens in, text out."""

from paceline.engine.outputs import Choice, Delta, FinishReason
from paceline.engine.params import SamplingParams
from paceline.engine.stops import StopScanner
from paceline.models import Model
from paceline.records import Logprobs


class Answer:
    """Detokenises one sequence, and knows when an end token or a stop string has ended it."""

    def __init__(self, index: int, params: SamplingParams, model: Model) -> None:
        self._index = index
        self._end_tokens = frozenset() if params.ignore_eos else model.end_tokens
        self._decoder = model.tokenizer.decoder()
        self._scanner = StopScanner(params.stop) if params.stop else None
        # Numbers and strings only: a long answer leaves the garbage collector nothing to walk.
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[Logprobs] = []
        self._finish_reason: FinishReason | None = None
        self.stopped = False
        self.last_token_at: float | None = None

    def push(self, token: int, logprobs: Logprobs | None) -> Delta:
        """Add the sequence's next token."""
        self.stopped = token in self._end_tokens
        text = "" if self.stopped else self._scan(self._decoder.push(token))
        self._tokens.append(token)
        self._pieces.append(text)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        return Delta(self._index, token, text, logprobs)

    def finish(self, last: Delta) -> None:
        """End the answer at its `last` delta, which takes any text that was held back."""
        rest = ""
        if self._scanner is None:
            rest = self._decoder.flush()
        elif not self._scanner.found:
            rest = self._scan(self._decoder.flush()) + self._scanner.flush()
        self._pieces.append(rest)
        last.text += rest
        last.finish_reason = self._finish_reason = "stop" if self.stopped else "length"

    def choice(self) -> Choice:
        """The whole of a finished answer."""
        assert self._finish_reason is not None
        text = "".join(self._pieces)
        return Choice(text, self._tokens, self._logprobs or None, self._finish_reason)

    def _scan(self, text: str) -> str:
        if self._scanner is not None:
            text = self._scanner.push(text)
            self.stopped |= self._scanner.found
        return text
