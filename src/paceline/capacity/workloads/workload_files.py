"""Reads workloads: our own format, public traces, and run files."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, takewhile
from pathlib import Path
from typing import Any

from paceline import textfiles
from paceline.capacity.workloads import tables
from paceline.capacity.workloads.tables import Table, TableRow
from paceline.capacity.workloads.workload import MOST_QUESTIONS, QUESTION_TOKENS, Call, Workload
from paceline.errors import PacelineError
from paceline.records import BLOCK_TOKENS
from paceline.telemetry.run import Prefix, RequestRecord, Run, ServiceTier, is_run, run_of_document
from paceline.textfiles import column_key

BYTES_PER_TOKEN = 4
"""Stands in for a tokenizer. English prose comes close to it."""

_MOONCAKE_HASH_TOKENS = 512
_QWEN_HASH_TOKENS = 16
_TWO_TRACES = "a Qwen trace is told from a Mooncake trace by its column chat_id"
_UNIX_TIME_SECONDS = 1e9  # no workload starts with thirty years of silence
_TIERS: Mapping[str, ServiceTier] = {
    "flex": "flex",
    **dict.fromkeys(("default", "auto", "priority", "scale"), "default"),
}


class _Prefixes:
    """Numbers the parts that prompts start with, so that equal numbers mean equal starts."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, Hashable], int] = {}

    def number(self, parts: Iterable[tuple[Hashable, int]], prompt_tokens: int) -> Prefix:
        prefix, part, tokens_left = [], 0, prompt_tokens
        for key, tokens in parts:
            if tokens_left <= 0:
                break
            part = self._numbers.setdefault((part, key), len(self._numbers) + 1)
            prefix.append((part, min(tokens, tokens_left)))
            tokens_left -= tokens
        return tuple(prefix)


def _own_call(row: TableRow, prefixes: _Prefixes) -> Call:
    questions = _questions(row)
    text = (row.text("prompt") or "").encode(errors="surrogatepass")
    if text and row.get("prompt_tokens") is None:
        prompt_tokens = math.ceil(len(text) / BYTES_PER_TOKEN)
    else:
        prompt_tokens = row.count("prompt_tokens")
    output_tokens = 1 if questions else row.count("output_tokens")
    asks_for_more = row.get("max_tokens") is not None and not questions
    start, salt = _named_start(row, prompt_tokens) or _blocks(text), row.text("cache_salt")
    return Call(
        id=row.text("id") or "",
        arrival=row.number("arrival"),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        max_tokens=row.count("max_tokens") if asks_for_more else output_tokens,
        prefix=prefixes.number((((salt, key), tokens) for key, tokens in start), prompt_tokens),
        service_tier=_tier(row),
        user=row.text("user"),
        system_tokens=row.count("system_tokens", least=0) if row.get("system_tokens") else 0,
        questions=questions,
        text=row.text("prompt"),
    )


def _questions(row: TableRow) -> tuple[int, ...]:
    """A count, or a request's own questions, which are only counted."""
    given = row.get("questions")
    if given is None:
        return ()
    count = len(given) if isinstance(given, list | dict) else row.count("questions", least=0)
    if count > MOST_QUESTIONS:
        raise row.error("questions", f"a request has at most {MOST_QUESTIONS}, not {count}")
    return (QUESTION_TOKENS,) * count


def with_prompts(calls: list[Call], prompts: Sequence[str]) -> list[Call]:
    """Give the calls these texts in turn. One that comes round again gets a new start, or it
    would be found whole in the cache."""
    prefixes, given = _Prefixes(), []
    for number, call in enumerate(calls):
        turn, index = divmod(number, len(prompts))
        text = f"({turn + 1}) " * bool(turn) + prompts[index]
        data = text.encode(errors="surrogatepass")
        tokens = math.ceil(len(data) / BYTES_PER_TOKEN)
        prefix = prefixes.number(_blocks(data), tokens)
        given.append(replace(call, text=text, prompt_tokens=tokens, prefix=prefix))
    return _with_shared_prefixes_only(given)


def _named_start(row: TableRow, prompt_tokens: int) -> list[tuple[Hashable, int]]:
    name = row.text("prefix_id")
    if name is None:
        if row.get("prefix_tokens") is not None and row.count("prefix_tokens", least=0):
            raise row.error("prefix_id", "prefix_tokens needs a name for the shared start")
        return []
    tokens = row.count("prefix_tokens", least=0)
    if tokens > prompt_tokens:
        raise row.error("prefix_tokens", f"{tokens} is more than the prompt's {prompt_tokens}")
    return [(name, tokens)]


def _blocks(text: bytes) -> list[tuple[Hashable, int]]:
    size = BLOCK_TOKENS * BYTES_PER_TOKEN
    return [(text[start : start + size], BLOCK_TOKENS) for start in range(0, len(text), size)]


def _tier(row: TableRow) -> ServiceTier:
    name = row.text("service_tier") or "default"
    if column_key(name) not in _TIERS:
        raise row.error("service_tier", f"expected default or flex, found {name!r:.60}")
    return _TIERS[column_key(name)]


def _traced(row: TableRow, arrival: float, prompt_column: str, output_column: str) -> Call:
    """A trace's row. A length of zero marks a request that failed, which is dropped later."""
    output_tokens = row.count(output_column, least=0)
    return Call(
        id="",
        arrival=arrival,
        prompt_tokens=row.count(prompt_column, least=0),
        output_tokens=output_tokens,
        max_tokens=output_tokens,
    )


def _azure_call(row: TableRow, _: _Prefixes) -> Call:
    since_first = row.moment("TIMESTAMP") - row.table.rows[0].moment("TIMESTAMP")
    return _traced(row, since_first.total_seconds(), "ContextTokens", "GeneratedTokens")


def _burstgpt_call(row: TableRow, _: _Prefixes) -> Call:
    return _traced(row, row.number("Timestamp"), "Request tokens", "Response tokens")


def _vidur_call(row: TableRow, _: _Prefixes) -> Call:
    return _traced(row, row.number("arrived_at"), "num_prefill_tokens", "num_decode_tokens")


def _mooncake_call(row: TableRow, prefixes: _Prefixes) -> Call:
    return _hashed_call(row, prefixes, row.number("timestamp") / 1000, _MOONCAKE_HASH_TOKENS)


def _qwen_call(row: TableRow, prefixes: _Prefixes) -> Call:
    return _hashed_call(row, prefixes, row.number("timestamp"), _QWEN_HASH_TOKENS)


def _hashed_call(row: TableRow, prefixes: _Prefixes, arrival: float, hash_tokens: int) -> Call:
    call = _traced(row, arrival, "input_length", "output_length")
    hashes = row.get("hash_ids") or []
    if isinstance(hashes, str):  # as a data frame writes a list into a CSV
        hashes = hashes.strip("[] ").replace(",", " ").split()
    if not isinstance(hashes, list) or not all(isinstance(h, int | float | str) for h in hashes):
        raise row.error("hash_ids", f"expected a list of ids, found {hashes!r:.60}")
    if len(hashes) > call.prompt_tokens // hash_tokens + 2 and call.prompt_tokens:
        problem = f"{len(hashes)} ids are too many for {call.prompt_tokens} tokens"
        raise row.error("hash_ids", f"{problem}, at {hash_tokens} tokens an id; {_TWO_TRACES}")
    parts = ((key, hash_tokens) for key in hashes)
    return replace(call, prefix=prefixes.number(parts, call.prompt_tokens))


@dataclass(frozen=True, slots=True)
class _Format:
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[TableRow, _Prefixes], Call]


_OWN = _Format(
    "workload",
    ("arrival", "prompt_tokens", "output_tokens"),
    (
        *("id", "prompt", "max_tokens", "prefix_id", "prefix_tokens"),
        *("questions", "service_tier", "user", "system_tokens", "cache_salt"),
    ),
    _own_call,
)
_FORMATS = (
    _OWN,
    _Format("Azure trace", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), (), _azure_call),
    _Format(
        "BurstGPT trace",
        ("Timestamp", "Request tokens", "Response tokens"),
        ("Model", "Total tokens", "Log Type", "Session ID", "Elapsed time"),
        _burstgpt_call,
    ),
    _Format(
        "Vidur trace", ("arrived_at", "num_prefill_tokens", "num_decode_tokens"), (), _vidur_call
    ),
    _Format(  # before Mooncake's, whose columns it has too, in other units
        "Qwen trace",
        ("chat_id", "timestamp", "input_length", "output_length"),
        ("hash_ids", "parent_chat_id", "type", "turn"),
        _qwen_call,
    ),
    _Format(
        "Mooncake trace",
        ("timestamp", "input_length", "output_length"),
        ("hash_ids",),
        _mooncake_call,
    ),
)


def read_workload(path: Path) -> Workload:
    """Read a file in any of the formats, which is recognised by its content and not its name."""
    found = read_file(path)
    return workload_of_run(found, str(path)) if isinstance(found, Run) else found


def read_file(path: Path) -> Workload | Run:
    source, text = str(path), textfiles.read_text(path)
    if not textfiles.json_opening(text):
        known = [name for form in _FORMATS for name in form.required] + ["prompt"]
        return _workload(tables.table_of_csv(source, text, known + list(_OWN.optional)))
    values = textfiles.json_values(source, text)
    if len(values) == 1 and is_run(values[0][1]):
        return run_of_document(values[0][1], source)
    return _workload(tables.table_of_objects(source, values))


def workload_of_rows(rows: Iterable[Mapping[str, Any]]) -> Workload:
    """Read mappings that have a workload file's columns as their keys."""
    numbered = ((f"row {number}", row) for number, row in enumerate(rows, 1))
    return _workload(tables.table_of_objects("the list of requests", numbered))


def workload_of_run(run: Run, name: str) -> Workload:
    """The same requests at the same times, including those that were refused or cut short."""

    def was_read(request: RequestRecord) -> bool:
        return bool(request.prompt_tokens) or not request.failure

    read = list(filter(was_read, run.requests))
    if not read:
        raise PacelineError(f"{name} has no requests to replay")
    prefixes, stand_ins = _Prefixes(), cycle(read)
    requests = [
        request
        if was_read(request)
        else replace(next(stand_ins), id=request.id, arrival=request.arrival, prefix=())
        for request in run.requests
    ]
    unread = len(requests) - len(read)
    notes = [f"{unread:,} requests were refused unread, and replay with the lengths of others."]
    start = run.requests[0].arrival if run.source == "live" else 0  # its clock began at launch
    calls = [
        Call(
            id=request.id,
            arrival=request.arrival - start,
            prompt_tokens=prompt_tokens,
            output_tokens=wanted,
            max_tokens=request.max_tokens or wanted,
            prefix=prefixes.number(request.prefix, prompt_tokens),
            service_tier=request.service_tier,
            user=request.user,
            system_tokens=request.system_tokens,
            questions=request.questions,
        )
        for request in requests
        for prompt_tokens in [request.prompt_tokens - sum(request.questions)]
        for wanted in [1 if request.questions else request.wanted_tokens or request.output_tokens]
    ]
    return _tidied(calls, name, notes if unread else [])


def _workload(table: Table) -> Workload:
    if not table.rows:
        raise PacelineError(f"{table.source} has no requests")
    form, prefixes = _recognise(table), _Prefixes()
    calls = [form.read(row, prefixes) for row in table.rows]
    calls = _with_ids(calls, table.rows)
    start = min(call.arrival for call in calls)
    if form is _OWN and start > 100 * _UNIX_TIME_SECONDS:
        raise table.rows[0].error("arrival", "this looks like Unix time in ms or less; use seconds")
    if form is not _OWN or start > _UNIX_TIME_SECONDS:
        calls = [replace(call, arrival=call.arrival - start) for call in calls]
    name = table.source if form is _OWN else f"{table.source} ({form.name})"
    return _tidied(calls, name, _notes(table, form))


def _recognise(table: Table) -> _Format:
    def missing(form: _Format) -> list[str]:
        absent = [name for name in form.required if not table.has(name)]
        stand_ins = {"prompt_tokens": "prompt", "output_tokens": "questions"}
        return [name for name in absent if not table.has(stand_ins.get(name, name))]

    form = min(_FORMATS, key=lambda form: len(missing(form)))
    if missing(form):
        hint = "; a file of prompts alone goes to --prompts" if table.has("prompt") else ""
        raise PacelineError(
            f"{table.source} has no column {' or '.join(missing(form))}: it needs "
            f"{', '.join(form.required)}, and has {list(table.columns.values())!r:.200}{hint}"
        )
    return form


def _with_ids(calls: list[Call], rows: list[TableRow]) -> list[Call]:
    """Check the ids that were given, and number the other rows."""
    places: dict[str, str] = {}
    for call, row in zip(calls, rows, strict=True):
        if call.id and places.setdefault(call.id, row.place) != row.place:
            raise row.error("id", f"{call.id!r} is already the id of {places[call.id]}")
    if len(calls) > 1 and column_key(calls[-1].id) in ("total", "totals", "sum"):
        raise rows[-1].error("id", "this looks like a row of totals; remove it, or change its id")

    def unused(name: str) -> str:
        return unused(f"#{name}") if name in places else name

    return [
        call if call.id else replace(call, id=unused(str(number)))
        for number, call in enumerate(calls, 1)
    ]


def _notes(table: Table, form: _Format) -> list[str]:
    notes = []
    known = {column_key(name) for name in form.required + form.optional}
    if ignored := [name for key, name in table.columns.items() if key not in known]:
        notes.append(f"Ignored columns: {', '.join(map(repr, ignored))}.")
    if form is _OWN and any(row.get("prompt_tokens") is None for row in table.rows):
        notes.append(f"Prompt text is counted as one token for every {BYTES_PER_TOKEN} bytes.")
    return notes


def _tidied(calls: list[Call], name: str, notes: list[str]) -> Workload:
    """Drop failed requests and the parts of prefixes that nobody shares, and sort by arrival."""
    kept = [call for call in calls if call.prompt_tokens and call.output_tokens]
    if not kept:
        raise PacelineError(f"{name} has no request with both a prompt and an answer")
    if len(kept) < len(calls):
        notes = [*notes, f"Left out as failed, having no tokens: {len(calls) - len(kept):,}."]
    kept.sort(key=lambda call: call.arrival)
    return Workload(_with_shared_prefixes_only(kept), name, notes=tuple(notes))


def _with_shared_prefixes_only(calls: list[Call]) -> list[Call]:
    uses = Counter(part for call in calls for part, _ in call.prefix)
    return [
        replace(call, prefix=tuple(takewhile(lambda part: uses[part[0]] > 1, call.prefix)))
        for call in calls
    ]
