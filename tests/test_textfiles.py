import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline.textfiles import (
    UNICODE,
    csv_records,
    find_header,
    json_records,
    open_text,
    read_text,
)

OBJECTS = [{"n": 1, "text": "naïve \u2028 ☃"}, {"n": 2, "list": [{"a": "}"}]}, {"n": 3}]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in OBJECTS)


def read(text):
    return list(json_records(io.StringIO(text)))


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\r\n").encode("utf-16"),
        LINES.replace("\n", "\r").encode("utf-16-be"),
        ("// a comment\n\n" + LINES.replace("\n", ",\n\ufeff") + "\x1a").encode(),
        LINES.encode("utf-32"),
        LINES.replace("\n", "").encode(),
        json.dumps(OBJECTS).encode(),
        f"```json\n{json.dumps(OBJECTS, indent=0)[:-2]},\n]\n```".encode(),
        f"[ {', '.join(json.dumps(each, indent=2) for each in OBJECTS)} ]".encode(),
        json.dumps(OBJECTS, indent=2).encode(),
        "\n".join(json.dumps(each, indent=1) for each in OBJECTS).encode(),
    ],
)
def test_json_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    with open_text(tmp_path / "in", UNICODE) as file:
        assert [(r.value, r.problem) for r in json_records(file)] == [(o, None) for o in OBJECTS]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0, 9, 4070, 40_000]), st.none() | st.floats(0, 1))))
def test_a_cut_line_costs_only_itself_however_long_it_is(rows):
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
    with open_text(tmp_path / "in", UNICODE) as file:
        tracemalloc.start()
        huge, after = json_records(file, 50_000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert huge.problem == "the record has more than 50,000 characters"
    assert (after.line, after.value) == (2, {"n": 2})
    assert peak_bytes < 1_000_000


def test_bytes_that_are_not_utf8_spoil_only_their_own_line(tmp_path):
    (tmp_path / "in").write_bytes('{"a": "é"}\n'.encode("cp1252") + '{"a": "é"}'.encode())
    with open_text(tmp_path / "in", UNICODE) as file:
        legacy, good = json_records(file)
    assert "not UTF-8" in legacy.problem
    assert (good.value, good.problem) == ({"a": "é"}, None)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_arrays_items_are_what_their_own_lines_would_be(indent):
    """A row's seed comes from its value, and a data frame writes NaN for an empty cell."""
    odd = [float("nan"), -float("inf"), 10**30, 0.1, "\ud800", "\udc00", "😀", "NaN"]
    rows = [{"pad": "x" * (n % 50), "odd": odd} for n in range(1500)]  # cut at every offset
    found = read(json.dumps(rows, indent=indent))
    assert [(repr(r.value), r.problem) for r in found] == [(repr(row), None) for row in rows]


def test_an_array_on_one_line_is_read_in_little_memory(tmp_path):
    (tmp_path / "in").write_text(json.dumps([{"a": "x" * 500}] * 4000))
    with open_text(tmp_path / "in", UNICODE) as file:
        tracemalloc.start()
        good = sum(not record.problem for record in json_records(file))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert good == 4000
    assert peak_bytes < 500_000


@pytest.mark.parametrize("plain_rows", [0, 1023, 1024, 100_000])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_encoding_is_found_however_late_the_first_accent(tmp_path, encoding, plain_rows):
    text = "id,text\n" + "1,a\n" * plain_rows + "2,café\n3,“12 €”\n"
    (tmp_path / "in").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "in") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_text_that_is_padded_or_coloured_is_still_text(tmp_path, encoding):
    text = "id,text\n1,\x1b[31mcafé\x1b[0m" + "\0" * 20 + "\n"
    (tmp_path / "in").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "in") == text


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_a_file_in_two_encodings_is_never_garbled(tmp_path, encodings):
    (tmp_path / "in").write_bytes(b"".join("the café\n".encode(each) for each in encodings))
    with pytest.raises(PacelineError, match=r"line 2: .* as UTF-8"):
        read_text(tmp_path / "in")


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
