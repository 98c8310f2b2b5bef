"""A job's unit of work and its outcome, both plain data, and the lines that rows are read from."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.errors import InvalidRequest
from paceline.protocols.embeddings.requests import EMBEDDINGS, RERANK
from paceline.protocols.openai.batches import versioned
from paceline.protocols.openai.requests import CHAT, COMPLETIONS
from paceline.protocols.responses.requests import RESPONSES
from paceline.protocols.wire import without_nulls
from paceline.textfiles import UNICODE, JsonRecord, json_records, open_text

DECISIONS = "/v1/systemone"
URLS = (CHAT, COMPLETIONS, RESPONSES, DECISIONS, EMBEDDINGS, RERANK)

MAX_ROW_CHARACTERS = 4 * 2**20

_URL_BY_KEY = {
    "questions": DECISIONS,
    "state": DECISIONS,
    "messages": CHAT,
    "prompt": COMPLETIONS,
    "input": RESPONSES,
    "query": RERANK,
}


@dataclass(slots=True)
class JobRow:
    number: int  # from 1, counting only the lines that hold something
    line: int
    id: str | None  # None only for a row whose id is an earlier row's
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    expected: dict[str, Any] = field(default_factory=dict)  # true answers, by question
    problem: str | None = None  # why it cannot even be tried
    url_is_guessed: bool = False  # from the keys of a bare body

    def url_for(self, task: str) -> str:
        """Responses and embeddings both take `input`, so there the model's task decides."""
        is_embedding = self.url_is_guessed and self.url == RESPONSES and task == "embed"
        return EMBEDDINGS if is_embedding else self.url


@dataclass(frozen=True, slots=True)
class Result:
    """What the row's route would have replied. A failure's body is in OpenAI's error shape."""

    number: int
    line: int
    id: str | None
    status: int
    body: dict[str, Any]

    @property
    def failed(self) -> bool:
        return self.status != 200


def default_id(number: int) -> str:
    return f"row-{number}"


def request_rows(path: Path, only_url: str | None = None) -> Iterator[JobRow]:
    """A row for each line in OpenAI's Batch format, and for each that is just a request body."""
    with open_text(path, UNICODE) as file:
        for number, record in enumerate(json_records(file, MAX_ROW_CHARACTERS), 1):
            row = JobRow(number, record.line, default_id(number))
            try:
                _fill(row, record, only_url)
            except InvalidRequest as error:
                row.problem = record.problem or str(error)
            yield row


def _fill(row: JobRow, record: JsonRecord, only_url: str | None) -> None:
    if not isinstance(record.value, dict):
        raise InvalidRequest(f"expected a JSON object, found {reprlib.repr(record.value)}")
    given = without_nulls(record.value)
    row.id = _id(given.pop("custom_id", given.pop("id", ""))) or row.id
    row.problem = record.problem
    expected = given.pop("expected", None)
    if "body" in given or "url" in given:
        if str(given.get("method", "POST")).strip().upper() != "POST":
            raise InvalidRequest(f"method must be POST; got {reprlib.repr(given['method'])}")
        if not isinstance(given.get("body"), dict):
            raise InvalidRequest("body must be a JSON object that holds the request")
        row.body = given["body"]
    else:
        row.body = given
    row.url = _url(given.get("url"), row.body)
    row.url_is_guessed = "url" not in given
    if only_url == EMBEDDINGS:
        row.url = row.url_for("embed")
    if only_url and row.url != only_url:
        raise InvalidRequest(f"this is a request for {row.url}, in a job for {only_url}")
    if row.url == DECISIONS and expected is not None:
        row.expected = _expected(expected, row.body.get("questions"))


def _id(given: object) -> str:
    if isinstance(given, float) and given.is_integer():
        given = int(given)  # a data frame writes 7 as 7.0
    if isinstance(given, bool) or not isinstance(given, str | int):
        raise InvalidRequest(f"custom_id must be a string; got {reprlib.repr(given)}")
    return str(given)


def _url(given: object, body: dict[str, Any]) -> str:
    if given is None:
        for key, url in _URL_BY_KEY.items():
            if body.get(key) is not None:
                return url
        rule = "a request needs messages, prompt, input, query or questions"
        raise InvalidRequest(f"{rule}; found {reprlib.repr(list(body))}")
    url = versioned(str(given))
    if url not in URLS:
        raise InvalidRequest(f"url must be one of {', '.join(URLS)}; got {reprlib.repr(given)}")
    return url


def _expected(given: object, questions: object) -> dict[str, Any]:
    if not isinstance(questions, dict):
        return {}  # the request will be refused, in its own words
    if not isinstance(given, dict):
        if len(questions) != 1:
            raise InvalidRequest("expected must be an object, with a true answer for each question")
        return dict.fromkeys(questions, given)
    for name in given.keys() - questions.keys():
        raise InvalidRequest(f"expected names {reprlib.repr(name)}, which is not a question")
    return given
