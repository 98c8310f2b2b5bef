"""Reads a file of real prompts: a line of text each, JSON Lines, or a table's column."""

import re
from pathlib import Path
from typing import Any

from paceline import textfiles
from paceline.capacity.workloads import tables
from paceline.errors import PacelineError
from paceline.textfiles import column_key

_KEYS = ("prompt", "messages", "turns", "text", "question", "instruction", "content", "body")
_SHAREGPT_KEYS = ("conversations", "conversation")


def read_prompts(path: Path) -> tuple[str, ...]:
    source, text = str(path), textfiles.read_text(path)
    if textfiles.json_opening(text) or path.suffix.lower() in (".json", ".jsonl"):
        prompts = [
            _of_json(source, place, item)
            for place, value in textfiles.json_values(source, text)
            for item in (value if _is_list_of_texts(value) else [value])
        ]
    elif path.suffix.lower() in (".csv", ".tsv"):
        prompts = _of_table(source, text)
    else:
        prompts = text.split("\n")
    if kept := tuple(prompt.strip() for prompt in prompts if prompt.strip()):
        return kept
    raise PacelineError(f"{source} has no prompts")


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _of_table(source: str, text: str) -> list[str]:
    """A header is known by two of its names, so the others on the prompt column's line count."""
    for line in text.split("\n"):
        names = [name for name in re.split(r"[,;\t|]", line) if column_key(name)]
        keys = set(map(column_key, names))
        if column := next((key for key in _KEYS if key in keys), None):
            if len(keys) == 1:
                text, names = text.replace(line, f"{column},unused", 1), [column, "unused"]
            rows = tables.table_of_csv(source, text, names).rows
            for row in rows:
                if len(keys) == 1 and row.get("unused"):
                    raise row.error(column, "put quotes round a prompt that contains a comma")
            return [row.text(column) or "" for row in rows]
    raise PacelineError(f"{source} has no column called prompt")


def _of_json(source: str, place: str, value: Any) -> str:
    """Also reads a request's body, and a line of a batch file. A conversation is joined."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n\n".join(_of_json(source, place, item) for item in value)
    if isinstance(value, dict):
        cells = {column_key(name): cell for name, cell in value.items() if cell is not None}
        if key := next((key for key in _KEYS if key in cells), None):
            return _of_json(source, place, cells[key])
        for turns in map(cells.get, _SHAREGPT_KEYS):
            if isinstance(turns, list):
                return _of_json(source, place, _first_question(turns))
    raise PacelineError(f"{source}, {place}: expected a prompt, found {value!r:.60}")


def _first_question(turns: list[Any]) -> Any:
    """Of a ShareGPT conversation, as load tools take it. Some are empty, or have only answers."""
    for turn in turns:
        if not isinstance(turn, dict):
            return turn
        if turn.get("from", turn.get("role")) in ("human", "user", None):
            return turn.get("value", turn.get("human", turn))
    return ""
