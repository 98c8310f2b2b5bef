"""A job's rows in small chunks, and a worker that answers chunks. Neither knows of Ray.

A chunk's results come back together or not at all, so a chunk can simply be run again.
"""

import logging
import marshal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from logging.handlers import QueueHandler
from operator import attrgetter
from queue import Empty, SimpleQueue

from paceline.cluster.ray.shares import Share
from paceline.errors import PacelineError
from paceline.jobs.answers import SORTED_ROWS, answer_rows
from paceline.jobs.calls import TOO_DEEP
from paceline.jobs.results import ModelMark
from paceline.jobs.rows import JobRow, Result
from paceline.jobs.runner import model_mark, own_window

NO_ROWS = marshal.dumps([])

_SORTED_BYTES = 2**20  # fewer rows are sorted together, if they are long
_CHUNK_BYTES = 2**15  # likewise, fewer rows go in a chunk
_values = attrgetter(*(member.name for member in fields(JobRow)))


def chunks(rows: Iterable[JobRow], max_rows: int) -> Iterator[bytes]:
    """Rows that start alike go out together, so that they meet in a worker's prefix cache."""
    for stretch in _groups(map(_packed, rows), SORTED_ROWS, _SORTED_BYTES):
        for chunk in _groups(sorted(stretch), max_rows, _CHUNK_BYTES):
            yield marshal.dumps([row for _, row in chunk])


def _packed(row: JobRow) -> tuple[str, bytes]:
    """The row's text, and the row. Pickle gives up on nesting that one process would accept."""
    try:
        text = str([row.body.get(key) for key in ("messages", "prompt", "state")])
        return text, marshal.dumps(_values(row))
    except (RecursionError, ValueError):
        return _packed(JobRow(row.number, row.line, row.id, problem=row.problem or TOO_DEEP))


def _groups(
    packed: Iterable[tuple[str, bytes]], max_rows: int, max_bytes: int
) -> Iterator[list[tuple[str, bytes]]]:
    group, size_bytes = [], 0
    for text, row in packed:
        group.append((text, row))
        size_bytes += len(row)
        if len(group) >= max_rows or size_bytes >= max_bytes:
            yield group
            group, size_bytes = [], 0
    if group:
        yield group


@dataclass(slots=True)
class ChunkResult:
    """What a worker makes of a chunk."""

    model: ModelMark | None = None
    results: list[Result] = field(default_factory=list)
    error: str | None = None  # why the job must stop
    log: list[logging.LogRecord] = field(default_factory=list)


class Worker:
    """One engine, whose batch is shared by the chunks that any number of threads bring."""

    def __init__(self, model: str, share: Share) -> None:
        self._log: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.getLogger("paceline").addHandler(QueueHandler(self._log))
        self._error = None
        try:
            self.engine = share.launch(model)
            self._model = model_mark(self.engine)
        except PacelineError as error:
            self._error = str(error)

    def answer(self, chunk: bytes) -> ChunkResult:
        if self._error:
            return ChunkResult(error=self._error)
        reply = ChunkResult(self._model)
        rows = [JobRow(*marshal.loads(row)) for row in marshal.loads(chunk)]
        try:
            for finished in answer_rows(rows, self.engine, own_window(self.engine)):
                reply.results += finished
        except PacelineError as error:
            reply.error = str(error)
        with suppress(Empty):
            while True:
                reply.log.append(self._log.get_nowait())
        return reply
