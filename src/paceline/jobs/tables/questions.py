"""The questions that are asked of a table's rows, from `--question` or from a file."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.errors import InvalidRequest, PacelineError
from paceline.protocols.decisions import DecisionRequest
from paceline.protocols.decisions.requests import MAX_ID_CHARACTERS
from paceline.textfiles import json_opening, read_document, read_text

Questions = dict[str, dict[str, Any]]

MAX_QUESTIONS_FILE_BYTES = 4 * 2**20

_NAMED = re.compile(r"([\w-]+)=(.*)", re.DOTALL)
_OPEN_QUESTION = re.compile(
    r"(?:(?:to|in|on|for|from|by|at|of|about) )?(?:which|what|whom?|whose|why|how|where|when)\b"
    r"|(?:rate|score|classify|categori[sz]e|choose|pick|select|describe) (?:the|this|its|how)\b"
    r"|on a scale\b",
    re.IGNORECASE,
)
_CLOSED_AFTER_ALL = re.compile(  # as in "When the parcel came, was it damaged?"
    r"[,.:;?] +(?:is|are|was|were|do|does|did|has|have|had|can|could|will|would|should)\b",
    re.IGNORECASE,
)


def yes_no_questions(given: Sequence[str]) -> Questions:
    """From TEXT or NAME=TEXT. A question with no name is its own, if it is short enough."""
    questions: Questions = {}
    for number, text in enumerate(map(str.strip, given), 1):
        name = text if len(text) <= MAX_ID_CHARACTERS else f"question_{number}"
        if named := _NAMED.fullmatch(text):
            name, text = named[1], named[2].strip()
        if not text or name in questions:
            raise PacelineError(f"--question number {number} is empty, or repeats another's name")
        if _OPEN_QUESTION.match(text) and not _CLOSED_AFTER_ALL.search(text):
            raise PacelineError(
                f"--question takes a yes/no question, and {text!r:.200} is not one; give its "
                'options in a file, as a question of type "choice" or "score", with --questions'
            )
        questions[name] = {"type": "noul", "instructions": text}
    return _checked(questions, "--question")


def read_questions(path: Path) -> Questions:
    """JSON or TOML: the `questions` of a request, with or without that key around them."""
    if path.is_file() and path.stat().st_size > MAX_QUESTIONS_FILE_BYTES:
        raise PacelineError(f"{path} is over the limit of {MAX_QUESTIONS_FILE_BYTES:,} bytes")
    text = read_text(path)
    try:
        given = read_document(path) if json_opening(text) else tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PacelineError(f"{path} is neither a JSON object nor valid TOML: {error}") from None
    inner = given.get("questions") if isinstance(given, dict) else None
    if isinstance(inner, dict) and not isinstance(inner.get("type"), str):
        given = inner
    if not (given and isinstance(given, dict) and all(isinstance(q, dict) for q in given.values())):
        raise PacelineError(
            f"{path} must hold questions by name, such as a table [team] with a type, "
            "instructions and criteria"
        )
    return _checked({name: _spelled_out(question) for name, question in given.items()}, str(path))


def _spelled_out(question: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null for an option with no description, so options may be a list of names."""
    criteria = question.get("criteria")
    if not isinstance(criteria, list):
        return question
    criteria = [str(one) if isinstance(one, int | float) else one for one in criteria]
    if question.get("type") == "choice" and all(isinstance(one, str) for one in criteria):
        return question | {"criteria": dict.fromkeys(criteria)}
    return question | {"criteria": criteria}


def _checked(questions: Questions, origin: str) -> Questions:
    try:
        DecisionRequest.of({"state": "any", "questions": questions})
    except InvalidRequest as error:
        raise PacelineError(f"{origin}: {error}") from None
    return questions
