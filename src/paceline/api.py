"""The Python API: the server's own engine, with no HTTP."""

import os
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from functools import partial
from numbers import Integral
from queue import Empty, SimpleQueue
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from paceline.constraints import Count, checked_field
from paceline.engine import DEFAULT_MODEL
from paceline.engine.engine import Engine
from paceline.engine.inputs.conversation import Effort, Message
from paceline.engine.inputs.params import SamplingParams
from paceline.engine.inputs.submission import Submission
from paceline.engine.launch import launch
from paceline.engine.outputs import Completion, Delta, Report
from paceline.errors import Aborted, InvalidRequest, PacelineError, Unavailable
from paceline.protocols.decisions import Decision, DecisionRequest
from paceline.protocols.embeddings.replies import ranked
from paceline.protocols.embeddings.requests import is_one_input
from paceline.protocols.embeddings.shapes import RankedDocument
from paceline.protocols.openai.forms import ChatOptions
from paceline.protocols.wire import checked_object
from paceline.settings import OPTIONS, Settings

Params = SamplingParams | Sequence[SamplingParams] | None

_WATCH_SECONDS = 0.5
_TEXTS_IN_A_REQUEST = 32  # few, so that even texts of 32,768 tokens stay inside its limits


class ChatKeywords(TypedDict, total=False):
    """Each means what it does in `POST /v1/chat/completions`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: Effort | None
    thinking_token_budget: int | None
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None


class LLM:
    """A model in memory. Calls from any number of threads share its batches.

    `settings` are the options of `paceline serve`, as in `LLM(model, max_num_seqs=8)`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        self._launched = launch(model, _for_one_process(settings))
        self._close = weakref.finalize(self, self._launched.close)

    @property
    def _engine(self) -> Engine:
        self._launched.check_process()
        return self._launched

    @overload
    def generate(self, prompt: str | list[int], params: Params = None) -> Completion: ...
    @overload
    def generate(
        self, prompt: list[str] | list[list[int]], params: Params = None
    ) -> list[Completion]: ...

    def generate(self, prompt: Any, params: Params = None) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of prompts gives a list, in its order."""
        if _is_list_without(Integral, prompt):
            return self._complete_all(prompt, params, None)
        return self._complete([self._submission(prompt, params, None)])[0]

    @overload
    def chat(
        self, messages: Sequence[Message], params: Params = None, **options: Unpack[ChatKeywords]
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Sequence[Sequence[Message]],
        params: Params = None,
        **options: Unpack[ChatKeywords],
    ) -> list[Completion]: ...

    def chat(
        self, messages: Any, params: Params = None, **options: Unpack[ChatKeywords]
    ) -> Completion | list[Completion]:
        """Answer a conversation. A list of conversations gives a list, in its order."""
        chat = _chat_options(options)
        if _is_list_without(Mapping | str, messages):
            return self._complete_all(messages, params, chat)
        return self._complete([self._submission(messages, params, chat)])[0]

    def stream(
        self,
        prompt: str | list[int] | Sequence[Message],
        params: SamplingParams | None = None,
        **options: Unpack[ChatKeywords],
    ) -> Generator[Delta, None, None]:
        """The answer to one prompt or conversation, a token at a time.

        A bad request raises at once. Work starts with the first `next`, and stops when the
        generator is closed or dropped.
        """
        given: Any = prompt
        is_chat = isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)
        if options and not is_chat:
            raise InvalidRequest(f"{min(options)} needs a conversation, not a prompt", min(options))
        chat = _chat_options(options) if is_chat else None
        return self._deltas(self._submission(given, params, chat, stream=True))

    def decide(self, state: Any, questions: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Answer named questions about a text or some JSON data, as `POST /v1/systemone` does."""
        request = DecisionRequest.of({"state": state, "questions": questions})
        decision = Decision(request, self._engine, uuid.uuid4().hex, time.monotonic())
        if prior := decision.prior():
            decision.take_prior(self._complete([prior])[0])
        return dict(decision.reply(self._complete([decision.submission])[0]))

    def embed(
        self,
        texts: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """The vector of a text or of its token ids. A list of those gives a row for each."""
        self._engine.model.require("embed")
        texts = _as_list(texts)
        is_one = is_one_input(texts)
        options: dict[str, Any] = {"prompt_name": prompt_name, "dimensions": dimensions}
        submit = partial(self._engine.texts.embedding, truncate=truncate, field="texts", **options)
        done = self._pool([texts] if is_one else texts, submit, background=not is_one)
        none = np.empty((0, dimensions or self._engine.texts.dimensions), np.float32)
        vectors = np.concatenate([none, *(each.vectors for each in done)])
        return vectors[0] if is_one else vectors

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[RankedDocument]:
        """Each document's `index` and its `relevance_score` from 0 to 1, with the best first."""
        self._engine.model.require("rerank")
        if not isinstance(documents := _as_list(documents), list):
            raise InvalidRequest("documents must be a list of texts", "documents")
        top_n = top_n if top_n is None else checked_field("top_n", Count, top_n)
        submit = partial(self._engine.texts.reranking, query, truncate=truncate)
        done = self._pool(documents, submit, background=False)
        scores = [score for each in done for score in each.scores]
        return ranked(self._engine.texts.relevance(scores))[:top_n]

    def close(self) -> None:
        """Free the model. Calls that are under way raise `PacelineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submission(
        self, prompt: Any, params: object, chat: ChatOptions | None, **how: Any
    ) -> Submission:
        """With `chat`, the prompt is a list of messages."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            rule = f"params must be a SamplingParams, not a {type(params).__name__}"
            raise InvalidRequest(rule, "params")
        engine, name, now = self._engine, uuid.uuid4().hex, time.monotonic()
        if chat:
            submission = engine.chat.submission(chat.conversation(prompt), params, name, now, **how)
        else:
            submission = Submission(name, engine.prompts.from_text(prompt), params, now, **how)
        engine.check(submission)
        return submission

    def _pool(
        self, texts: Sequence[Any], submit: Callable[..., Submission], background: bool
    ) -> list[Completion]:
        """Any number of texts, as requests for a few each. All are checked before any runs."""
        submissions = [
            submit(
                list(texts[at : at + _TEXTS_IN_A_REQUEST]),
                uuid.uuid4().hex,
                time.monotonic(),
                background=background,
                first_index=at,
            )
            for at in range(0, len(texts), _TEXTS_IN_A_REQUEST)
        ]
        return self._complete(submissions)

    def _complete_all(
        self, prompts: Sequence[Any], params: Params, chat: ChatOptions | None
    ) -> list[Completion]:
        """Every prompt is checked before any runs, so a bad one at the end wastes no work."""
        each = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidRequest(
                f"{len(each)} params were given for {len(prompts)} prompts", "params"
            )
        submissions = []
        for at, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                submissions.append(self._submission(prompt, own, chat, background=True))
            except InvalidRequest as error:
                raise InvalidRequest(f"item {at} of the list: {error}", error.field) from None
        return self._complete(submissions)

    def _complete(self, submissions: list[Submission]) -> list[Completion]:
        """Keep a window of requests open, so that a long list fills the batch but not the queue."""
        window = self._engine.config.request_window
        reports: SimpleQueue[Report] = SimpleQueue()
        done: dict[str, Completion] = {}
        sent = 0
        try:
            while len(done) < len(submissions):
                for submission in submissions[sent : len(done) + window]:
                    sent += 1
                    self._submit(submission, reports)
                for request_id, ending in self._next(reports):
                    if isinstance(ending, PacelineError):
                        raise ending
                    assert isinstance(ending, Completion)
                    done[request_id] = ending
        finally:  # after an error or Ctrl-C, nobody is waiting for the rest
            for submission in submissions[:sent]:
                if submission.id not in done:
                    self._launched.abort(submission.id, Aborted("the call was interrupted"))
        return [done[submission.id] for submission in submissions]

    def _deltas(self, submission: Submission) -> Generator[Delta, None, None]:
        reports: SimpleQueue[Report] = SimpleQueue()
        try:
            self._submit(submission, reports)
            while True:
                for _, event in self._next(reports):
                    if isinstance(event, PacelineError):
                        raise event
                    if isinstance(event, Completion):
                        return
                    yield event
        finally:
            self._launched.abort(submission.id, Aborted("the stream was closed"))

    def _next(self, reports: SimpleQueue[Report]) -> Report:
        """A stuck engine cannot end its own requests."""
        while True:
            try:
                return reports.get(timeout=_WATCH_SECONDS)
            except Empty:
                if stall := self._engine.stall():
                    raise Unavailable(stall) from None

    def _submit(self, submission: Submission, reports: SimpleQueue[Report]) -> None:
        submission.received = time.monotonic()  # its timing starts now, not when it was checked
        self._engine.submit(submission, reports.put)


def _chat_options(given: Mapping[str, Any]) -> ChatOptions:
    for name in given.keys() - ChatKeywords.__annotations__.keys():
        raise TypeError(f"a chat has no option {name!r}; sampling options go in SamplingParams")
    return ChatOptions.validated(checked_object(given))


def _for_one_process(given: Mapping[str, Any]) -> Settings:
    """The variables may be meant for a server beside this program, so they get only a warning."""
    settings = Settings.from_env(**given)
    for name, alone in (("replicas", 1), ("ray_address", None)):
        if getattr(settings, name) in (None, alone):
            continue
        if given.get(name) is not None:
            raise PacelineError(
                f"LLM runs in this one process; {name} is for paceline serve, batch and decide"
            )
        variable = OPTIONS[name].variable
        warnings.warn(f"LLM runs in this one process, whatever {variable} says", stacklevel=3)
    return settings


def _as_list(given: Any) -> Any:
    """A NumPy array, a table's column or a generator stands for the list of its items."""
    is_ordered = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | Set)
    return list(given) if is_ordered else given


def _is_list_without(kind: Any, value: object) -> bool:
    """Whether `value` is a list of prompts, as opposed to one prompt made of `kind`."""
    return isinstance(value, list | tuple) and not (value and isinstance(value[0], kind))
