"""Streams JSON and CSV as people save them. A bad record is reported, and the next one is read."""

import codecs
import csv
import io
import json
import re
import sys
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice, starmap
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import ijson

from paceline.errors import PacelineError

UNICODE = ("utf-32", "utf-32le", "utf-32be", "utf-16", "utf-16le", "utf-16be", "utf-8-sig", "utf-8")
UNICODE_OR_1252 = (*UNICODE, "cp1252")  # in which Excel saves a CSV

_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")
_BLOCK_SIZE = 4096
_UNDECODABLE = "\udcff"  # half a character, which no sound text holds
_LEADING_LINES = 50  # in which to look for a table's header, or an array's first item
_DELIMITERS = ",;\t|"
_NOT_FILLER = re.compile(r"[^\s,\ufeff\x1a]")
_COMMENT = ("//", "#", "```")
_JSON_OPENING = re.compile(r"(?:[\s,\ufeff\x1a]|(?://|#|```).*)*+(\{|\[\s*\{)")
_TOO_MUCH_FOR_IJSON = re.compile(r"NaN|Infinity|\d{5,}|(?<=\\u)[dD]")

_decode = json.JSONDecoder().raw_decode  # `json.loads`, but more may follow the value

codecs.register_error("paceline", lambda error: (_UNDECODABLE, error.end))


def open_text(path: Path, encodings: Sequence[str], data: bytes | None = None) -> TextIO:
    """Open text in one of `encodings`, with every kind of line end as a newline.

    The last is for text with so many control characters that chardet names none.
    A stray byte does not stop the reading: ask `encoding_problem` about what was read.
    `data` is the file's contents, if the caller has read them.
    """
    import chardet  # slow to import, and a server may never need it

    try:
        if data is None and not path.is_file():  # a pipe cannot be read twice
            data = path.read_bytes()
        file: BinaryIO = path.open("rb") if data is None else io.BytesIO(data)
        sample = _sample(file)
        file.seek(0)
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None
    if sample.startswith(_ARCHIVES):
        file.close()
        raise PacelineError(f"{path} is a workbook or is compressed; save it as CSV or JSON Lines")
    found = chardet.detect(
        sample, include_encodings=encodings, no_match_encoding=None, compat_names=False
    )
    return io.TextIOWrapper(file, found["encoding"] or encodings[-1], "paceline")


def _sample(file: BinaryIO) -> bytes:
    """The start of a file, and its first line that is not ASCII, however far down that is.

    With more lines, one stray byte among them would make a UTF-8 file pass for Windows-1252.
    """
    head = b""
    for block in iter(partial(file.read, _BLOCK_SIZE), b""):
        if not block.isascii():
            sample = head + block + file.read(_BLOCK_SIZE)
            end = len(re.findall(rb"^[\0-\x7f]*[^\r\n]*", sample)[0])
            return sample[: end + 4 - end % 4]  # UTF-32 is known only by whole characters
        head = head or block
    return head


def encoding_problem(text: str, encoding: str) -> str | None:
    """Why this part of a file cannot be trusted, as when files in two encodings were joined."""
    if _UNDECODABLE in text:
        return f"the text is not {encoding.removesuffix('-sig').upper()}; save the file as UTF-8"
    if encoding == "cp1252" and not text.isascii():
        with suppress(UnicodeError):
            text.encode(encoding).decode()
            return "the text is UTF-8, but an earlier line is not; save the whole file as UTF-8"
    return None


def read_text(path: Path, data: bytes | None = None) -> str:
    """A file's text, less the byte-order marks that joining files leaves in it."""
    with open_text(path, UNICODE_OR_1252, data) as file:
        lines = list(file)
    for number, line in enumerate(lines, 1):
        if problem := encoding_problem(line, file.encoding):
            raise PacelineError(f"{path}, line {number}: {problem}")
    return "".join(lines).replace("\ufeff", "")


class _Line(NamedTuple):
    number: int
    text: str
    start: int = 0  # how many characters of the line come before `text`

    def after(self, characters: int) -> "_Line":
        return _Line(self.number, self.text[characters:], self.start + characters)


class _Lines(Iterator[_Line]):
    """Lines that can be put back: a parser may read into good records before it fails."""

    def __init__(self, lines: Iterator[_Line]) -> None:
        self._unread = lines
        self._put_back: list[_Line] = []

    def __next__(self) -> _Line:
        return self._put_back.pop() if self._put_back else next(self._unread)

    def put_back(self, *lines: _Line) -> None:
        self._put_back += reversed(lines)


def _joined(lines: Iterable[_Line]) -> str:
    return "".join(line.text for line in lines)


class JsonRecord(NamedTuple):
    line: int  # on which it starts
    item: int | None  # its place in the array that holds the file's records, if one does
    value: Any  # None if it could not be read at all
    problem: str | None = None


def json_records(file: TextIO, max_characters: int = sys.maxsize) -> Iterator[JsonRecord]:
    """Each value of JSON Lines, of indented documents, or of an array of objects."""
    lines, item = _Lines(_short_lines(file)), None
    for line in lines:
        if not (found := _NOT_FILLER.search(line.text)):
            continue
        line = line.after(found.start())
        if line.text.startswith(_COMMENT):
            _skip_record(line, lines)
        elif item is None and line.text.startswith("[") and _holds_objects(line, lines):
            item = 0
            lines.put_back(line.after(1))
        elif item is not None and line.text.startswith("]"):
            item = None
            lines.put_back(line.after(1))
        else:
            item = None if item is None else item + 1
            yield _json_record(line, lines, item, file.encoding, max_characters)
    if item is not None:
        yield JsonRecord(line.number, None, None, "not valid JSON: the array is never closed")


def _holds_objects(array: _Line, lines: _Lines) -> bool:
    """Any other array is a single record, such as a list of prompts."""
    ahead = list(islice(lines, _LEADING_LINES))
    lines.put_back(*ahead)
    return bool(re.match(r"\[\s*[{\]]", _joined([array, *ahead])))


def _short_lines(file: TextIO) -> Iterator[_Line]:
    """A long line, which may be a whole array, comes in parts. None ends inside a word like NaN."""
    rest = _Line(1, "")
    while text := rest.text + file.readline(_BLOCK_SIZE):
        line = _Line(rest.number, text, rest.start)
        if text.endswith("\n"):
            yield line
            rest = _Line(line.number + 1, "")
        else:
            end = text.rfind(",") + 1 or len(text)
            yield line._replace(text=text[:end])
            rest = line.after(end)


def _json_record(
    first: _Line, lines: _Lines, item: int | None, encoding: str, max_characters: int
) -> JsonRecord:
    taken = [first]
    try:
        try:
            value, end = _decode(text := first.text)
        except json.JSONDecodeError:  # it is broken, or it goes on below
            _take_value(taken, lines, max_characters)
            value, end = _decode(text := _joined(taken))
    except json.JSONDecodeError as error:
        number, _, start = _after(taken, error.pos)[0]
        reason = error.msg.removesuffix(" at")
        problem = f"not valid JSON: {reason} at line {number}, column {start + 1}"
    except OverflowError:
        problem = f"the record has more than {max_characters:,} characters"
    except (RecursionError, ValueError):
        problem = "a value is too large to read"
    else:
        rest = _after(taken, end)
        lines.put_back(*rest)
        if item is None and not isinstance(value, dict):
            # Prose that starts with a number is one bad record, not two.
            _skip_record(_Line(rest[0].number, ""), lines)
        return JsonRecord(first.number, item, value, encoding_problem(text[:end], encoding))
    lines.put_back(*taken)
    _skip_record(first, lines)
    return JsonRecord(first.number, item, None, problem)


def _take_value(taken: list[_Line], lines: _Lines, max_characters: int) -> None:
    """Add lines to `taken` until ijson has seen the end of its first value, or a fault.

    `json` then makes the value, so that it is the same as on a line of its own. ijson would fail on
    NaN, a huge number or half a character, so it is shown digits in their place.
    """

    def feed() -> Iterator[bytes]:
        more, size = taken[:], 0
        while more:
            text = _joined(more)[: max_characters - size]
            if not text:
                raise OverflowError
            yield _TOO_MUCH_FOR_IJSON.sub("1111", text).encode(errors="replace")
            size += len(text)
            more = list(islice(lines, len(taken)))  # doubling, or a long string takes square time
            taken.extend(more)

    depth = 0
    with suppress(ijson.JSONError):
        for event, _ in ijson.basic_parse(ijson.from_iter(feed())):
            depth += event.startswith("start") - event.startswith("end")
            if depth > sys.getrecursionlimit():
                raise RecursionError
            if not depth:
                return


def _after(lines: list[_Line], characters: int) -> list[_Line]:
    at = 0
    while characters >= len(lines[at].text) and at + 1 < len(lines):
        characters -= len(lines[at].text)
        at += 1
    return [lines[at].after(characters), *lines[at + 1 :]]


def _skip_record(first: _Line, lines: _Lines) -> None:
    """Go to the next line; or, from an indented object, to the next that is indented no further."""
    next_start = rf"[ \t]{{0,{first.start}}}\{{|\]" if first.text == "{\n" else ""
    for line in lines:
        if line.number > first.number and not line.start and re.match(next_start, line.text):
            lines.put_back(line)
            return


def json_opening(text: str) -> str | None:
    """The bracket that opens `text`, if that is an object or an array of objects."""
    found = _JSON_OPENING.match(text)
    return found[1][0] if found else None


def json_values(source: str, text: str) -> list[tuple[str, Any]]:
    """Each value of JSON Lines, or each item of a JSON array, with where it is."""
    with suppress(ValueError, RecursionError):  # one call is far quicker for a large run file
        if isinstance(document := json.loads(text), dict):
            return [("line 1", document)]
    values = []
    for line, item, value, problem in json_records(io.StringIO(text)):
        if problem:
            raise PacelineError(f"{source}, line {line}: {problem}")
        values.append((f"item {item}" if item else f"line {line}", value))
    return values


def read_document(path: Path) -> Any:
    """The file's one JSON object, or None if it holds anything else."""
    text = read_text(path)
    values = json_values(str(path), text) if json_opening(text) else []
    return values[0][1] if len(values) == 1 else None


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """What `prompt_tokens`, `Prompt Tokens` and `promptTokens` have in common."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def find_header(lines: Iterable[str], keys: Collection[str], least: int) -> tuple[int, str] | None:
    """How many lines lie above the first that names `least` of the `keys`, and its delimiter."""
    for skipped, line in enumerate(islice(lines, _LEADING_LINES)):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            if len({column_key(name) for name in line.split(delimiter)} & {*keys}) >= least:
                return skipped, delimiter
    return None


class CsvRecord(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    text: str  # as it stands in the file
    problem: str | None = None


def csv_records(
    lines: Iterable[str], delimiter: str, skipped: int, max_characters: int
) -> Iterator[CsvRecord]:
    """The rows that hold something, below the `skipped` lines."""
    csv.field_size_limit(max(csv.field_size_limit(), max_characters))
    unread = _Lines(islice(starmap(_Line, enumerate(lines, 1)), skipped, None))
    taken: list[_Line] = []

    def feed() -> Iterator[str]:
        yield taken[0].text
        for line in unread:
            taken.append(line)
            yield line.text

    for first in unread:
        taken[:] = [first]
        rows = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(rows)
        except csv.Error as error:
            unread.put_back(*taken[1:])  # a quote left open swallows rows that may well be good
            text = first.text.rstrip("\n")
            problem = f"a quote is out of place ({error})"
            yield CsvRecord(first.number, text.split(delimiter), text, problem)
        else:
            if "".join(cells).strip(" \t\xa0\x1a`"):
                yield CsvRecord(first.number, cells, _joined(taken).rstrip("\n"))
