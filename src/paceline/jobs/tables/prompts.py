"""`paceline batch --prompt`: a chat for each row of a table, and its answer in new columns."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.engine.decoding.grammar import json_grammar
from paceline.engine.inputs.params import SamplingParams
from paceline.errors import PacelineError
from paceline.jobs.results import ResultFile
from paceline.jobs.rows import JobRow, Result, default_id
from paceline.jobs.source import Source
from paceline.jobs.tables.job import TableJob
from paceline.jobs.tables.table import Record, Table
from paceline.protocols.openai.requests import CHAT
from paceline.textfiles import read_document

# No name holds a double quote, so an example of JSON in a prompt needs no escaping.
_PLACE = re.compile(r'\{(\{[^{}"\n]+\})\}|\{([^{}"\n]+)\}')
_CUT_SHORT = "the answer was cut short by --max-tokens or the context"


class PromptJob(TableJob):
    def __init__(
        self, path: Path, prompt: str, schema: Path | None, max_tokens: int, temperature: float
    ) -> None:
        names = [found[2] for found in _PLACE.finditer(prompt) if found[2]]
        if not names:
            rule = "name a column in braces, as in --prompt 'Summarise: {text}'"
            raise PacelineError(f"--prompt is the same for every row; {rule}")
        SamplingParams(max_tokens=max_tokens, temperature=temperature)  # which checks them
        super().__init__(Table(path, names))
        self._prompt = prompt
        self._places = {name: self.table.index(name) for name in names}
        self._schema = _read_schema(schema) if schema else None
        self._options: dict[str, Any] = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "reasoning_effort": "none",  # a thought would use up the tokens, and fill no cell
        }
        self._system: list[dict[str, str]] = []
        if self._schema:
            named = {"name": "row", "schema": self._schema}
            self._options["response_format"] = {"type": "json_schema", "json_schema": named}
            # The grammar only holds the model to the form. This tells it what the fields mean.
            shown = json.dumps(self._schema, ensure_ascii=False)
            self._system = [{"role": "system", "content": f"Reply in JSON with the schema {shown}"}]
        self.added = list(self._schema["properties"]) if self._schema else ["answer"]
        self.source = Source(path, self._rows, json.dumps([prompt, self._options]))

    def fits(self, row: JobRow, result: Result) -> bool:
        try:
            self.cells(result)
        except (LookupError, TypeError, AttributeError, ValueError):
            return False
        return True

    def cells(self, result: Result) -> tuple[list[object], str | None]:
        choice = result.body["choices"][0]
        text = (choice["message"]["content"] or "").strip()
        problem = _CUT_SHORT if choice["finish_reason"] == "length" else None
        if not self._schema:
            return [text], problem
        fields = {} if problem else json.loads(text)
        return [fields.get(name) for name in self.added], problem

    def check_rows(self, results: ResultFile) -> None:
        """Half a text may still be of use, but half an object has no fields."""
        if self._schema and (rows := results.counts.cut_short):
            raise PacelineError(f"{rows:,} of {self.source.count:,} rows are empty: {_CUT_SHORT}")

    def _rows(self) -> Iterator[JobRow]:
        for number, record in enumerate(self.table.records(), 1):
            problem = record.problem
            if not (problem or any(map(record.text, self._places.values()))):
                problem = f"column {' and '.join(self._places)} is empty"
            messages = [*self._system, {"role": "user", "content": self._filled(record)}]
            body = {"messages": messages, **self._options}
            yield JobRow(number, record.line, default_id(number), CHAT, body, problem=problem)

    def _filled(self, record: Record) -> str:
        return _PLACE.sub(lambda at: at[1] or record.text(self._places[at[2]]), self._prompt)


def _read_schema(path: Path) -> dict[str, Any]:
    schema = read_document(path)
    for wrapper in ("json_schema", "schema"):  # as it stands in a request's `response_format`
        if isinstance(schema, dict) and "properties" not in schema:
            schema = schema.get(wrapper, schema)
    fields = schema.get("properties") if isinstance(schema, dict) else None
    if not (fields and isinstance(fields, dict) and schema.get("type", "object") == "object"):
        rule = "the JSON Schema of an object, whose properties become the columns"
        raise PacelineError(f"{path} must hold {rule}")
    # Left free to do so, a small model leaves fields out, and makes up others that have no column.
    whole = {"type": "object", "required": list(fields), **schema, "additionalProperties": False}
    json_grammar(whole, str(path))
    return whole
