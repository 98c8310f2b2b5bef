"""The step loop. Only the engine's thread changes anything here, so there are no locks."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable

from paceline.engine.decoding.masks import Masks
from paceline.engine.outputs import Delta, Listener, Report
from paceline.engine.progress import Progress
from paceline.errors import PacelineError, StepFailed
from paceline.records import StepResult
from paceline.runners import Runner
from paceline.scheduling import PlannedStep, Request, Scheduler, Work
from paceline.telemetry.history import History
from paceline.telemetry.stats import EngineStats

_log = logging.getLogger(__name__)


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        vocab_size: int,
        post: Callable[[Callable[[], None]], None],
        on_end: Callable[[], None],
    ) -> None:
        """`post` has this thread call a function between steps. `on_end` is called once for each
        request, before its listener hears of the ending."""
        self.runner = runner
        self.stats = EngineStats(scheduler.load())
        self.history = History(scheduler)
        self._scheduler = scheduler
        self._on_end = on_end
        self._masks = Masks(vocab_size, post, self.abort)
        self._open: dict[str, Progress] = {}
        self._reports: defaultdict[Listener, Report] = defaultdict(list)
        self._work = Work()  # of the latest step

    def add(self, progress: Progress) -> None:
        self._open[progress.request.id] = progress
        self._scheduler.add(progress.request)
        self.history.add_request(progress.request, progress.received)
        self._masks.add(progress)
        self.stats.add_arrival(progress.request, progress.received)

    def abort(self, request_id: str, error: PacelineError) -> None:
        if progress := self._open.get(request_id):
            now = time.monotonic()
            self._end(self._scheduler.abort(progress.request, now), error)

    def turn(self) -> bool:
        """Run one step, if there is one to run."""
        stats = self.stats
        step = self._scheduler.plan(time.monotonic())
        if step and self._masks:
            self._masks.apply(step)
        stats.load = self._scheduler.load()
        stats.lap("plan")
        # The last step's tokens go out only now. The runner is about to let go of the GIL, so
        # the threads that this wakes work beside the step, and not in the way of planning it.
        self._send_reports()
        stats.lap("deliver")
        if step is None:
            return False
        self._work = step.work
        try:
            result = self.runner.run(step)
        except Exception as error:
            self._fail(step, error)
        else:
            self._commit(step, result, now=stats.lap("run"))
        return True

    def expected_seconds(self) -> float:
        """What the latest step should take. This only reads, so any thread may ask."""
        return self._scheduler.cost.seconds(self._work)

    def end_all(self, error: PacelineError) -> None:
        """End every request without asking the scheduler, which may be what has broken."""
        for request_id in list(self._open):
            self._close(request_id, error)
        self._send_reports()

    def _commit(self, step: PlannedStep, result: StepResult, now: float) -> None:
        if result.prompt_logprobs:
            self._read_prompt_logprobs(step, result)
        # Tokens become text before the commit, because a stop string can end a sequence.
        deltas = self._read_tokens(step, result, now)
        self.stats.add_step(step, now)
        self.stats.kernel_seconds = self.runner.seconds()
        self.stats.lap("deliver")
        ended = self._scheduler.commit(step, result, now)
        self.stats.lap("plan")
        self.history.add_step(step, now, self.stats.load, ended)
        for progress, delta in deltas:
            finished = progress.request.sequences[delta.index].finish_reason
            ready = progress.finish_answer(delta) if finished else delta
            if ready and progress.stream:
                self._reports[progress.listener].append((progress.request.id, ready))
        self._end(ended)
        if self._masks:
            self._masks.advance(step)
        self.stats.lap("deliver")

    def _read_prompt_logprobs(self, step: PlannedStep, result: StepResult) -> None:
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            if row.prompt_logprobs is not None:
                answer = self._open[sequence.request.id].answers[sequence.index]
                answer.score_prompt(row.start, result.prompt_logprobs[sequence.id])

    def _read_tokens(
        self, step: PlannedStep, result: StepResult, now: float
    ) -> list[tuple[Progress, Delta]]:
        deltas = []
        for sequence in step.sequences:
            token = result.tokens.get(sequence.id)
            if token is None:
                continue  # a chunk from the middle of a prompt
            progress = self._open[sequence.request.id]
            answer = progress.answers[sequence.index]
            deltas.append((progress, answer.push(token, result.logprobs.get(sequence.id))))
            if answer.stopped:
                result.stopped.add(sequence.id)
            if answer.last_token_at is not None:
                self.stats.gap_seconds.add(now - answer.last_token_at)
            answer.last_token_at = now
        for progress in {p for p, _ in deltas if p.request.first_token_at is None}:
            self.stats.ttft_seconds.add(now - progress.received)
        self.stats.output_tokens += len(deltas)
        return deltas

    def _fail(self, step: PlannedStep, cause: Exception) -> None:
        # A runner sees no text, so unlike other errors its message can be logged.
        _log.error("A step of %d sequences failed: %s", len(step.rows), cause, exc_info=cause)
        self.stats.add_failed_step()
        now = self.stats.lap("run")
        error = StepFailed(f"the model's step failed with {type(cause).__name__}; see the log")
        self._end(self._scheduler.fail(step, now), error)

    def _end(self, ended: list[Request], error: PacelineError | None = None) -> None:
        """Under `static`, one request's failure can release others that had finished."""
        for request in ended:
            self._close(request.id, None if request.outcome == "finished" else error)

    def _close(self, request_id: str, error: PacelineError | None) -> None:
        progress = self._open[request_id]
        ending = error or progress.completion(time.monotonic())
        del self._open[request_id]
        self.history.add_ending(progress.request, time.monotonic())
        self._masks.remove(progress.request)
        self.stats.add_ending(ending)
        self._reports[progress.listener] += progress.last_words(ending)
        progress.request.sequences.clear()  # or the cycle keeps its tokens until a collection
        self._on_end()

    def _send_reports(self) -> None:
        while self._reports:
            listener, report = self._reports.popitem()
            listener(report)
