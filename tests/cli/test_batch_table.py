import csv
import io
import json
from pathlib import Path

import pytest

from paceline import LLM, SamplingParams
from paceline.jobs.results import ModelMark, ResultFile
from paceline.jobs.rows import Result
from paceline.jobs.tables.prompts import PromptJob
from tests.job_files import jsonl, parsed

TABLE = 'Export\n\nid,Full Text,lang\n1,"Late, {lang}",fr\n2,,\n3,=1+1,de\n'
PROMPT = 'In {lang}, as {"a": {"b": 1}} or {{id}}: {full_text}'
SCHEMA = {"properties": {"id": {"enum": ["=a", "=b"]}, "ok": {"type": "boolean"}}}


@pytest.fixture
def batch(paceline, tiny_model):
    Path("in.csv").write_text(TABLE)
    Path("schema.json").write_text(json.dumps(SCHEMA))
    return lambda rest: paceline(f"batch {rest} --model {tiny_model()} --threads 1")


def cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_each_row_gets_the_answer_to_its_own_prompt_and_the_job_resumes(batch, tiny_model):
    command, out = f"in.csv --prompt '{PROMPT}' --max-tokens 6 -o out.jsonl", Path("out.jsonl")
    assert "1 of 3 rows failed; the first is on line 5: column lang and" in batch(command).error
    first, empty, _ = parsed(whole := out.read_text())
    content = 'In fr, as {"a": {"b": 1}} or {id}: Late, {lang}'
    with LLM(tiny_model(), threads=1) as llm:
        params = SamplingParams(max_tokens=6, temperature=0)
        [expected] = llm.chat([{"role": "user", "content": content}], params).choices
    assert (first["answer"], empty["answer"]) == (expected.text.strip(), None)
    assert first["error"].startswith("line 4: the answer was cut short")

    out.unlink()
    results = Path("out.jsonl.results.jsonl")
    results.write_bytes(results.read_bytes()[:-20])
    assert "(2 from an earlier run)" in batch(command).out
    assert out.read_text() == whole
    assert "another input" in batch(command.replace("In ", "Into ")).error


def test_a_schema_gives_a_column_for_each_field(batch):
    Path("in.jsonl").write_text(
        jsonl([{"id": 1, "text": "Hi"}, {"id": float("nan"), "text": "Ho", "tags": ["x"]}])
    )
    command = "in.jsonl --prompt {text} --schema schema.json"
    assert batch(f"{command} -o out.csv").error is None
    header, *rows = cells(Path("out.csv").read_text())
    assert header == ["id", "text", "tags", "paceline_id", "ok"]
    assert [row[:3] for row in rows] == [["1", "Hi", ""], ["", "Ho", '["x"]']]
    assert all(row[3] in ("'=a", "'=b") and row[4] in ("true", "false") for row in rows)
    assert "2 of 2 rows are empty" in batch(f"{command} --max-tokens 3").error


@pytest.mark.parametrize(
    ("answer", "cell"), [("=A1", "'=A1"), ("- a", "'- a"), ("-1", "-1"), ("a\r=A1", "a\n=A1")]
)
def test_an_answer_stays_text_in_one_cell(tmp_path, answer, cell):
    (tmp_path / "in.csv").write_text("text\nHi\n")
    job = PromptJob(tmp_path / "in.csv", "{text}", None, 9, 0)
    body = {"usage": {}, "choices": [{"message": {"content": answer}, "finish_reason": "stop"}]}
    with ResultFile(tmp_path / "results", job.source.digest, 1) as results:
        results.use_model(ModelMark("model", "digest"))
        results.append([Result(1, 2, "row-1", 200, body)])
        assert cells(b"".join(job.output(results, None)).decode())[1:] == [["Hi", cell]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prompt Hello", "the same for every row"),
        ("--prompt '{lang} {body}'", "no columns called 'body'; its columns are id, Full Text"),
        ("--prompt {lang} --schema in.csv", "must hold the JSON Schema of an object"),
        ("--prompt {lang} --max-tokens 0", "max_tokens"),
        ("--prompt {lang} -o in.csv", "never overwritten"),
        ("", "give --output"),
    ],
)
def test_a_mistake_is_named_before_any_model_is_loaded(paceline, arguments, message):
    Path("in.csv").write_text(TABLE)
    assert message in paceline(f"batch in.csv {arguments} --model ./no/such").error
