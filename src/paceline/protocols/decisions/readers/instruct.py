"""Asks any chat model, and takes away what it would favour whatever the text says.

Against a favoured place, a question is asked with its criteria in several orders, and the
log-probabilities are averaged. Against a favoured name, a choice or a score is also asked about a
blank text, and most of that answer is subtracted ("contextual calibration", Zhao et al.,
2021). A yes/no is not: of a blank text the true answer is no, so that is no bias.
"""

import math
import reprlib
from collections.abc import Iterator, Sequence
from itertools import islice

from paceline.engine.engine import Engine
from paceline.errors import InvalidRequest
from paceline.protocols.decisions.readers.labels import Fork, find_forks, probabilities
from paceline.protocols.decisions.readers.prompt import Encoder, word
from paceline.protocols.decisions.readers.reader import Logprobs, Readout, softmax
from paceline.protocols.decisions.requests import DecisionRequest, as_text

BLANK_TEXT = "N/A"

PRIOR_WEIGHT = 0.75
"""With nothing to go on, a model leans on its habits more than it does with a text. Taking all of
the prior away would overshoot, and favour the names that it likes least."""

_LEAST_PROBABILITY = 1e-7  # of a name that begins another: what rounding leaves of 1 less the rest


class InstructReader:
    def __init__(self, request: DecisionRequest, engine: Engine) -> None:
        self._questions = request.questions
        self._tokenizer = engine.model.tokenizer
        self._encoder = Encoder(engine.chat)
        self._forks: dict[str, list[Fork]] = {}
        self.shared = self._encoder.shared(as_text(request.state))
        self.with_prior = {name for name, one in self._questions.items() if one.type != "noul"}
        self.blank = self._encoder.shared(BLANK_TEXT) if self.with_prior else []

    def readouts(self) -> Iterator[Readout]:
        for name, question in self._questions.items():
            wording = word(question)
            answers = [self._tokenizer.encode_plain(text) for text in wording.answers]
            if len(set(map(tuple, answers))) < len(answers):  # a tokenizer may normalise text
                rule = f"two criteria of question {reprlib.repr(name)} are the same to this model"
                raise InvalidRequest(f"{rule}; reword one", "questions")
            forks = self._forks[name] = find_forks(answers)
            for text in wording.questions:
                asked = self._encoder.question(text)
                yield from (Readout(name, asked + f.path, tuple(f.onward)) for f in forks)

    def probabilities(self, name: str, read: Logprobs, prior: Logprobs | None) -> list[float]:
        forks = self._forks[name]
        if prior is None and len(read) == len(forks):
            return probabilities(forks, iter(read))
        scores = _mean_logprobs(forks, read)
        if prior:
            pairs = zip(scores, _mean_logprobs(forks, prior), strict=True)
            scores = [score - PRIOR_WEIGHT * of_blank for score, of_blank in pairs]
        return softmax(scores)


def _mean_logprobs(forks: Sequence[Fork], read: Logprobs) -> list[float]:
    """Of each answer, over the orders. `read` has each order's forks in turn."""
    rest, orders = iter(read), len(read) // len(forks)
    each = [probabilities(forks, islice(rest, len(forks))) for _ in range(orders)]
    return [
        math.fsum(math.log(p or _LEAST_PROBABILITY) for p in shares) / orders
        for shares in zip(*each, strict=True)
    ]
