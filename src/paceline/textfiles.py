"""Streams JSON and CSV as people save them. A bad record is reported, and the next one is read."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from paceline.errors import PacelineError

_LINES_ABOVE_HEADER = 50
_DELIMITERS = ",;\t|"
_CHUNK_CHARACTERS = 16_384
_FILLER = re.compile(r"[\s,\ufeff\x1a]+")
_COMMENT = ("//", "#", "```")
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*[{\]]")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_AS_CP1252 = {0xDC00 + b: bytes([b]).decode("cp1252", "backslashreplace") for b in range(128, 256)}


def open_text(path: Path) -> TextIO:
    """Open Unicode text of any encoding, with every kind of line end as a newline.

    Bytes that are not UTF-8 come through as surrogates: see `has_stray_bytes`.
    """
    try:
        file = path.open("rb")
        head = file.peek(4)[:4]
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        file.close()
        raise PacelineError(f"{path} is a workbook or is compressed; save it as CSV or JSON Lines")
    encoding = _encoding(head)
    return io.TextIOWrapper(file, encoding, "surrogateescape" if "8" in encoding else "replace")


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith(codecs.BOM_UTF16_LE) or head[1:4:2] == b"\0\0":
        return "utf-16-le"
    if head.startswith(codecs.BOM_UTF16_BE) or head[0:3:2] == b"\0\0":
        return "utf-16-be"
    return "utf-8"


def has_stray_bytes(text: str) -> bool:
    return not text.isascii() and bool(_STRAY_BYTE.search(text))


def mend(text: str) -> str:
    """Drop byte-order marks, and read stray bytes as Windows-1252, which Excel writes."""
    return text if text.isascii() else text.replace("\ufeff", "").translate(_AS_CP1252)


class JsonRecord(NamedTuple):
    line: int  # on which it starts
    item: int | None  # its place in the array that holds the file's records, if one does
    value: Any  # None if it could not be read at all
    problem: str | None = None


class JsonReader:
    """Each value of JSON Lines, of indented documents, or of an array of objects."""

    def __init__(self, file: TextIO, most_characters: int | None = None) -> None:
        self._file = file
        self._most_characters = most_characters
        self._decoder = json.JSONDecoder()
        self._text = ""  # a window on the file, read up to `_at`
        self._at = 0
        self._whole = False  # whether the window reaches the end of the file
        self._line = self._column = 1
        self._item: int | None = None

    def __iter__(self) -> Iterator[JsonRecord]:
        while self._find_value():
            if self._item is not None:
                self._item += 1
            yield self._record()
        if self._item is not None:
            yield JsonRecord(self._line, None, None, "not valid JSON: the array is never closed")

    def starts_with_object(self) -> bool:
        return self._text[self._at] == "{" if self._find_value() else False

    @property
    def in_array(self) -> bool:
        return self._item is not None

    def _find_value(self) -> bool:
        while self._look_ahead():
            text, at = self._text, self._at
            if filler := _FILLER.match(text, at):
                self._advance(filler.end())
            elif text.startswith(_COMMENT, at):
                self._skip_line()
            elif self._item is None and _ARRAY_OF_OBJECTS.match(text, at):
                self._item = 0
                self._advance(at + 1)
            elif self._item is not None and text[at] == "]":
                self._item = None
                self._advance(at + 1)
            else:
                return True
        return False

    def _record(self) -> JsonRecord:
        line = self._line
        try:
            value, end = self._decode()
        except json.JSONDecodeError as error:
            problem = f"not valid JSON: {error.msg.removesuffix(' at')} at {self._place(error.pos)}"
        except OverflowError:
            problem = f"the record has more than {self._most_characters:,} characters"
        except (RecursionError, ValueError):
            problem = "a value is too large to read"
        else:
            stray = has_stray_bytes(self._text[self._at : end])
            self._advance(end)
            if self._item is None and not isinstance(value, dict):
                self._skip_line()  # prose that starts with a number is one bad record, not two
            not_unicode = "the text is not UTF-8; save the file as UTF-8" if stray else None
            return JsonRecord(line, self._item, value, not_unicode)
        self._skip_broken_value()
        return JsonRecord(line, self._item, None, problem)

    def _decode(self) -> tuple[Any, int]:
        while True:
            ahead = len(self._text) - self._at
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so only an error in the window's last line can be its edge.
                if self._whole or self._text.find("\n", error.pos) >= 0:
                    raise
                self._check_size(ahead)
                self._look_ahead(2 * ahead)
            else:
                self._check_size(end - self._at)
                return value, end

    def _check_size(self, characters: int) -> None:
        if self._most_characters and characters > self._most_characters:
            raise OverflowError

    def _skip_broken_value(self) -> None:
        """Go to the next line; or, if the value is indented over many, to the next value."""
        indented = self._text.startswith("{\n", self._at)
        next_value = re.compile(rf"[ \t]{{0,{self._column - 1}}}\{{|\]")
        self._skip_line()
        while indented and self._look_ahead() and not next_value.match(self._text, self._at):
            self._skip_line()

    def _skip_line(self) -> None:
        line = self._line
        while self._line == line and self._look_ahead():
            self._advance(self._text.find("\n", self._at) + 1 or len(self._text))

    def _look_ahead(self, characters: int = _CHUNK_CHARACTERS) -> bool:
        """Have that many characters in the window, if the file has. False at its end."""
        if not self._whole and len(self._text) - self._at < characters:
            more = self._file.read(characters)
            self._text, self._at = self._text[self._at :] + more, 0
            self._whole = len(more) < characters
        return self._at < len(self._text)

    def _position(self, at: int) -> tuple[int, int]:
        if lines := self._text.count("\n", self._at, at):
            return self._line + lines, at - self._text.rindex("\n", self._at, at)
        return self._line, self._column + at - self._at

    def _place(self, at: int) -> str:
        return "line {}, column {}".format(*self._position(at))

    def _advance(self, at: int) -> None:
        self._line, self._column = self._position(at)
        self._at = at


def read_text(path: Path) -> str:
    """A file's text. Taking it for Windows-1252 can garble a name, but never a number."""
    with open_text(path) as file:
        return mend(file.read())


def is_json(text: str) -> bool:
    reader = JsonReader(io.StringIO(text))
    return reader.starts_with_object() or reader.in_array


def json_values(source: str, text: str) -> Iterator[tuple[str, Any]]:
    """Each value of JSON Lines, or each item of a JSON array, with where it is."""
    for line, item, value, problem in JsonReader(io.StringIO(text)):
        if problem:
            raise PacelineError(f"{source}, line {line}: {problem}")
        yield f"item {item}" if item else f"line {line}", value


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """What `prompt_tokens`, `Prompt Tokens` and `promptTokens` have in common."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def find_header(lines: Iterable[str], keys: Collection[str], least: int) -> tuple[int, str] | None:
    """How many lines lie above the first that names `least` of the `keys`, and its delimiter."""
    for skipped, line in enumerate(islice(lines, _LINES_ABOVE_HEADER)):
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
    lines: Iterable[str], delimiter: str, skipped: int, most_characters: int
) -> Iterator[CsvRecord]:
    """The rows that hold something, below the `skipped` lines."""
    csv.field_size_limit(max(csv.field_size_limit(), most_characters))
    unread, line = islice(lines, skipped, None), skipped + 1
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while text := again.popleft() if again else next(unread, ""):
            taken.append(text)
            yield text

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=delimiter, skipinitialspace=True, strict=True
            ):
                if "".join(cells).strip(" \t\xa0\x1a`"):
                    yield CsvRecord(line, cells, "".join(taken).rstrip("\n"))
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            # A quote left open has swallowed the lines after it, which may well be good rows.
            text, *swallowed = taken
            again.extendleft(reversed(swallowed))
            taken.clear()
            cells = text.rstrip("\n").split(delimiter)
            yield CsvRecord(line, cells, text.rstrip("\n"), f"a quote is out of place ({error})")
            line += 1
