"""The engine as other threads see it. Only messages cross to its thread, and reports back."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from paceline.config import EngineConfig
from paceline.engine.decoding.compiler import Compiler
from paceline.engine.inputs.logprob_limit import answer_room
from paceline.engine.inputs.params import draws
from paceline.engine.inputs.prompts import Prompts
from paceline.engine.inputs.submission import Submission
from paceline.engine.loop import StepLoop
from paceline.engine.outputs import Listener
from paceline.engine.progress import Progress
from paceline.errors import InvalidRequest, Overloaded, PacelineError, Unavailable
from paceline.models import Model
from paceline.records import Draw
from paceline.runners import Runner
from paceline.scheduling import Request, Scheduler, StepCost
from paceline.settings import Settings

STALL_SECONDS = 30.0
_STALL_FACTOR = 20  # times what the step should take, for models whose steps are slow by nature
_FAILED_STEPS_IN_A_ROW = 3

_log = logging.getLogger(__name__)


class Engine:
    """Any thread may call any method, and none but `close` waits for a step."""

    def __init__(
        self, model: Model, settings: Settings, config: EngineConfig, cost: StepCost, runner: Runner
    ) -> None:
        scheduler = Scheduler(config, cost)
        self.model = model
        self.settings = settings  # as they were given
        self.config = config
        self.max_model_len = config.max_model_len
        self.max_model_len_flag = scheduler.max_length_flag
        self.prompts = Prompts(model, self.max_model_len)
        self.compiler = Compiler(model)
        self.starting_cost = scheduler.cost
        self._messages: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        vocab_size = model.description.vocab_size
        self.loop = StepLoop(scheduler, runner, vocab_size, self._messages.put, self._count_ending)
        self.stats = self.loop.stats
        self.history = self.loop.history
        self.device = runner.device
        self.open_requests = 0
        self._scheduler = scheduler
        self._refusal: str | None = None  # why no more requests are taken
        # Reentrant, because the garbage collector can close an engine from inside any thread.
        self._admission = threading.RLock()
        self._turn_began: float | None = None
        self._thread = threading.Thread(target=self._serve, name="paceline-engine", daemon=True)
        self._thread.start()

    def check(self, submission: Submission) -> None:
        """Raise `InvalidRequest` if this engine could never serve the request."""
        self._request(submission)
        if submission.grammar:
            self.compiler.check(submission.grammar)

    def check_room(self) -> None:
        """Raise `Unavailable` or `Overloaded` if a request would be refused just now."""
        if reason := self._refusal or self.stall():
            raise Unavailable(reason)
        if self.config.queue_is_full(self.open_requests):
            limit = self.config.max_concurrent_requests
            raise Overloaded(f"{limit} requests are already running or queued; try again shortly")

    def submit(self, submission: Submission, listener: Listener) -> None:
        """Refuse a request at once, or see to it that `listener` is told of exactly one ending."""
        progress = Progress(submission, self._request(submission), listener, self.model)
        if submission.grammar and not progress.guide:
            progress.guide = self.compiler.compile(submission.grammar).result()
        with self._admission:
            self.check_room()
            self.open_requests += 1
            progress.request.arrival = time.monotonic()  # in the lock, so arrivals are in order
            self._messages.put(partial(self.loop.add, progress))

    def abort(self, request_id: str, error: PacelineError) -> None:
        """End a request with `error` before the next step, unless it has ended by then."""
        self._messages.put(partial(self.loop.abort, request_id, error))

    def stall(self) -> str | None:
        """What to tell people if the present step has taken far longer than it should."""
        began = self._turn_began
        seconds = 0.0 if began is None else time.monotonic() - began
        if seconds < STALL_SECONDS or seconds < _STALL_FACTOR * self.loop.expected_seconds():
            return None
        return f"the engine has made no progress for {seconds:.0f} s"

    def trouble(self) -> str | None:
        """Why requests are better sent elsewhere, or None if all is well."""
        failures = self.stats.failed_steps_in_a_row
        failing = (
            f"the last {failures} steps failed" if failures >= _FAILED_STEPS_IN_A_ROW else None
        )
        return self._refusal or self.stall() or failing

    def refuse_more(self, reason: str) -> None:
        """Take no more requests. Those that are open carry on."""
        with self._admission:
            self._refusal = self._refusal or reason

    def close(self) -> None:
        """End the open requests and free the model, once the present step is over."""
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
        questions = submission.questions
        # Each prompt of a list draws as it would alone.
        prompts = submission.branches or [submission.prompt]
        own_draws = [draw for _ in prompts for draw in draws(params, self.model.sampling_defaults)]
        request = Request(
            submission.id,
            submission.prompt,
            [Draw(labels=question.labels) for question in questions] or own_draws,
            # The scheduler cuts the answer to the room left.
            max_tokens=1 if questions else answer_room(submission, self.max_model_len),
            branches=[question.tokens for question in questions] or submission.branches,
            prompt_logprobs=params.prompt_logprobs,
            arrival=submission.received,
            background=submission.background,
            user=submission.user,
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

    def _serve(self) -> None:
        try:
            self._run_until_closed()
        except Exception:
            _log.exception("The engine has stopped because of a bug.")
            self.refuse_more("the engine has stopped because of a bug; see the log")
            self._turn_away_the_unread()
        self._turn_began = None
        self.loop.end_all(Unavailable(self._refusal))
        self.loop.runner.close()

    def _run_until_closed(self) -> None:
        busy = False
        while True:
            while not (busy and self._messages.empty()):
                message = self._messages.get()  # an idle engine sleeps here, with no timeout
                if message is None:
                    return
                if not busy:
                    self.stats.lap(None)
                message()
                busy = True
            self._turn_began = time.monotonic()
            busy = self.loop.turn()
            self._turn_began = None

    def _turn_away_the_unread(self) -> None:
        """Requests that were accepted during the fatal step are owed an ending too."""
        while not self._messages.empty():
            message = self._messages.get()
            if message is not None:
                with contextlib.suppress(Exception):
                    message()
