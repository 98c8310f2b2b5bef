"""Whatever a file holds, a job gives a result for each row or one clear error."""

import csv
import io
import json
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paceline.engine.launch import launch
from paceline.errors import PacelineError
from paceline.jobs.results import ResultFile, parse_result
from paceline.jobs.rows import request_rows
from paceline.jobs.runner import run_job
from paceline.jobs.source import Source
from paceline.jobs.tables.decisions import decision_job
from paceline.jobs.tables.job import Job
from paceline.settings import Settings
from tests.job_files import QUESTIONS, jsonl, parsed

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=70)

CHOICE = {"type": "choice", "instructions": "Which?", "criteria": {"a": "One", "b": "Two"}}
ROWS = [
    {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}},
    {"id": 7, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    {"state": "Ugh", "questions": QUESTIONS, "expected": True},
    {"state": {"text": "Fine"}, "questions": QUESTIONS | {"c": CHOICE}, "expected": {"c": "a"}},
]
TABLE = 'id,text,label\n1,"Late, again",yes\n2,"Two\nlines",no\n3,=1+1,\n'
PIECES = [*'{}[]",;:\\\n\r\t\0 #=\x1a\x1b\ufeff\u2028é', "\\ud800", "NaN", "1e999", "text", "null"]

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(PIECES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(PIECES), inner),
    max_leaves=3,
)
keys = st.sampled_from(sorted({key for row in ROWS for key in row}))
rows = st.builds(dict.__or__, st.sampled_from(ROWS), st.dictionaries(keys, values, max_size=2))
json_texts = st.builds(
    lambda write, some: write(some),
    st.sampled_from([jsonl, json.dumps, partial(json.dumps, indent=1)]),
    st.lists(rows, max_size=3),
)


@st.composite
def damaged(draw, texts, above=""):
    """A text with pieces cut out and put in, in some encoding, and perhaps with stray bytes.

    What is `above` it stays whole.
    """

    def splice(whole, piece, start=0):
        at = draw(st.integers(start, len(whole)))
        return whole[:at] + piece + whole[at + draw(st.sampled_from([0, 0, 1, 5, 500])) :]

    text = draw(texts)
    for piece in draw(st.lists(st.sampled_from(PIECES), max_size=3)):
        text = splice(text, piece)
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    data, start = (above + text).encode(encoding), len(above.encode(encoding)) if above else 0
    return splice(data, draw(st.binary(max_size=3)), start) if draw(st.booleans()) else data


@pytest.fixture(scope="module")
def engine(tiny_model):
    with closing(launch(tiny_model(), Settings(threads=1, max_model_len=512))) as engine:
        yield engine


def outcome(engine, data, open_job):
    """Each row's status, and what `decide` would write. A refused file has no rows."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "in")
        path.write_bytes(data)
        try:
            job = open_job(path)
        except PacelineError as error:
            assert str(error).encode()
            return [], None
        source = getattr(job, "source", job)
        with ResultFile(Path(folder, "out"), source.digest, source.count) as results:
            list(run_job(source, results, engine, 8))
            ordered = [parse_result(line) for line in results.lines()]
            assert [result.number for result in ordered] == [*range(1, source.count + 1)]
            statuses = [result.status for result in ordered]
            assert set(statuses) <= {200, 400}  # a bug would be 500
            if not isinstance(job, Job) or (job.is_single and statuses == [400]):
                return statuses, None
            job.report(results)
            return statuses, b"".join(job.output(results, None)).decode("utf-8-sig")


@seeded
@given(damaged(json_texts, above=jsonl(ROWS)))
def test_damage_costs_no_request_above_it(engine, data):
    statuses, _ = outcome(engine, data, lambda path: Source(path, partial(request_rows, path)))
    assert statuses[:4] == [200] * 4


@seeded
@given(damaged(json_texts, above=jsonl(ROWS)))
def test_damage_costs_no_decision_above_it(engine, data):
    statuses, text = outcome(engine, data, decision_job)
    if text is None:  # a true answer that does not fit is all that may stop the whole job
        with TemporaryDirectory() as folder, pytest.raises(PacelineError, match="true answer"):
            Path(folder, "in").write_bytes(data)
            decision_job(Path(folder, "in"))
        return
    answered = [list(row.get("answers", ())) for row in parsed(text)]
    assert answered[:4] == [[], [], ["angry"], ["angry", "c"]]
    assert len(answered) == len(statuses)


@seeded
@given(damaged(json_texts))
@example(json.dumps(ROWS[2]).encode())
def test_a_file_that_is_damaged_anywhere_meets_no_bug(engine, data):
    statuses, _ = outcome(engine, data, decision_job)
    assert statuses == [200] or data != json.dumps(ROWS[2]).encode()


@seeded
@given(damaged(st.just(TABLE)))
@example(TABLE.encode())
def test_a_table_comes_back_rectangular_and_with_no_formula(engine, data):
    _, table = outcome(engine, data, lambda path: decision_job(path, "text", ["verdict=Late?"]))
    assert table or data != TABLE.encode()
    if table:
        delimiter = table.partition("verdict")[0][-1]
        cells = list(csv.reader(io.StringIO(table, newline=""), delimiter=delimiter))
        assert len(set(map(len, cells))) == 1
        assert not any(cell.lstrip().startswith("=") for row in cells for cell in row)
