"""Limits what a draw may pick: to what its grammar allows, and no ending before `min_tokens`."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from paceline.engine.decoding.answer import Answer
from paceline.engine.open_request import OpenRequest
from paceline.errors import PacelineError, StepFailed
from paceline.records import Row
from paceline.scheduling import PlannedStep, Request, Sequence

if TYPE_CHECKING:
    from paceline.engine.decoding.grammar_matcher import GrammarMatcher

BUDGET_SECONDS = 0.01
"""How long grammars may hold up the next step. A usual one takes well under a millisecond."""

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Limited:
    answer: Answer
    matcher: "GrammarMatcher | None"
    ahead: "GrammarMatcher | None" = None  # a copy that follows this step's draft


class Masks:
    """The masks of the open sequences that need any. It belongs to the engine's thread.

    A mask that would go over the budget is made by a worker, and its stream sits out the steps
    until it is done. So a slow grammar slows only its own answer, and never changes it.
    """

    def __init__(
        self,
        vocab_size: int,
        post: Callable[[Callable[[], None]], None],
        abort: Callable[[str, PacelineError], None],
    ) -> None:
        """`post` has the engine's thread call a function before it plans another step."""
        self._everything = ((1 << vocab_size) - 1).to_bytes(-(-vocab_size // 8), "little")
        self._post = post
        self._abort = abort
        self._limited: dict[Sequence, _Limited] = {}
        self._worker = ThreadPoolExecutor(1, "paceline-masks")
        # A request's matchers share a lock, so while the worker has one of them it gets them all.
        self._with_worker: Counter[Request] = Counter()
        self._draft_deadline = 0.0

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def add(self, opened: OpenRequest) -> None:
        for index, answer in enumerate(opened.answers):
            if opened.matcher or not answer.may_stop():
                self._limited[opened.request.sequences[index]] = _Limited(answer, opened.matcher)

    def remove(self, request: Request) -> None:
        for sequence in request.sequences:
            self._limited.pop(sequence, None)

    def apply(self, step: PlannedStep) -> None:
        """Give the rows of a planned step their masks."""
        if not self._limited:
            return
        self._draft_deadline = time.monotonic() + BUDGET_SECONDS
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            if row.readout and (limited := self._limited.get(sequence)):
                row.allowed = self._allowed(limited.answer, limited.matcher, drafts=0)

    def admit_draft(self, sequence: Sequence, row: Row, token: int) -> bool:
        """If `token` may follow the row's draft so far, add the mask of the draw after it."""
        if not row.allowed:
            return True
        limited, before = self._limited[sequence], [row.allowed, *row.draft_allowed][-1]
        if not before[token // 8] >> token % 8 & 1 or token in limited.answer.stop_tokens:
            return False
        if limited.matcher and not self._look_ahead(sequence, limited, row, token):
            return False
        allowed = self._allowed(limited.answer, limited.ahead, len(row.draft_allowed) + 1)
        row.draft_allowed = [*row.draft_allowed, allowed]
        return True

    def advance(self, step: PlannedStep) -> None:
        """Move each grammar past the tokens that a committed step drew."""
        if not self._limited:
            return
        deadline = time.monotonic() + BUDGET_SECONDS
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            limited = self._limited.get(sequence)
            if not (limited and limited.matcher and row.readout) or sequence.finish_reason:
                continue
            tokens = sequence.tokens[row.start + row.count :]
            slow = limited.matcher.seconds > BUDGET_SECONDS or sequence.request in self._with_worker
            if slow or time.monotonic() > deadline:
                self._hand_over(sequence, limited, tokens)
                continue
            try:
                _advance(sequence, limited, tokens)
            except Exception as error:
                self._fail(sequence, error)

    def _allowed(self, answer: Answer, matcher: "GrammarMatcher | None", drafts: int) -> bytes:
        allowed = matcher.allowed if matcher else self._everything
        return allowed if answer.may_stop(drafts) else _less(allowed, answer.stop_tokens)

    def _look_ahead(self, sequence: Sequence, limited: _Limited, row: Row, token: int) -> bool:
        """On a copy, so that a wrong draft leaves no trace in the answer's own matcher."""
        assert limited.matcher
        late = time.monotonic() + limited.matcher.seconds > self._draft_deadline
        if late or sequence.request in self._with_worker:
            return False
        ahead = limited.ahead if limited.ahead and row.drafts else limited.matcher.copy()
        try:
            ahead.advance(token)
        except Exception:  # if the answer does go this way, it will meet the error itself
            return False
        limited.ahead = ahead
        return True

    def _hand_over(self, sequence: Sequence, limited: _Limited, tokens: list[int]) -> None:
        def take_back(done: Future[None]) -> None:
            sequence.awaiting_mask = False
            self._with_worker -= Counter([sequence.request])
            if sequence in self._limited and (error := done.exception()):
                self._fail(sequence, error)

        sequence.awaiting_mask = True
        self._with_worker[sequence.request] += 1
        advancing = self._worker.submit(_advance, sequence, limited, tokens)
        advancing.add_done_callback(lambda done: self._post(partial(take_back, done)))

    def _fail(self, sequence: Sequence, cause: BaseException) -> None:
        if not isinstance(cause, PacelineError):
            _log.error("A grammar failed.", exc_info=cause)
            cause = StepFailed(f"the grammar failed with {type(cause).__name__}; see the log")
        self._abort(sequence.request.id, cause)


def _advance(sequence: Sequence, limited: _Limited, tokens: list[int]) -> None:
    assert limited.matcher
    if sequence.output_tokens == 1:
        limited.matcher = limited.matcher.copy()  # until now it was the grammar's shared start
    for token in tokens:
        limited.matcher.advance(token)


def _less(allowed: bytes, tokens: Iterable[int]) -> bytes:
    """`allowed` without `tokens`, unless nothing else is left."""
    mask = bytearray(allowed)
    for token in tokens:
        if token < 8 * len(mask):
            mask[token // 8] &= ~(1 << token % 8)
    return allowed if mask == bytes(len(mask)) else bytes(mask)
