"""A job's results, in OpenAI's Batch output format. The file is its own record of what is done.

Each line names its row, input and model, so there is no checkpoint that could disagree with it.
"""

import codecs
import json
import os
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from paceline.disk import open_locked, replacing, writing
from paceline.errors import PacelineError
from paceline.jobs.rows import Result
from paceline.protocols.wire import to_json

VERSION = 2

_SYNC_SECONDS = 1.0  # the most work that a power cut can undo; a killed process loses none
_NOT_DONE = -1
_MAX_LINE_BYTES = 2**28


class ModelMark(NamedTuple):
    """The name is for people. Two models are the same if their digests are."""

    name: str
    digest: str


@dataclass(slots=True)
class ResultCounts:
    completed: int = 0
    failed: int = 0
    cut_short: int = 0  # rows with an answer that reached its max_tokens
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    first_error: tuple[int, str] | None = None  # its line and message

    @property
    def done(self) -> int:
        return self.completed + self.failed

    def add(self, result: Result) -> None:
        if result.failed:
            self.failed += 1
            error = (result.line, result.body["error"]["message"])
            self.first_error = min(error, self.first_error or error)
            return
        usage, choices = result.body["usage"], result.body.get("choices", ())
        self.completed += 1
        incomplete = result.body.get("status") == "incomplete"  # as a Responses row says it
        self.cut_short += incomplete or any(one["finish_reason"] == "length" for one in choices)
        read = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
        written = usage.get("completion_tokens_details") or usage.get("output_tokens_details", {})
        self.input_tokens += usage.get("prompt_tokens", usage.get("input_tokens", 0))
        self.cached_tokens += read.get("cached_tokens", 0)
        self.output_tokens += usage.get("completion_tokens", usage.get("output_tokens", 0))
        self.reasoning_tokens += written.get("reasoning_tokens", 0)


class ResultFile:
    """Locks a file, and finds which rows of the input it has. It changes no file but its own."""

    def __init__(self, path: Path, input_digest: str, rows: int) -> None:
        if path.exists() and not path.is_file():
            raise PacelineError(f"{path} is not a regular file, so it cannot hold results")
        self.path = path
        self.rows = rows
        self.counts = ResultCounts()
        self.model: ModelMark | None = None
        self.of_version_1 = bytearray(rows)  # 1 for each row whose result is
        self._input_digest = input_digest
        self._offsets = array("q", [_NOT_DONE]) * rows  # of each row's line
        self._size = 0  # up to the end of the last whole result
        self._torn = False  # whether anything may follow that
        self._synced_at = time.monotonic()
        with writing(path):
            self._real_path = Path(os.path.realpath(path))
            self._made_here = not self._real_path.exists()
            self._file = open_locked(self._real_path)
        try:
            self._scan()
        except BaseException:
            self.close()
            raise

    def has(self, number: int) -> bool:
        return self._offsets[number - 1] != _NOT_DONE

    def done_rows(self) -> bytes:
        """A byte for each row, 1 if it is done, to send to another process."""
        return bytes(offset != _NOT_DONE for offset in self._offsets)

    def use_model(self, model: ModelMark) -> None:
        """Say whose results are about to be added."""
        if self.model and self.model.digest != model.digest:
            raise PacelineError(
                f"{self.path} holds results of {self.model.name}, and {model.name} has other "
                "weights or settings; run that model, or choose another output"
            )
        self.model = model

    def append(self, results: Sequence[Result]) -> None:
        lines = [self._line(result) for result in results]
        with writing(self.path):
            if self._torn:
                self._file.truncate(self._size)
            self._torn = True
            unwritten = b"".join(lines)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            self._torn = False
            if time.monotonic() - self._synced_at >= _SYNC_SECONDS:
                self._sync()
        for result, line in zip(results, lines, strict=True):
            self._note(result, len(line))

    def lines(self) -> Iterator[bytes]:
        """The lines of the rows that are done, in the input's order."""
        for offset in self._offsets:
            if offset != _NOT_DONE:
                self._reader.seek(offset)
                yield self._reader.readline().removeprefix(codecs.BOM_UTF8)  # left by an editor

    def finish(self) -> None:
        """Leave the file in the input's order. Nothing can be added after this."""
        if self._torn or any(earlier > later for earlier, later in pairwise(self._offsets)):
            with replacing(self._real_path) as file:
                file.writelines(self.lines())
        else:
            with writing(self.path):
                self._sync()

    def close(self) -> None:
        if self._made_here and not self._size:
            self._real_path.unlink(missing_ok=True)
        self._reader.close()
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _reader(self) -> BinaryIO:
        return open(self._file.fileno(), "rb", closefd=False)

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()

    def _note(self, result: Result, line_bytes: int) -> None:
        self._offsets[result.number - 1] = self._size
        self._size += line_bytes
        self.counts.add(result)

    def _line(self, result: Result) -> bytes:
        assert self.model
        name = f"{self._input_digest}_{result.number}"
        error = None
        if result.failed:
            detail = result.body["error"]
            error = {
                "code": detail["code"] or detail["type"],
                "message": f"line {result.line}: {detail['message']}",
                "param": detail["param"],
                "line": result.line,
            }
        response = {"status_code": result.status, "request_id": f"req_{name}", "body": result.body}
        document = {
            "id": f"batch_req_{name}",
            "custom_id": result.id,
            "response": response,
            "error": error,
            "paceline": {
                "version": VERSION,
                "input": self._input_digest,
                "model": self.model.name,
                "model_digest": self.model.digest,
                "row": result.number,
                "line": result.line,
            },
        }
        return to_json(document).encode() + b"\n"

    def _scan(self) -> None:
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                if self._size and line.isspace():
                    self._size += len(line)
                elif not file.peek(1) and self._is_torn(line):
                    self._torn = True
                else:
                    self._take(line, number)

    def _is_torn(self, last_line: bytes) -> bool:
        """Whether this is what a crash leaves of a line. A power cut can leave zeros in it."""
        start = last_line.rstrip(b"\0\r\n")
        try:
            whole = isinstance(json.loads(start), dict)
        except (ValueError, RecursionError):
            whole = False
        if whole and last_line.endswith(b"\n"):
            return False
        # With no whole result above it, only its own first bytes can show whose file this is.
        own = f'{{"id":"batch_req_{self._input_digest}_'.encode()
        own = b"{" if self._size and not whole else own
        return bool(start or self._size) and start[: len(own)] == own[: len(start)]

    def _take(self, line: bytes, line_number: int) -> None:
        try:
            document = json.loads(line)
            mark = document["paceline"]
            if mark["version"] > VERSION:
                raise self._refusal("was written by a later version of Paceline")
            if mark["input"] != self._input_digest:
                raise self._refusal("holds the results of another input")
            model, result = ModelMark(mark["model"], mark["model_digest"]), _result(document)
            if result.number < 1 or self.has(result.number) or not line.endswith(b"\n"):
                raise ValueError
            self._note(result, len(line))
            self.of_version_1[result.number - 1] = mark["version"] == 1 and not result.failed
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if not self._size:
                raise self._refusal("exists, and does not hold results of Paceline") from None
            raise PacelineError(
                f"{self.path}, line {line_number}: this is not a result, or repeats one; "
                "delete the line, and its row will be run again if need be"
            ) from None
        self.use_model(model)

    def _refusal(self, reason: str) -> PacelineError:
        return PacelineError(f"{self.path} {reason}; choose another output, or move it away")


def parse_result(line: bytes) -> Result:
    """One of `ResultFile.lines`."""
    return _result(json.loads(line))


def _result(document: dict[str, Any]) -> Result:
    mark, response = document["paceline"], document["response"]
    status, body = response["status_code"], response["body"]
    return Result(mark["row"], mark["line"], document["custom_id"], status, body)
