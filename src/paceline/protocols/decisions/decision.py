"""One decision request, on its way to the engine and back."""

import logging
import reprlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from weakref import WeakSet

from paceline.engine.engine import Engine
from paceline.engine.inputs.params import SamplingParams
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Completion
from paceline.errors import ContextExceeded, InvalidRequest
from paceline.protocols.decisions import priors
from paceline.protocols.decisions.answers import answer
from paceline.protocols.decisions.readers.instruct import InstructReader
from paceline.protocols.decisions.readers.reader import Logprobs, Reader, Readout
from paceline.protocols.decisions.readers.trained import TrainedReader
from paceline.protocols.decisions.requests import DecisionRequest
from paceline.protocols.decisions.shapes import DecisionReply
from paceline.protocols.openai.endpoints import served_name
from paceline.protocols.openai.replies import timing_object

MAX_TOTAL_TOKENS = 2**23
"""Over all of a request's readouts, each of which holds its own list of the text's tokens."""

_LEAST_USEFUL_PARAMETERS = 10**9

_log = logging.getLogger(__name__)
_warned: WeakSet[Engine] = WeakSet()


class Decision:
    """Hand `submission` to the engine, and its completion to `reply`.

    Before that, do the same with `prior` and `take_prior`, if there is one.
    """

    def __init__(
        self,
        request: DecisionRequest,
        engine: Engine,
        request_id: str,
        received: float,
        background: bool = False,
    ) -> None:
        """Raises `InvalidRequest` if this engine cannot serve the request."""
        self._engine = engine
        # Clients of jev ask for `jev-latest` or one of its versions, whatever is behind it.
        is_alias = request.model.startswith("jev-")
        self._model_name = served_name(engine, None if is_alias else request.model)
        self._questions = request.questions
        config = engine.model.decision_config
        self._reader: Reader = (
            TrainedReader(request, engine, config) if config else InstructReader(request, engine)
        )
        self._readouts: dict[str, list[Readout]] = {name: [] for name in request.questions}
        for readout in self._within_limits(self._reader.readouts()):
            self._readouts[readout.question].append(readout)
        self._request = partial(
            Submission,
            params=SamplingParams(max_tokens=1),
            received=received,
            background=background,
            prompt_field="state",
        )
        self.submission = self._submission(request_id, self._reader.shared, self._questions)
        with_prior = (name for name in self._questions if name in self._reader.with_prior)
        self._keys = {name: priors.key_of(self._readouts[name]) for name in with_prior}
        self._priors: dict[str, Logprobs | None] = dict.fromkeys(self._keys)
        if not config:
            _warn_once_if_small(engine)

    def prior(self) -> Submission | None:
        """The questions about a blank text whose answers the engine does not remember, if any."""
        for name in self._unknown():
            self._priors[name] = priors.recall(self._engine, self._keys[name])
        if not (unknown := self._unknown()):
            return None
        return self._submission(f"{self.submission.id}-prior", self._reader.blank, unknown)

    def take_prior(self, completion: Completion) -> None:
        for name, read in self._by_question(completion, self._unknown()).items():
            self._priors[name] = read
            priors.remember(self._engine, self._keys[name], read)

    def reply(self, completion: Completion) -> DecisionReply:
        assert not self._unknown()
        answers = {}
        for name, read in self._by_question(completion, self._questions).items():
            shares = self._reader.probabilities(name, read, self._priors.get(name))
            answers[name] = answer(self._questions[name], shares)
        return {
            "model": self._model_name,
            "answers": answers,
            "usage": {
                "input_tokens": completion.prompt_tokens,
                "output_tokens": 0,
                "cached_tokens": completion.cached_tokens,
            },
            "timing": timing_object(completion.timing, self.submission.received),
        }

    def _unknown(self) -> list[str]:
        return [name for name, prior in self._priors.items() if prior is None]

    def _submission(self, request_id: str, shared: list[int], names: Iterable[str]) -> Submission:
        readouts = [readout for name in names for readout in self._readouts[name]]
        branches = [readout.tokens for readout in readouts]
        # The engine computes only the prompt once, so whatever all branches begin with joins it.
        common = _common_start(branches) if len(branches) > 1 else 0
        return self._request(
            request_id,
            shared + branches[0][:common],
            branches=[tokens[common:] for tokens in branches] if common else branches,
            labels=[readout.labels for readout in readouts],
        )

    def _by_question(self, completion: Completion, names: Iterable[str]) -> dict[str, Logprobs]:
        read = (choice.logprobs[0].labels for choice in completion.choices if choice.logprobs)
        return {name: list(islice(read, len(self._readouts[name]))) for name in names}

    def _within_limits(self, readouts: Iterator[Readout]) -> Iterator[Readout]:
        total, most = 0, self._engine.max_model_len - 1
        for readout in readouts:
            tokens = len(self._reader.shared) + len(readout.tokens)
            if tokens > most:
                raise ContextExceeded(
                    f"the state and question {reprlib.repr(readout.question)} make a prompt of "
                    f"{tokens} tokens, and the context has room for {most} "
                    f"({self._engine.max_model_len_flag})",
                    "state",
                    tokens,
                    most + 1,
                )
            total += tokens
            if total > MAX_TOTAL_TOKENS:
                rule = f"the state times the questions comes to over {MAX_TOTAL_TOKENS} tokens"
                raise InvalidRequest(f"{rule}; ask fewer questions at once", "questions")
            yield readout


def _common_start(branches: list[list[int]]) -> int:
    """Each keeps a token of its own, at which it is read."""
    first, last = min(branches), max(branches)  # in sorted order, these two differ soonest
    most = min(map(len, branches)) - 1
    return next((at for at in range(most) if first[at] != last[at]), most)


def _warn_once_if_small(engine: Engine) -> None:
    parameters = engine.model.description.parameters
    if parameters < _LEAST_USEFUL_PARAMETERS and engine not in _warned:
        _warned.add(engine)
        _log.warning(
            "%s is asked to decide, but models under 1B parameters judge little better than "
            "chance. Use a larger one, or check this one on labelled rows with paceline decide.",
            engine.model.name,
        )
