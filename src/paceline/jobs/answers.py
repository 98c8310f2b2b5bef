"""Turns rows into results on one engine. It knows nothing of files or of earlier runs."""

import time
from collections.abc import Generator, Iterable, Iterator
from queue import Empty, SimpleQueue

from paceline.engine.engine import Engine
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Completion, Report
from paceline.errors import Aborted, InvalidRequest, Overloaded, PacelineError, StepFailed
from paceline.jobs.calls import PreparedRow, failure, prepare
from paceline.jobs.rows import JobRow, Result

SORTED_ROWS = 1024
"""How many rows are ordered together, so that those with the same start run one after another."""

_SORTED_TOKENS = 2**18  # so fewer rows are sorted together, if they are long
_TRIES = 3  # of a row whose step failed, which may have been a neighbour's doing
_TURN_SECONDS = 0.25


def answer_rows(
    rows: Iterable[JobRow], engine: Engine, max_sequences: int
) -> Generator[list[Result], None, None]:
    """A result for each row, as they finish. An empty list says that the rows are still running.

    A row's own fault becomes its result. The engine's is raised, since another run may do better.
    """
    window = _Window(engine, max_sequences)
    calls = _by_prefix(prepare(row, engine) for row in rows)
    call = next(calls, None)
    try:
        while call or window.calls:
            results: list[Result] = []
            turn_ends = time.monotonic() + _TURN_SECONDS
            while call and time.monotonic() < turn_ends:
                if isinstance(call, Result):
                    results.append(call)
                else:
                    try:
                        if not window.submit(call):
                            break
                    except InvalidRequest as error:
                        results.append(failure(call.row, error))
                call = next(calls, None)
            seconds = turn_ends - time.monotonic() if call or window.calls else 0
            yield results + window.collect(max(seconds, 0))
    finally:
        for request_id in window.calls:
            engine.abort(request_id, Aborted("the job was stopped"))


def _by_prefix(calls: Iterable[PreparedRow | Result]) -> Iterator[PreparedRow | Result]:
    """Sort each stretch of calls by prompt, which puts equal starts side by side.

    One stretch is read while the last is handed out, so the engine never waits for a whole one.
    """
    ready: list[PreparedRow] = []
    stretch: list[PreparedRow] = []
    tokens = 0
    for call in calls:
        if isinstance(call, Result):
            yield call
            continue
        stretch.append(call)
        tokens += call.submission.prompt_tokens
        if ready:
            yield ready.pop()
        if len(stretch) >= SORTED_ROWS or tokens >= _SORTED_TOKENS:
            yield from reversed(ready)
            ready, stretch, tokens = sorted(stretch, key=_prompt)[::-1], [], 0
    yield from reversed(ready)
    yield from sorted(stretch, key=_prompt)


def _prompt(call: PreparedRow) -> list[int]:
    return call.submission.prompt


class _Window:
    """The calls that the engine has. It takes one however large, and more while they fit."""

    def __init__(self, engine: Engine, max_sequences: int) -> None:
        self.calls: dict[str, PreparedRow] = {}
        self._engine = engine
        self._free_sequences = max_sequences
        self._reports: SimpleQueue[Report] = SimpleQueue()
        self._listener = self._reports.put
        self._to_repeat: list[PreparedRow] = []

    def submit(self, call: PreparedRow) -> bool:
        sequences = call.submission.sequences
        if self.calls and sequences > self._free_sequences:
            return False
        call.prior = prior = call.decision.prior() if call.decision else None
        if prior and any(_asks_the_same(prior, other.prior) for other in self.calls.values()):
            return False  # the engine will soon remember it
        if prior:
            self._engine.check(call.submission)  # later, a refusal would stop the whole job
        if not self._send(call):
            return False
        self.calls[call.running.id] = call
        self._free_sequences -= sequences
        return True

    def collect(self, seconds: float) -> list[Result]:
        """What has finished, after waiting that long for the first."""
        self._to_repeat = [call for call in self._to_repeat if not self._send(call)]
        try:
            report = self._reports.get(timeout=seconds)
        except Empty:
            require_engine(self._engine)
            return []
        while not self._reports.empty():
            report += self._reports.get()
        results = []
        for request_id, ending in report:
            call = self.calls[request_id]
            if isinstance(ending, Completion) and call.decision and call.prior:
                call.decision.take_prior(ending)
                call.prior, call.tries = None, 0
                self.calls[call.submission.id] = self.calls.pop(request_id)
                if not self._send(call):
                    self._to_repeat.append(call)
            elif isinstance(ending, Completion | InvalidRequest):  # a grammar can fail midway
                del self.calls[request_id]
                self._free_sequences += call.submission.sequences
                results.append(call.result(ending))
            elif isinstance(ending, StepFailed) and call.tries < _TRIES:
                self._to_repeat.append(call)
            elif isinstance(ending, PacelineError):
                raise type(ending)(f"line {call.row.line}: {ending}")
        return results

    def _send(self, call: PreparedRow) -> bool:
        call.running.received = time.monotonic()  # its timing leaves out the wait in the file
        try:
            self._engine.submit(call.running, self._listener)
        except Overloaded:
            return False  # others have filled the queue; the next turn tries again
        call.tries += 1
        return True


def _asks_the_same(prior: Submission, other: Submission | None) -> bool:
    return other is not None and (prior.prompt, prior.branches) == (other.prompt, other.branches)


def require_engine(engine: Engine) -> None:
    """Raise `Unavailable` if the engine is closing or stuck."""
    try:
        engine.check_available()
    except Overloaded:
        return
