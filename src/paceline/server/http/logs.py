"""The server's log, as text or JSON. A record's `fields`, if it has any, are part of its line."""

import contextlib
import json
import logging
import os
import queue
import threading
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime

MAX_WAITING_LINES = 10_000
_LAST_LINES_SECONDS = 1.0
_STANDARD_ERROR = 2
# Errors whose messages name code or the machine. Any other might quote a prompt.
_SAFE_TO_QUOTE = (AttributeError, ImportError, MemoryError, NameError, RecursionError)


@contextlib.contextmanager
def server_log(as_json: bool) -> Iterator[None]:
    """Send the whole process's log to standard error."""
    writer = BackgroundWriter(_STANDARD_ERROR)
    writer.setFormatter(JsonLines() if as_json else TextLines())
    logging.getLogger().addHandler(writer)
    logging.getLogger("paceline").setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(writer)
        writer.finish()


class TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", None)
        if fields is None:
            return _redacted(record)
        pairs = (f"{name}={value}" for name, value in fields.items() if value is not None)
        return f"{_time(record)} {' '.join(pairs)}"


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = _redacted(record)
        line = {"time": _time(record), "level": record.levelname.lower(), "message": message}
        return json.dumps(line | getattr(record, "fields", {}))


class BackgroundWriter(logging.Handler):
    """Writes on its own thread, so that a pipe that nobody reads costs lines and stalls nothing."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="paceline-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        if self._dropped:
            message = f"{self._dropped} lines were dropped, because the log was not being read."
            notice = logging.makeLogRecord({"msg": message, "levelname": "WARNING"})
            self._lines.put(self.format(notice))
            self._dropped = 0
        self._lines.put(self.format(record))

    def finish(self) -> None:
        self._lines.put(None)
        self._thread.join(_LAST_LINES_SECONDS)

    def _write(self) -> None:
        # Not through `sys.stderr`: a blocked write would hold its lock, and so hold up the exit.
        while (line := self._lines.get()) is not None:
            unwritten = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):  # a closed pipe or a full disk
                while unwritten:
                    unwritten = unwritten[os.write(self._descriptor, unwritten) :]


def _redacted(record: logging.LogRecord) -> str:
    """The message, and a traceback that gives an error's place and type but not what it quotes."""
    message = record.getMessage()
    error = record.exc_info[1] if record.exc_info else None
    if error is None:
        return message
    # Below its first line, asyncio describes the task, and with it the error.
    return "\n".join([message.partition("\n")[0], *_traceback_lines(error, set())])


def _traceback_lines(error: BaseException, seen: set[int]) -> Iterator[str]:
    seen.add(id(error))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    for earlier in (cause, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())):
        if earlier is not None and id(earlier) not in seen:
            yield from _traceback_lines(earlier, seen)
            yield "That led to:"
    yield "Traceback (most recent call last):"
    yield from (frame.rstrip() for frame in traceback.format_tb(error.__traceback__))
    told = str(error) if isinstance(error, _SAFE_TO_QUOTE) else None
    if isinstance(error, OSError):
        told = error.strerror
    yield f"{type(error).__name__}: {told or '(its message is not logged)'}"


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
