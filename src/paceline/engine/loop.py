"""The step loop. Only the engine's thread changes anything here, so there are no locks."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable

from paceline.engine.decoding.masks import Masks
from paceline.engine.drafting.draft_model import DraftModel
from paceline.engine.drafting.forced import Forced
from paceline.engine.drafting.lookup import Lookup
from paceline.engine.open_request import OpenRequest
from paceline.engine.outputs import Delta, Ending, Listener, Report
from paceline.errors import Aborted, PacelineError, StepFailed
from paceline.records import Limit, StepResult
from paceline.runners import Runner
from paceline.scheduling import PlannedStep, Request, Scheduler, Work
from paceline.scheduling.speculation import Proposer, Speculator
from paceline.telemetry.observer import Observer

_log = logging.getLogger(__name__)

_NewToken = tuple[OpenRequest, Delta, bool]  # and whether it is its sequence's last in the step


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        observer: Observer,
        vocab_size: int,
        post: Callable[[Callable[[], None]], None],
        on_end: Callable[[], None],
        draft_model: DraftModel | None,
    ) -> None:
        """`post` has this thread call a function between steps. `on_end` is called once for each
        request, before its listener hears of the ending."""
        self.failed_steps_in_a_row = 0
        self.scheduler = scheduler
        self._observer = observer
        self._on_end = on_end
        self._masks = Masks(vocab_size, post, self.abort)
        self._open: dict[str, OpenRequest] = {}
        self._reports: defaultdict[Listener, Report] = defaultdict(list)
        self._work = Work()  # of the latest step
        self._use(runner, draft_model)

    def wake(self) -> None:
        """The thread has been idle, or in another model's step, and that time is not ours."""
        self._observer.lap(None)

    def turn(self, most_seconds: float = math.inf) -> bool:
        """Run one step, if there is one to run."""
        step = self.scheduler.plan(time.monotonic(), self._add_masks_and_drafts, most_seconds)
        self._before_step(step)
        if step is None:
            return False
        try:
            result = self.runner.run(step)
        except Exception as error:
            self._fail(step, error)
            return True
        now = self._observer.lap("run")
        deltas = self._detokenize(step, result)  # first, because a stop string ends a sequence
        self._speculator.learn(result)
        ended = self.scheduler.commit(step, result, now)
        self._observer.on_commit(step, ended, now, self.runner.seconds())
        self._after_step(step, deltas, ended)
        return True

    def add(self, opened: OpenRequest) -> None:
        self._open[opened.request.id] = opened
        self.scheduler.add(opened.request)
        self._masks.add(opened)
        self._observer.on_arrival(opened.request)

    def abort(self, request_id: str, error: PacelineError) -> None:
        if opened := self._open.get(request_id):
            self._end(self.scheduler.abort(opened.request, time.monotonic()), error)

    def expected_seconds(self) -> float:
        """What the latest step should take. This only reads, so any thread may ask."""
        return self.scheduler.cost.seconds(self._work)

    def close(self, error: PacelineError) -> None:
        """End every request, without the scheduler or the observer: either may be what broke."""
        for opened in list(self._open.values()):
            self._report_ending(opened, error)
        self._send_reports()
        self._masks.close()
        self._close_runners()

    # Beside other models.

    def pause(self) -> None:
        """The next step is not ours, so what the last one produced must not wait for it."""
        self.wake()
        self._before_step(None)

    def sit_out(self, reason: Limit, start: float, end: float) -> None:
        if self._open:
            self.scheduler.sit_out((it.request for it in self._open.values()), reason, start, end)

    def unload(self) -> None:
        """Give back the weights and the cache. Open requests wait for `load`."""
        self.scheduler.drop_cache()
        self._close_runners()

    def load(self, runner: Runner, draft_model: DraftModel | None) -> None:
        self._observer.on_load()
        self._use(runner, draft_model)

    def abort_all(self, error: PacelineError) -> None:
        for request_id in list(self._open):
            self.abort(request_id, error)

    def _use(self, runner: Runner, draft_model: DraftModel | None) -> None:
        self.runner, self._draft_model, self.is_loaded = runner, draft_model, True
        proposers: list[Proposer] = [Forced(), Lookup(), *filter(None, [draft_model])]
        self._speculator = Speculator(self.scheduler, proposers)

    def _close_runners(self) -> None:
        self.is_loaded = False
        if self._draft_model:
            self._draft_model.runner.close()
        self.runner.close()

    # One step.

    def _add_masks_and_drafts(self, step: PlannedStep) -> None:
        self._masks.apply(step)
        if self.scheduler.config.speculation:
            if self._draft_model:  # it takes milliseconds, which the last tokens need not wait for
                self._send_reports()
            self._speculator.add_drafts(step, self._masks.admit_draft)

    def _before_step(self, step: PlannedStep | None) -> None:
        if step:
            self._work = step.work
        self._observer.on_plan()
        # The last step's tokens go out only now. The runner is about to let go of the GIL, so
        # the threads that this wakes work beside the step, and not in the way of planning it.
        self._send_reports()
        self._observer.lap("deliver")

    def _detokenize(self, step: PlannedStep, result: StepResult) -> list[_NewToken]:
        """Turn the new tokens into text, and add the answers that they end to `result.stopped`."""
        deltas = []
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            opened = self._open[sequence.request.id]
            if not opened.answers:  # it ends in vectors
                if row.readout is not None:
                    opened.vectors[sequence.index] = result.vectors[sequence.id]
                continue
            answer = opened.answers[sequence.index]
            if row.prompt_logprobs is not None:
                answer.score_prompt(row.start, result.prompt_logprobs[sequence.id])
            if row.readout is not None:
                tokens, logprobs = result.tokens[sequence.id], result.logprobs.get(sequence.id)
                for index, token in enumerate(tokens):
                    delta = answer.push(token, logprobs[index] if logprobs else None)
                    deltas.append((opened, delta, answer.stopped or index + 1 == len(tokens)))
                    if answer.stopped:
                        result.stopped.add(sequence.id)
                        del tokens[index + 1 :]
        self._observer.lap("deliver")
        return deltas

    def _after_step(self, step: PlannedStep, deltas: list[_NewToken], ended: list[Request]) -> None:
        self.failed_steps_in_a_row = 0
        for opened, delta, is_last in deltas:
            finished = is_last and opened.request.sequences[delta.index].finish_reason
            ready = opened.finish_answer(delta) if finished else delta
            if ready and opened.stream:
                self._reports[opened.listener].append((opened.request.id, ready))
        self._end(ended)
        self._masks.advance(step)
        self._observer.lap("deliver")

    def _fail(self, step: PlannedStep, cause: Exception) -> None:
        # A runner sees no text, so unlike other errors its message can be logged.
        _log.error("A step of %d sequences failed: %s", len(step.rows), cause, exc_info=cause)
        self.failed_steps_in_a_row += 1
        self._observer.on_failed_step()
        error = StepFailed(f"the model's step failed with {type(cause).__name__}; see the log")
        self._end(self.scheduler.fail(step, self._observer.lap("run")), error)

    def _end(self, ended: list[Request], error: PacelineError | None = None) -> None:
        """Under `static`, one request's failure can release others that had finished."""
        for request in ended:
            opened = self._open[request.id]
            if error and request.outcome != "finished":
                self._observer.on_ending(
                    request, "aborted" if isinstance(error, Aborted) else "failed"
                )
                self._report_ending(opened, error)
            else:
                completion = opened.completion(time.monotonic())
                reasons = [choice.finish_reason for choice in completion.choices]
                self._observer.on_ending(request, "completed", reasons)
                self._report_ending(opened, completion)

    def _report_ending(self, opened: OpenRequest, ending: Ending) -> None:
        del self._open[opened.request.id]
        self._masks.remove(opened.request)
        self._speculator.forget(opened.request)
        self._reports[opened.listener] += opened.last_events(ending)
        opened.request.sequences.clear()  # or the cycle keeps its tokens until a collection
        self._on_end()

    def _send_reports(self) -> None:
        while self._reports:
            listener, report = self._reports.popitem()
            listener(report)
