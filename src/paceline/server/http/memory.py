"""One bound on the memory that all unanswered requests hold.

The queue limit counts requests, but one request can be ten thousand times the size of the next,
and it has no place in the queue until it has been tokenised.
"""

import asyncio
import threading

from paceline.engine.inputs.submission import Submission
from paceline.errors import Overloaded

MAX_RESERVED_BYTES = 2**30

_SLOT_BYTES = 8  # in a list
_TOKEN_BYTES = _SLOT_BYTES + 32  # with its own int
_SEQUENCE_BYTES = 2048
_VECTOR_VALUE_BYTES = 4 + 24  # as a float, and spelled out in the reply

_lock = threading.Lock()  # the memory is the process's, which may have several event loops
_reserved_bytes = 0


def reserve(size_bytes: int) -> None:
    """Count this much against the request that is being served, or raise `Overloaded`.

    It is given back when the request's task ends, which can be well after its client has left.
    """
    task = asyncio.current_task()
    assert task
    if not _add(size_bytes):
        limit = f"{MAX_RESERVED_BYTES / 2**30:g} GiB"
        raise Overloaded(f"large requests hold the {limit} that is kept for them; try again later")
    task.add_done_callback(lambda _: _add(-size_bytes))


def footprint_bytes(submission: Submission) -> int:
    """About what a request takes while it waits. Each question has its own copy of the prompt."""
    copied_tokens = len(submission.branches) * len(submission.prompt)
    return (
        _TOKEN_BYTES * submission.prompt_tokens
        + _SLOT_BYTES * copied_tokens
        + _SEQUENCE_BYTES * submission.sequences
    )


def vector_bytes(submission: Submission, dimensions: int) -> int:
    """A text of one letter gets as long a vector as any, and a slow client leaves it here."""
    return _VECTOR_VALUE_BYTES * len(submission.pooled) * (submission.dimensions or dimensions)


def _add(size_bytes: int) -> bool:
    global _reserved_bytes
    with _lock:
        fits = size_bytes <= 0 or _reserved_bytes + size_bytes <= MAX_RESERVED_BYTES
        if fits:
            _reserved_bytes += size_bytes
    return fits
