import csv
import io
import json
import tomllib
from pathlib import Path

import pytest

from paceline import LLM
from tests.job_files import QUESTIONS, jsonl, parsed

TEXTS = ["This is the third time!", "Thanks, all good", "Café\nclosed"]
TABLE = 'id,Text\n1,This is the third time!\n2,"Thanks, all good"\n3,"Café\nclosed"\n'
ASK = "in.csv --column text --question 'angry=Is the writer angry?'"


@pytest.fixture(scope="module")
def odds(tiny_model):
    """What the Python API says of each text."""
    with LLM(tiny_model(), threads=1) as llm:
        return {text: llm.decide(text, QUESTIONS)["answers"]["angry"]["noul"] for text in TEXTS}


@pytest.fixture
def decide(paceline, tiny_model):
    return lambda arguments: paceline(f"decide {arguments} --model {tiny_model()} --threads 1")


def cells(text, delimiter=","):
    return list(csv.reader(io.StringIO(text.removeprefix("\ufeff")), delimiter=delimiter))


def test_one_request_gets_one_indented_reply(decide, odds):
    request = {"model": "jev-latest", "state": TEXTS[0], "questions": QUESTIONS}
    Path("one.json").write_text(json.dumps(request, indent=4))
    printed = decide("one.json").out
    assert printed.startswith('{\n  "model": ')
    assert json.loads(printed)["answers"] == {"angry": {"type": "noul", "noul": odds[TEXTS[0]]}}

    assert decide("one.json --output new/reply.json").error is None
    assert [path.name for path in Path("new").iterdir()] == ["reply.json"]
    assert "never overwritten" in decide("one.json --output new/reply.json").error


def test_lines_of_requests_get_lines_of_answers_and_a_score(decide, odds):
    rows = [
        {"id": text, "state": text, "questions": QUESTIONS, "expected": p == max(odds.values())}
        for text, p in odds.items()
    ]
    Path("in.jsonl").write_text(jsonl([*rows, "{oops", {"prompt": "Hi"}]))
    outcome = decide("in.jsonl -o out.jsonl")
    *good, broken, chat = parsed(Path("out.jsonl").read_text())
    assert [(row["custom_id"], row["answers"]["angry"]["noul"]) for row in good] == [*odds.items()]
    assert (broken["error"]["line"], chat["error"]["line"]) == (4, 5)
    assert "2 of 5 rows failed" in outcome.error
    assert outcome.line("'angry'") == "against the expected answers: 3 rows, 1 of them yes"
    assert outcome.line("  AUC").startswith("1.000 ± ")
    assert "accuracy of 100.0%" in outcome.line("  best threshold")


@pytest.mark.parametrize(
    ("data", "delimiter"),
    [
        (TABLE.encode(), ","),
        (("Tickets\n\n" + TABLE).replace("\n", "\r\n").encode("utf-16"), ","),
        (TABLE.replace(",", ";").replace("; ", ", ").encode("cp1252"), ";"),
    ],
)
def test_a_table_comes_back_with_a_column_for_each_question(decide, odds, data, delimiter):
    Path("in.csv").write_bytes(data)
    header, *rows = cells(decide(f"{ASK} --question 'Is it late?'").out, delimiter)
    assert header == ["id", "Text", "angry", "Is it late?"]
    expected = [[str(n), text, f"{p:.6f}"] for n, (text, p) in enumerate(odds.items(), 1)]
    assert [row[:3] for row in rows] == expected
    assert all(0 < float(row[3]) < 1 and row[3] != row[2] for row in rows)


def test_a_text_gets_one_answer_however_its_accents_and_spaces_were_saved(decide, odds):
    saved = TABLE.replace("é", "e\u0301").replace("all good", "all\xa0good")
    Path("in.csv").write_text(saved)
    rows = cells(decide(ASK).out)[1:]
    assert [row[:2] for row in rows] == cells(saved)[1:]
    assert [row[2] for row in rows] == [f"{p:.6f}" for p in odds.values()]


def test_a_stray_byte_costs_only_its_row(decide, odds):
    Path("in.csv").write_bytes(TABLE.encode() + "4,The café\n".encode("cp1252"))
    *good, stray = cells(decide(ASK).out)[1:]
    assert [row[1:3] for row in good] == [[text, f"{p:.6f}"] for text, p in odds.items()]
    assert stray == ["4", "The caf?", "", "line 6: the text is not UTF-8; save the file as UTF-8"]


def test_a_plain_list_of_texts_needs_no_quotes(decide):
    Path("in.csv").write_text('text\nThanks, all good\n"Fine" he said\n')
    assert [row[0] for row in cells(decide(ASK).out)[1:]] == ["Thanks, all good", '"Fine" he said']


def test_bad_rows_stay_in_the_table_and_formulas_stay_text(decide):
    Path("in.csv").write_text('id,text\n-1.5,=1+1\n2,\n3,a,b\n4,"open\n@5,fine\n')
    outcome = decide(ASK)
    header, *rows = cells(outcome.out)
    assert header == ["id", "text", "angry", "error"]
    assert [(*row[:2], bool(row[2]), row[3][:6]) for row in rows] == [
        ("-1.5", "'=1+1", True, ""),
        ("2", "", False, "line 3"),
        ("3", "a,b", False, "line 4"),
        ("4", '"open', False, "line 5"),
        ("'@5", "fine", True, ""),
    ]
    assert "3 of 5 rows failed" in outcome.error


def test_a_table_resumes_can_be_scored_again_and_is_never_overwritten(decide):
    Path("in.csv").write_text("text,label,calm\nGrr,yes,0\nHi,no,1\nHm,,\n")
    command, out = f"{ASK} -o out.csv", Path("out.csv")
    first = decide(command)
    assert first.line("'angry'") == "against column 'label': 2 rows, 1 of them yes"
    whole, results = out.read_bytes(), Path("out.csv.results.jsonl")
    out.unlink()
    results.write_bytes(results.read_bytes()[:-20])
    assert "(2 from an earlier run)" in decide(command).out
    assert out.read_bytes() == whole

    again = decide(f"{command} --truth calm")
    assert float(again.line("  AUC")[:5]) == 1 - float(first.line("  AUC")[:5])
    assert "another input" in decide(f"{command} --question 'Is it late?'").error
    out.write_bytes(whole + b"my note\n")
    assert "never overwritten" in decide(command).error
    assert "never overwritten" in decide(f"{ASK} -o in.csv").error
    assert out.read_bytes() == whole + b"my note\n"
    assert not Path("in.csv.results.jsonl").exists()


@pytest.mark.parametrize("key", ["answers", "angry", "noul"])
def test_a_result_that_was_edited_by_hand_is_named(decide, key):
    Path("in.csv").write_text(TABLE)
    decide(f"{ASK} -o out.csv")
    Path("out.csv").unlink()
    results = Path("out.csv.results.jsonl")
    results.write_text(results.read_text().replace(f'"{key}":', '"other":', 1))
    line = parsed(results.read_text())[0]["paceline"]["line"]
    assert f"the result for line {line} has been changed" in decide(f"{ASK} -o out.csv").error
    assert not Path("out.csv").exists()


TOML = """
[team]
type = "choice"
instructions = "Which team?"
criteria = ["billing", "=shipping"]

[urgency]
type = "score"
criteria = ["low", "mid", "high"]

[angry]
type = "noul"
instructions = "Is the writer angry?"
"""
EVERY = "in.csv --column text --questions q.toml"


def test_every_kind_of_question_gets_its_columns_in_the_form_of_the_extension(decide, tiny_model):
    Path("in.csv").write_text(TABLE)
    Path("q.toml").write_text(TOML, "utf-16", newline="\r\n")
    questions = tomllib.loads(TOML)
    questions["team"]["criteria"] = dict.fromkeys(questions["team"]["criteria"])
    Path("q.json").write_text(json.dumps({"questions": questions}))
    with LLM(tiny_model(), threads=1) as llm:
        team, urgency, angry = llm.decide(TEXTS[0], questions)["answers"].values()
    levels = [*urgency["probabilities"].values()]
    expected = {
        "id": "1",
        "Text": TEXTS[0],
        "team": team["choice"],
        "team_confidence": round(team["confidence"], 6),
        "urgency": ["low", "mid", "high"][levels.index(max(levels))],
        "urgency_confidence": round(urgency["confidence"], 6),
        "urgency_score": round(urgency["score"], 6),
        "angry": "yes" if angry["noul"] >= 0.5 else "no",
        "angry_confidence": round(abs(2 * angry["noul"] - 1), 6),
        "angry_probability": round(angry["noul"], 6),
    }
    assert decide(f"{EVERY} -o out.jsonl").error is None
    rows = parsed(Path("out.jsonl").read_text())
    assert (rows[0], len(rows)) == (expected, 3)
    decide("in.csv --column text --questions q.json -o out.json")
    assert json.loads(Path("out.json").read_text()) == rows
    decide(f"{EVERY} -o out.tsv")
    header, first, *_ = cells(Path("out.tsv").read_text(), "\t")
    assert (header, first[2].lstrip("'"), float(first[3])) == (
        list(expected),
        team["choice"],
        expected["team_confidence"],
    )


def test_requests_come_out_as_a_table_if_the_extension_says_so(decide, odds):
    Path("in.jsonl").write_text(jsonl(["{oops", {"state": TEXTS[0], "questions": QUESTIONS}]))
    decide("in.jsonl -o out.csv")
    header, bad, good = cells(Path("out.csv").read_text())
    assert ",".join(header) == "custom_id,state,angry,angry_confidence,angry_probability,error"
    assert (good[:2], good[4:]) == (["row-2", TEXTS[0]], [f"{odds[TEXTS[0]]:.6f}", ""])
    assert bad[-1].startswith("line 1: not valid JSON")


def test_a_column_with_a_questions_name_holds_its_true_answers(decide):
    Path("in.csv").write_text("text,Team,level\nA,Billing. ,1\nB,=shipping,3.0\nC,,mid\n")
    Path("q.toml").write_text(TOML)
    assert decide(f"{EVERY} -o a.csv").line("'team'") == "against column 'Team': 2 rows"
    assert cells(Path("a.csv").read_text())[0][1:4] == ["Team", "level", "paceline_team"]
    outcome = decide(f"{EVERY} -o a.csv --truth urgency=level")
    rows = [sum(map(int, outcome.line(f"  {level}").split())) for level in ("low", "mid", "high")]
    assert rows == [1, 1, 1]


@pytest.mark.parametrize(
    ("column", "asked", "message"),
    [
        ("1 2 3", "--question Urgent? --truth gold", "line 3, column 'gold': question 'Urgent?'"),
        ("billing sales", "--questions q.toml --truth team=gold", "are billing, =shipping"),
        ("1 2", "--questions q.toml --truth urgency=gold", "from 0 or from 1"),
        ("0 3", "--questions q.toml --truth urgency=gold", "cannot have the true answer '3'"),
    ],
)
def test_true_answers_that_do_not_fit_are_refused_at_once(paceline, column, asked, message):
    Path("in.csv").write_text("text,gold\n" + "".join(f"Hi,{one}\n" for one in column.split()))
    Path("q.toml").write_text(TOML)
    assert message in paceline(f"decide in.csv --column text {asked} --model ./no/such").error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.csv", "needs --column and --questions"),
        ("in.csv --column text", "needs both"),
        ("in.csv --column body --question Late?", "no header with the column 'body'"),
        ("in.csv --column text --question 'Which team?'", "takes a yes/no question"),
        ("in.csv --column text --question 'When it came, was it wet?'", "neither a folder"),
        (f"{ASK} --truth gold", "no columns called 'gold'; its columns are id, Text"),
        (f"{ASK} --question Late? --truth id", "once for each question"),
        (f"{ASK} --question angry=Late?", "repeats another's name"),
        (f"{ASK} --questions one.json", "not both"),
        (f"{ASK} -o out.xlsx", "end it in .csv"),
        ("in.csv --column text --questions in.csv", "nor valid TOML"),
        ("in.csv --column text --questions one.json", "must hold questions by name"),
        ("one.json --column text --question Late?", "no columns called 'text'"),
        ("one.json", "questions: "),
        ("scored.jsonl", "line 1: question 'angry' cannot have the true answer 2"),
    ],
)
def test_a_mistake_is_named_before_any_model_is_loaded(paceline, arguments, message):
    Path("in.csv").write_text(TABLE)
    Path("one.json").write_text('{"state": "Hi"}')
    Path("scored.jsonl").write_text(jsonl([{"state": "Hi", "questions": QUESTIONS, "expected": 2}]))
    assert message in paceline(f"decide {arguments} --model ./no/such").error
