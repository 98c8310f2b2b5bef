"""One decision request, on its way to the engine and back."""

import logging
import reprlib
from weakref import WeakSet

from paceline.engine.engine import Engine
from paceline.engine.inputs.params import SamplingParams
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Completion
from paceline.errors import ContextExceeded, InvalidRequest
from paceline.protocols.decisions.answers import answer
from paceline.protocols.decisions.labels import Fork, find_forks, probabilities
from paceline.protocols.decisions.prompt import Encoder, word
from paceline.protocols.decisions.requests import AnyQuestion, DecisionRequest, as_text
from paceline.protocols.decisions.shapes import DecisionReply
from paceline.protocols.openai.endpoints import served_name
from paceline.protocols.openai.replies import timing_object

MAX_TOTAL_TOKENS = 2**23
"""Over all of a request's readouts, each of which holds its own list of the text's tokens."""

_LEAST_USEFUL_PARAMETERS = 10**9

_log = logging.getLogger(__name__)
_warned: WeakSet[Engine] = WeakSet()


class Decision:
    """Hand `submission` to the engine, and its completion to `reply`."""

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
        self._forks: dict[str, list[Fork]] = {}
        self._encoder = Encoder(engine.chat)
        self._shared = self._encoder.shared(as_text(request.state))
        self._total_tokens = 0
        readouts = [r for item in request.questions.items() for r in self._readouts(*item)]
        self.submission = Submission(
            request_id,
            self._shared,
            SamplingParams(max_tokens=1),
            received,
            background=background,
            prompt_field="state",
            branches=[tokens for tokens, _ in readouts],
            labels=[labels for _, labels in readouts],
        )
        _warn_once_if_small(engine)

    def reply(self, completion: Completion) -> DecisionReply:
        readouts = (choice.logprobs[0].labels for choice in completion.choices if choice.logprobs)
        return {
            "model": self._model_name,
            "answers": {
                name: answer(question, probabilities(self._forks[name], readouts))
                for name, question in self._questions.items()
            },
            "usage": {
                "input_tokens": completion.prompt_tokens,
                "output_tokens": 0,
                "cached_tokens": completion.cached_tokens,
            },
            "timing": timing_object(completion.timing, self.submission.received),
        }

    def _readouts(
        self, name: str, question: AnyQuestion
    ) -> list[tuple[list[int], tuple[int, ...]]]:
        """For each fork: what follows the shared text, and the tokens that may come next."""
        wording = word(question)
        asked = self._encoder.question(wording.question)
        self._check_length(name, len(asked))
        answers = [self._engine.model.tokenizer.encode_plain(text) for text in wording.answers]
        if len(set(map(tuple, answers))) < len(answers):  # a tokenizer may normalise text
            rule = f"two criteria of question {reprlib.repr(name)} are the same to this model"
            raise InvalidRequest(f"{rule}; reword one", "questions")
        forks = self._forks[name] = find_forks(answers)
        self._check_length(name, len(asked) + max(len(fork.path) for fork in forks))
        self._total_tokens += sum(len(self._shared) + len(asked) + len(f.path) for f in forks)
        if self._total_tokens > MAX_TOTAL_TOKENS:
            rule = f"the state times the questions comes to over {MAX_TOTAL_TOKENS} tokens"
            raise InvalidRequest(f"{rule}; ask fewer questions at once", "questions")
        return [(asked + fork.path, tuple(fork.onward)) for fork in forks]

    def _check_length(self, name: str, own_tokens: int) -> None:
        tokens, most = len(self._shared) + own_tokens, self._engine.max_model_len - 1
        if tokens > most:
            raise ContextExceeded(
                f"the state and question {reprlib.repr(name)} make a prompt of {tokens} tokens, "
                f"and the context has room for {most} ({self._engine.max_model_len_flag})",
                "state",
                tokens,
                most + 1,
            )


def _warn_once_if_small(engine: Engine) -> None:
    parameters = engine.model.description.parameters
    if parameters < _LEAST_USEFUL_PARAMETERS and engine not in _warned:
        _warned.add(engine)
        _log.warning(
            "%s is asked to decide, but models under 1B parameters judge little better than "
            "chance. Use a larger one, or check this one on labelled rows with paceline decide.",
            engine.model.name,
        )
