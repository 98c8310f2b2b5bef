"""docs/limits.md lists every limit, with the numbers that the code has."""

import re
from importlib.util import find_spec
from pathlib import Path

import paceline

ROOT = Path(paceline.__file__).parent
PAGE = Path(__file__).parents[1] / "docs" / "limits.md"
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}

# By how a row begins: its module, and the constant behind each of its numbers.
ROWS = {
    "Requests running": "config DEFAULT_QUEUE_LIMIT",
    "Memory of all": "server.http.memory MAX_RESERVED_BYTES",
    "Size, before": "server.http.body MAX_BODY_BYTES",
    "Frames": "server.http.body MAX_FRAMES",
    "Levels of nesting": "protocols.wire MAX_NESTING",
    "Opening brackets": "protocols.wire MAX_BRACKETS",
    "`n`": "engine.inputs.params MAX_CHOICES",
    "A list of prompts": "protocols.openai.requests MAX_CHOICES_OF_A_LIST",
    "The prompts of a list": "protocols.openai.requests MAX_TOKENS_OF_A_LIST",
    "`stop`": "engine.inputs.params MAX_STOPS MAX_STOP_CHARACTERS",
    "`stop_token_ids`": "engine.inputs.params MAX_STOP_TOKENS",
    "`logit_bias`": "engine.inputs.params MAX_BIASED_TOKENS",
    "Logprob alternatives": "engine.inputs.params MAX_LOGPROBS",
    "Logprobs in a reply": "engine.inputs.logprob_limit MAX_LOGPROBS_IN_ALL",
    "`user`": "protocols.openai.requests MAX_USER_CHARACTERS",
    "TGI's `inputs`": "protocols.tgi.requests MAX_REPEATED_CHARACTERS",
    "A schema": "engine.decoding.grammar MAX_SCHEMA_KEYS",
    "Its `patternProperties`": "engine.decoding.grammar MAX_KEY_PATTERNS",
    "A regular expression": "engine.decoding.grammar MAX_STRING_CHARACTERS",
    "A request's schemas": "engine.decoding.grammar MAX_GRAMMAR_CHARACTERS",
    "`tools`": "protocols.openai.forms MAX_TOOLS",
    "A tool's name": "protocols.openai.forms MAX_NAME_CHARACTERS",
    "`state`": "protocols.decisions.requests MAX_STATE_BYTES",
    "Nesting of a state": "protocols.decisions.requests MAX_DEPTH",
    "`questions`": "protocols.decisions.requests MAX_QUESTIONS",
    "A question's id": "protocols.decisions.requests MAX_ID_CHARACTERS",
    "Options": "protocols.decisions.requests MAX_OPTIONS",
    "Levels of a `score`": "protocols.decisions.requests MAX_LEVELS",
    "An instruction": "protocols.decisions.requests MAX_TEXT_CHARACTERS",
    "Those prompts": "protocols.decisions.decision MAX_TOTAL_TOKENS",
    "`prompt` or": "protocols.tokens MAX_TEXT_BYTES",
    "`tokens`": "protocols.tokens MAX_TOKENS",
    "An upload |": "server.routes.batches MAX_FILE_BYTES",
    "Uploads at once": "server.routes.batches MAX_UPLOADS",
    "An upload that": "server.routes.batches UPLOAD_PATIENCE_SECONDS",
    "A file's name": "server.routes.batches MAX_NAME_CHARACTERS",
    "Files and unfinished": "jobs.store MAX_STORE_BYTES",
    "Files |": "jobs.store MAX_FILES",
    "Unfinished batches": "jobs.store MAX_UNFINISHED_BATCHES",
    "A batch's `metadata`": "protocols.openai.batches MAX_METADATA_KEYS "
    "MAX_METADATA_KEY_CHARACTERS MAX_METADATA_VALUE_CHARACTERS",
    "A row of a job": "jobs.rows MAX_ROW_CHARACTERS",
    "A page of a list": "server.routes.batches MAX_LISTED_FILES MAX_LISTED_BATCHES",
    "Wait for a request's": "server.http.connection IDLE_SECONDS",
    "Size of the headers": "server.http.connection MAX_HEAD_BYTES",
    "Wait for a body": "server.http.connection STALL_SECONDS LEAST_BYTES_PER_SECOND",
    "All the bodies": "server.http.connection MAX_HELD_BYTES",
    "A reply that": "server.http.connection STALL_SECONDS",
    "Unread tokens": "server.relay MAX_UNREAD_TOKENS",
    "Open connections": "server.http.connection USUAL_CONNECTIONS",
    "A step": "engine.engine STALL_SECONDS _STALL_FACTOR",
    "Wait for a [replica]": "cluster.serve.front REPLICA_WAIT_SECONDS",
    "Finishing requests": "server.process DRAIN_SECONDS",
    "The past": "telemetry.history MOST_REQUESTS MOST_STEPS MOST_BYTES",
    "Log lines": "server.http.logs MAX_WAITING_LINES",
    "Unknown request keys": "protocols.wire MAX_LOGGED_KEYS",
    "A what-if": "web.what_if MOST_SECONDS",
}


def constants(source):
    module, *names = source.split()
    return [(module, name) for name in names]


def value(module, name):
    """Read off the source, since one of the modules would import Ray."""
    source = Path(find_spec(f"paceline.{module}").origin).read_text()
    return eval(re.search(rf"^(?:\w+ = )*{name} = (?:\w+ = )*(.+)", source, re.MULTILINE)[1])


def test_each_number_on_the_page_is_the_codes():
    stated = {}
    for row, limit in re.findall(r"^\| (.+? \|) (.+?) \|", PAGE.read_text(), re.MULTILINE):
        if numbers := re.findall(r"(\d[\d,]*) ?([KMG]iB)?", limit):
            start = next((start for start in ROWS if row.startswith(start)), row)
            assert start not in stated
            stated[start] = [int(n.replace(",", "")) * UNITS[unit] for n, unit in numbers]
    assert stated == {row: [value(*each) for each in constants(ROWS[row])] for row in ROWS}


def test_each_limit_in_the_code_is_on_the_page():
    defined = set()
    for package in ("server", "protocols", "engine", "jobs", "cluster"):
        for path in (ROOT / package).rglob("*.py"):
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            names = re.findall(r"^MAX_\w+", path.read_text(), re.MULTILINE)
            defined |= {(module, name) for name in names}
    assert defined - {name for source in ROWS.values() for name in constants(source)} == set()
