"""The engine as other threads see it. Only messages cross to its thread, and reports back."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from paceline.config import EngineConfig
from paceline.engine.decoding.compiler import GrammarCompiler
from paceline.engine.drafting.draft_model import DraftModel
from paceline.engine.inputs.chat import Chat
from paceline.engine.inputs.logprob_limit import max_answer_tokens
from paceline.engine.inputs.params import draws
from paceline.engine.inputs.prompts import Prompts
from paceline.engine.inputs.submission import Submission
from paceline.engine.loop import StepLoop
from paceline.engine.open_request import OpenRequest
from paceline.engine.outputs import Listener
from paceline.engine.watchdog import Watchdog
from paceline.errors import InvalidRequest, Overloaded, PacelineError, Unavailable
from paceline.models import Model
from paceline.records import Draw
from paceline.runners import Runner
from paceline.scheduling import Request, Scheduler, StepCost, Targets
from paceline.settings import Settings
from paceline.telemetry.observer import Observer

_FAILED_STEPS_TO_BE_UNWELL = 3  # in a row
FAILED_STEPS_TO_GIVE_UP = 20

_FORKED = (
    "the model was loaded before this process was forked, and its threads did not come along; "
    "load it in the child process, or use multiprocessing's spawn method"
)

_log = logging.getLogger(__name__)
_never_freed: list["Engine"] = []


class Engine:
    """Any thread may call any method, and none but `close` waits for a step."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        config: EngineConfig,
        cost: StepCost,
        runner: Runner,
        draft_model: DraftModel | None = None,
    ) -> None:
        scheduler = Scheduler(config, cost, runner.layout)
        self.model = model
        self.settings = settings  # as they were given
        self.config = config
        self.max_model_len = config.max_model_len
        self.max_model_len_flag = scheduler.max_length_flag
        self.prompts = Prompts(model, self.max_model_len)
        self.chat = Chat(model.tokenizer, self.prompts)
        self.compiler = GrammarCompiler(model)
        self.device, self.instruction_set = runner.device, runner.instruction_set
        self.cache_layout = runner.layout
        self.open_requests = 0
        self.failure: Future[str] = Future()  # says why, if the engine stops for good unasked
        self._scheduler = scheduler
        self._observer = observer = Observer(scheduler)
        self.stats, self.history = observer.stats, observer.history
        self._messages: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        vocab_size, post = model.description.vocab_size, self._messages.put
        self._loop = StepLoop(
            scheduler, runner, observer, vocab_size, post, self._count_ending, draft_model
        )
        self._refusal: str | None = None  # why no more requests are taken
        # Reentrant, because the garbage collector can close an engine from inside any thread.
        self._admission = threading.RLock()
        self._pid = os.getpid()
        self._watchdog = Watchdog(self._loop.expected_seconds, self._give_up)
        self._thread = threading.Thread(target=self._serve, name="paceline-engine", daemon=True)
        self._thread.start()

    @property
    def cost(self) -> StepCost:
        """As it has been measured so far."""
        return self._scheduler.cost

    @property
    def targets(self) -> Targets:
        return self._scheduler.targets

    def check_process(self) -> None:
        """Raise in a forked child, where anything that waits for another thread would hang."""
        if os.getpid() != self._pid:
            raise Unavailable(_FORKED)

    def check(self, submission: Submission) -> None:
        """Raise `InvalidRequest` if this engine could never serve the request."""
        self._request(submission)
        if submission.grammar:
            self.compiler.check(submission.grammar)

    def check_available(self) -> None:
        """Raise `Unavailable` or `Overloaded` if a request would be refused just now."""
        if reason := self._refusal or self.stall():
            raise Unavailable(reason)
        if self.config.queue_is_full(self.open_requests):
            limit = self.config.max_concurrent_requests
            raise Overloaded(f"{limit} requests are already running or queued; try again shortly")

    def submit(self, submission: Submission, listener: Listener) -> None:
        """Refuse a request at once, or see to it that `listener` is told of exactly one ending."""
        opened = OpenRequest(submission, request := self._request(submission), listener, self.model)
        if submission.grammar and not opened.matcher:
            opened.matcher = self.compiler.compile(submission.grammar).result()
        with self._admission:
            self.check_available()
            self.open_requests += 1
            request.arrival = time.monotonic()  # in the lock, so that arrivals are in order
            request.intake_seconds = request.arrival - submission.received
            self._messages.put(partial(self._loop.add, opened))

    def abort(self, request_id: str, error: PacelineError) -> None:
        """End a request with `error` before the next step, unless it has ended by then."""
        self._messages.put(partial(self._loop.abort, request_id, error))

    def stall(self) -> str | None:
        """What to tell people if the present step has taken far longer than it should."""
        return self._watchdog.stall()

    def trouble(self) -> str | None:
        """Why requests are better sent elsewhere, or None if all is well."""
        failures = self._loop.failed_steps_in_a_row
        failing = (
            f"the last {failures} steps failed" if failures >= _FAILED_STEPS_TO_BE_UNWELL else None
        )
        return self._refusal or self.stall() or failing

    def refuse_more(self, reason: str) -> None:
        """Take no more requests. Those that are open carry on."""
        with self._admission:
            self._refusal = self._refusal or reason

    def close(self) -> None:
        """End the open requests and free the model, once the present step is over."""
        if os.getpid() != self._pid:
            _never_freed.append(self)  # that would wait for threads that only the parent has
            return
        self.refuse_more("the model has been closed")
        self._messages.put(None)
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            if self.stall():
                return
            self._thread.join(0.1)

    def _request(self, submission: Submission) -> Request:
        params = submission.params
        self.prompts.token_ids(params.logit_bias, "logit_bias")
        self.prompts.token_ids(params.stop_token_ids, "stop_token_ids")
        # Each prompt of a list draws as it would alone.
        prompts = () if submission.labels else submission.branches or [submission.prompt]
        own_draws = [draw for _ in prompts for draw in draws(params, self.model.sampling_defaults)]
        if submission.frequency_as_share:
            own_draws = [replace(draw, frequency_as_share=True) for draw in own_draws]
        request = Request(
            submission.id,
            submission.prompt,
            own_draws or [Draw(labels=labels) for labels in submission.labels],
            max_answer_tokens(submission, self.max_model_len),
            submission.received,
            background=submission.background,
            scope=submission.scope,
            branches=submission.branches,
            is_decision=bool(submission.labels),
            prompt_logprobs=params.prompt_logprobs,
        )
        try:
            self._scheduler.check(request)
        except InvalidRequest as error:
            error.field = submission.prompt_field if error.field == "prompt" else error.field
            raise
        return request

    def _count_ending(self) -> None:
        with self._admission:
            self.open_requests -= 1

    def _give_up(self, reason: str) -> None:
        """Only a new process can mend this, so whoever owns the engine is told to end."""
        self.refuse_more(reason)
        with contextlib.suppress(InvalidStateError):
            self.failure.set_result(reason)

    def _serve(self) -> None:
        try:
            self._run_until_closed()
        except BaseException:  # a panic in a Rust library is no `Exception`
            _log.exception("The engine has stopped because of a bug.")
            self._give_up("the engine has stopped because of a bug; see the log")
        self._turn_away_the_unread()
        self._loop.close(Unavailable(self._refusal))
        self._watchdog.close()
        self.compiler.close()

    def _run_until_closed(self) -> None:
        busy = False
        while (failures := self._loop.failed_steps_in_a_row) < FAILED_STEPS_TO_GIVE_UP:
            while not (busy and self._messages.empty()):
                self._watchdog.restart(busy)
                message = self._messages.get()  # an idle engine sleeps here, with no timeout
                if message is None:
                    return
                if not busy:
                    self._observer.lap(None)
                message()
                busy = True
            self._watchdog.restart(busy)
            busy = self._loop.turn()
        self._give_up(f"the last {failures} steps failed; see the log")

    def _turn_away_the_unread(self) -> None:
        """Requests that were accepted during the fatal step are owed an ending too."""
        while not self._messages.empty():
            message = self._messages.get()
            if message is not None:
                with contextlib.suppress(Exception):
                    message()
