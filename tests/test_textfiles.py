import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.textfiles import JsonReader, csv_records, find_header, mend, open_text

OBJECTS = [{"n": 1, "text": "naïve \u2028 ☃"}, {"n": 2, "list": [{"a": "}"}]}, {"n": 3}]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in OBJECTS)


def read(text, most=None):
    return list(JsonReader(io.StringIO(text), most))


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\r\n").encode("utf-16"),
        LINES.replace("\n", "\r").encode("utf-16-be"),
        ("// a comment\n\n" + LINES.replace("\n", ",\n\ufeff") + "\x1a").encode(),
        json.dumps(OBJECTS).encode(),
        json.dumps(OBJECTS, indent=2).encode(),
        "\n".join(json.dumps(each, indent=1) for each in OBJECTS).encode(),
    ],
)
def test_json_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    with open_text(tmp_path / "in") as file:
        assert [(r.value, r.problem) for r in JsonReader(file)] == [(o, None) for o in OBJECTS]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0, 9, 16_370, 40_000]), st.none() | st.floats(0, 1))))
def test_a_cut_line_costs_only_itself_wherever_the_window_ends(rows):
    whole = [json.dumps({"a": [1, {"b": "x" * size}], "n": n}) for n, (size, _) in enumerate(rows)]
    lines = [
        line if cut is None else line[: 1 + int(cut * (len(line) - 2))]
        for line, (_, cut) in zip(whole, rows, strict=True)
    ]
    found = [(r.line, r.value and r.value["n"]) for r in read("\n".join(lines))]
    assert found == [(n + 1, n if cut is None else None) for n, (_, cut) in enumerate(rows)]


def test_a_broken_indented_value_is_one_bad_record():
    text = json.dumps(OBJECTS, indent=2).replace('"n": 2,', '"n": 2')
    first, broken, last = read(text)
    assert (first.value, last.value, last.item) == (OBJECTS[0], OBJECTS[2], 3)
    assert broken.line == 6
    assert broken.problem == "not valid JSON: Expecting ',' delimiter at line 8, column 5"


def test_an_array_that_was_cut_off_says_so():
    assert "never closed" in read(json.dumps(OBJECTS)[:-1])[-1].problem


def test_a_huge_line_is_passed_over_in_little_memory(tmp_path):
    (tmp_path / "in").write_text('{"a": "' + "x" * 8_000_000 + '"}\n{"n": 2}')
    tracemalloc.start()
    with open_text(tmp_path / "in") as file:
        huge, after = JsonReader(file, 50_000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert huge.problem == "the record has more than 50,000 characters"
    assert (after.line, after.value) == (2, {"n": 2})
    assert peak_bytes < 1_000_000


def test_bytes_that_are_not_utf8_spoil_only_their_own_line(tmp_path):
    (tmp_path / "in").write_bytes('{"a": "é"}\n'.encode("cp1252") + '{"a": "é"}'.encode())
    with open_text(tmp_path / "in") as file:
        legacy, good = JsonReader(file)
    assert "not UTF-8" in legacy.problem
    assert mend(legacy.value["a"]) == good.value["a"] == "é"


def test_a_quote_left_open_swallows_no_rows():
    text = 'a,b\n1,"open\n2,plain\n\n3,"two\nlines"\n4,"open again\n5,last'
    records = list(csv_records(io.StringIO(text), ",", 1, 1000))
    assert [(r.line, r.problem is None) for r in records] == [
        (2, False), (3, True), (5, True), (7, False), (8, True),
    ]  # fmt: skip
    assert records[2].cells == ["3", "two\nlines"]


def test_the_header_is_found_below_a_title_with_its_delimiter():
    assert find_header(["Tickets, March\n", "\n", ';"Text"\n'], ["text"], 1) == (2, ";")
    assert find_header(["id,body\n"], ["text"], 1) is None
