"""The engine as other threads see it. Only messages cross to its thread, and reports back."""

import time
from dataclasses import replace
from functools import cached_property, partial

from paceline.config import EngineConfig
from paceline.engine.decoding.compiler import GrammarCompiler
from paceline.engine.drafting.draft_model import DraftModel
from paceline.engine.driver import Driver
from paceline.engine.inputs.chat import Chat
from paceline.engine.inputs.logprob_limit import max_answer_tokens
from paceline.engine.inputs.params import draws
from paceline.engine.inputs.prompts import Prompts
from paceline.engine.inputs.submission import Submission
from paceline.engine.inputs.texts import Texts
from paceline.engine.loop import StepLoop
from paceline.engine.open_request import OpenRequest
from paceline.engine.outputs import Listener
from paceline.engine.sharing.loops import Member
from paceline.engine.sizing import loaded_bytes
from paceline.errors import InvalidRequest, Overloaded, PacelineError, Unavailable
from paceline.models import Model
from paceline.records import Draw
from paceline.runners import Runner
from paceline.scheduling import Request, Scheduler, StepCost, Targets
from paceline.settings import Settings
from paceline.telemetry.observer import Observer

_FAILED_STEPS_TO_BE_UNWELL = 3  # in a row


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
        member: Member | None = None,
    ) -> None:
        """A `member` of several models shares their thread, and stops and closes with them."""
        scheduler = Scheduler(config, cost, runner.layout)
        self.model = model
        self.name = settings.served_model_name or model.name  # in requests and replies
        self.settings = settings  # as they were given
        self.config = config
        self.max_model_len = config.max_model_len
        self.max_model_len_flag = scheduler.max_length_flag
        self.prompts = Prompts(model, self.max_model_len)
        self.chat = Chat(model.tokenizer, self.prompts)
        self.texts = Texts(model, self.prompts, self.max_model_len)
        self.compiler = GrammarCompiler(model)
        self.device, self.instruction_set = runner.device, runner.instruction_set
        self.cache_layout = runner.layout
        self.open_requests = 0
        self._scheduler = scheduler
        observer = Observer(scheduler)
        self.stats, self.history = observer.stats, observer.history
        self._driver = driver = member.shared.driver if member else Driver()
        self.failure = driver.failure  # says why, if the engine stops for good unasked
        vocab_size = model.description.vocab_size
        self._loop = StepLoop(
            scheduler, runner, observer, vocab_size, driver.post, self._count_ending, draft_model
        )
        driver.at_end.append(self.compiler.close)
        if member:
            member.shared.add(member, self._loop)
        else:
            driver.start(self._loop)

    @property
    def is_loaded(self) -> bool:
        """Whether its weights are in memory. If they are not, a request brings them there."""
        return self._loop.is_loaded

    @cached_property
    def memory_bytes(self) -> int:
        """What its weights and a full cache take, while it is loaded."""
        return loaded_bytes(self.config, self.model.description)

    @property
    def cost(self) -> StepCost:
        """As it has been measured so far."""
        return self._scheduler.cost

    @property
    def targets(self) -> Targets:
        return self._scheduler.targets

    def check_process(self) -> None:
        """Raise in a forked child, where anything that waits for another thread would hang."""
        self._driver.check_process()

    def check(self, submission: Submission) -> None:
        """Raise `InvalidRequest` if this engine could never serve the request."""
        self._request(submission)
        if submission.grammar:
            self.compiler.check(submission.grammar)

    def check_available(self) -> None:
        """Raise `Unavailable` or `Overloaded` if a request would be refused just now."""
        if reason := self._driver.refusal or self.stall():
            raise Unavailable(reason)
        if self.config.queue_is_full(self.open_requests):
            limit = self.config.max_concurrent_requests
            raise Overloaded(f"{limit} requests are already running or queued; try again shortly")

    def submit(self, submission: Submission, listener: Listener) -> None:
        """Refuse a request at once, or see to it that `listener` is told of exactly one ending."""
        opened = OpenRequest(submission, request := self._request(submission), listener, self.model)
        if submission.grammar and not opened.matcher:
            opened.matcher = self.compiler.compile(submission.grammar).result()
        with self._driver.admission:
            self.check_available()
            self.open_requests += 1
            request.arrival = time.monotonic()  # in the lock, so that arrivals are in order
            request.intake_seconds = request.arrival - submission.received
            self._driver.post(partial(self._loop.add, opened))

    def abort(self, request_id: str, error: PacelineError) -> None:
        """End a request with `error` before the next step, unless it has ended by then."""
        self._driver.post(partial(self._loop.abort, request_id, error))

    def stall(self) -> str | None:
        """What to tell people if the present step has taken far longer than it should."""
        return self._driver.stall()

    def trouble(self) -> str | None:
        """Why requests are better sent elsewhere, or None if all is well."""
        failures = self._loop.failed_steps_in_a_row
        failing = (
            f"the last {failures} steps failed" if failures >= _FAILED_STEPS_TO_BE_UNWELL else None
        )
        return self._driver.refusal or self.stall() or failing

    def refuse_more(self, reason: str) -> None:
        """Take no more requests. Those that are open carry on."""
        self._driver.refuse_more(reason)

    def close(self) -> None:
        """End the open requests and free the model, once the present step is over."""
        self._driver.close()

    def _request(self, submission: Submission) -> Request:
        params = submission.params
        if not submission.pooled:
            self.model.require("generate")
        self.prompts.token_ids(params.logit_bias, "logit_bias")
        self.prompts.token_ids(params.stop_token_ids, "stop_token_ids")
        readouts = [Draw(labels=labels) for labels in submission.labels]
        readouts += [Draw(pooled=pooled) for pooled in submission.pooled]
        # Each prompt of a list draws as it would alone.
        prompts = () if readouts else submission.branches or [submission.prompt]
        own_draws = [draw for _ in prompts for draw in draws(params, self.model.sampling_defaults)]
        if submission.frequency_as_share:
            own_draws = [replace(draw, frequency_as_share=True) for draw in own_draws]
        request = Request(
            submission.id,
            submission.prompt,
            own_draws or readouts,
            max_answer_tokens(submission, self.max_model_len),
            submission.received,
            background=submission.background,
            scope=submission.scope,
            branches=submission.branches,
            is_decision=bool(readouts),
            prompt_logprobs=params.prompt_logprobs,
        )
        try:
            self._scheduler.check(request)
        except InvalidRequest as error:
            error.field = submission.prompt_field if error.field == "prompt" else error.field
            raise
        return request

    def _count_ending(self) -> None:
        with self._driver.admission:
            self.open_requests -= 1
