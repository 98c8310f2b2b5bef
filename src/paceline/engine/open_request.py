"""An open request, as the engine's thread sees it."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from paceline.engine.decoding.answer import Answer
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Completion, Delta, Ending, Listener, Report
from paceline.models import Model
from paceline.scheduling import Request


class OpenRequest:
    """Ties the scheduler's request to its answers, and to whoever is waiting for them."""

    def __init__(
        self, submission: Submission, request: Request, listener: Listener, model: Model
    ) -> None:
        self.request = request
        self.listener = listener
        self.stream = submission.stream
        self.matcher = submission.matcher
        choices = 0 if submission.pooled else len(request.draws)
        self.answers = [Answer(index, submission, model) for index in range(choices)]
        self.vectors: dict[int, NDArray[np.float32]] = {}  # by the index of the text
        self._dimensions, self._pooling = submission.dimensions, model.description.pooling
        self._unfinished = len(self.answers)
        self._last: Delta | None = None

    def finish_answer(self, delta: Delta) -> Delta | None:
        """End one answer. The request's last delta is kept back, until its timing is known."""
        self.answers[delta.index].finish(delta)
        self._unfinished -= 1
        if self._unfinished:
            return delta
        self._last = delta
        return None

    def completion(self, now: float) -> Completion:
        request = self.request
        choices = [answer.choice() for answer in self.answers]
        cached_tokens = request.account.cached_tokens
        completion = Completion(choices, request.prompt_tokens, cached_tokens, request.timing(now))
        return replace(completion, vectors=self._all_vectors()) if self.vectors else completion

    def last_events(self, ending: Ending) -> Report:
        if not (self.stream and self._last):
            return [(self.request.id, ending)]
        if isinstance(ending, Completion):
            self._last.timing = ending.timing
        return [(self.request.id, self._last), (self.request.id, ending)]

    def _all_vectors(self) -> NDArray[np.float32]:
        """The start of a unit vector is made one again."""
        vectors = np.stack(
            [self.vectors[at][: self._dimensions] for at in range(len(self.vectors))]
        )
        if self._pooling and self._pooling.normalize and vectors.shape[1] < len(self.vectors[0]):
            lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
            vectors /= np.where(lengths, lengths, 1)
        return vectors
