import json

import pytest

from paceline.capacity.workloads.workload import Call
from paceline.capacity.workloads.workload_files import read_workload
from paceline.errors import PacelineError

HEADER = "id,arrival,prompt_tokens,output_tokens\n"
CLEAN = HEADER + "a,0.5,1200,40\né,2.25,96,8\n"
CALLS = [
    Call(id="a", arrival=0.5, prompt_tokens=1200, output_tokens=40, max_tokens=40),
    Call(id="é", arrival=2.25, prompt_tokens=96, output_tokens=8, max_tokens=8),
]
OBJECTS = [
    {"id": "a", "arrival": 0.5, "prompt_tokens": 1200, "output_tokens": 40, "user": None},
    {"id": "é", "arrival": "2.25", "prompt_tokens": 96.0, "output_tokens": 8},
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "load"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_workload(path)

    return read


SAVED_FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows code page": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n").rstrip(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "title": "Monday's load, from the proxy\n\n" + CLEAN,
    "letter case": CLEAN.replace(HEADER, "ID, Arrival, Prompt Tokens, outputTokens\n"),
    "unsorted": HEADER + "é,2.25,96,8\na,0.5,1200,40\n",
    "joined files": HEADER + "a,0.5,1200,40\n" + HEADER + "é,2.25,96,8\n",
    "json lines": "\n".join(map(json.dumps, OBJECTS)),
    "json array": json.dumps(OBJECTS, indent=2),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    assert read(SAVED_FORMS[form]).calls == CALLS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n" + CLEAN + "\nc,3,many,1", "line 6, column prompt_tokens: expected a whole"),
        (HEADER + "a,-1,1,1", "line 2, column arrival: expected a number of at least 0"),
        (HEADER + "a,1700000000000,1,1", "line 2, column arrival: this looks like Unix time in ms"),
        (HEADER + "a,NaN,1,1", "line 2, column arrival"),
        (HEADER + "a,0,1,0", "line 2, column output_tokens: expected a whole number of at least 1"),
        (HEADER + "a,0,1.5,1", "line 2, column prompt_tokens"),
        (HEADER + "a,0,1", "line 2, column output_tokens"),
        (HEADER + "a,0,5,1,1", "line 2, column 5: the header has only 4"),
        (HEADER + 'a,0,"1,1\nb,0,1,1', "line 2: a quote is out of place"),
        (CLEAN + "a,3,1,1", "line 4, column id: 'a' is already the id of line 2"),
        (CLEAN + "Total,2.75,1296,48", "line 4, column id: this looks like a row of totals"),
        ("arrival;prompt_tokens;output_tokens\n1,250;1;1", "'1,250' is ambiguous"),
        ("arrival,prompt_tokens\n0,1", "has no column output_tokens"),
        ("arrival,Arrival,prompt_tokens\n0,1,1", "column arrival appears twice"),
        ("0,1,1", "has no header"),
        ("", "it is empty"),
        (HEADER, "has no requests"),
        (b"PK\x03\x04...", "save it as CSV"),
        (json.dumps(OBJECTS[0]) + '\n{"arrival": }', "at line 2, column 13"),
        (json.dumps(OBJECTS[0]) + "\n7", "line 2: expected an object"),
        (json.dumps({**OBJECTS[0], "arrival": True}), "line 1, column arrival"),
        (json.dumps({**OBJECTS[0], "service_tier": "gold"}), "expected default or flex"),
        (json.dumps({**OBJECTS[0], "prefix_tokens": 5}), "column prefix_id"),
        (json.dumps({**OBJECTS[0], "prefix_id": 1, "prefix_tokens": 1201}), "more than the prompt"),
        (json.dumps({**OBJECTS[0], "questions": 1.5}), "column questions"),
    ],
)
def test_a_fault_is_named_with_its_place(read, content, message):
    with pytest.raises(PacelineError) as caught:
        read(content)
    assert message in str(caught.value)


def test_optional_columns_are_read_and_unknown_ones_reported(read):
    workload = read(
        "arrival,prompt_tokens,output_tokens,max_tokens,service_tier,user,max_token\n"
        "0,5,6,100,Flex,ann,1\n"
    )
    [call] = workload.calls
    assert (call.id, call.max_tokens, call.service_tier, call.user) == ("1", 100, "flex", "ann")
    assert workload.notes == ("Ignored columns: 'max_token'.",)


def test_prompt_text_gives_a_length_and_its_shared_start(read):
    prompts = ["x" * 128 + "one" * 24, "x" * 128 + "two" * 24, "y" * 200]
    rows = [{"arrival": 0, "prompt": prompt, "output_tokens": 1} for prompt in prompts]
    one, two, other = read(json.dumps(rows)).calls
    assert one.prompt_tokens == 50
    assert one.prefix == two.prefix
    assert sum(tokens for _, tokens in one.prefix) == 32
    assert other.prefix == ()


def test_unix_times_start_from_zero(read):
    calls = read(HEADER + "a,1700000000.5,1,1\nb,1700000002,1,1").calls
    assert [call.arrival for call in calls] == [0, 1.5]


def lengths(workload):
    return [(round(c.arrival, 6), c.prompt_tokens, c.output_tokens) for c in workload.calls]


def test_an_azure_trace_is_recognised(read):
    workload = read(
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
        "2024-02-29 23:59:59.5000000,300,40\r\n2024-03-01 00:00:01.2500010,20,7"
    )
    assert lengths(workload) == [(0, 300, 40), (1.750001, 20, 7)]
    assert "Azure" in workload.name


def test_a_burstgpt_trace_loses_its_failed_requests_and_says_so(read):
    workload = read(
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,"
        "Log Type\n7,s,1,M,30,4,34,API log\n8,,0,M,50,0,50,API log\n10,s,2,M,60,9,69,API log\n"
    )
    assert lengths(workload) == [(0, 30, 4), (3, 60, 9)]
    assert workload.notes == ("Left out as failed, having no tokens: 1.",)


def test_a_mooncake_trace_keeps_its_shared_prefixes_when_scaled(read):
    rows = [(0, 1100, [1, 2, 3]), (1500, 1300, [1, 2, 4]), (3000, 600, [1, 5])]
    workload = read(
        "\n".join(
            json.dumps({"timestamp": ms, "input_length": n, "output_length": 3, "hash_ids": ids})
            for ms, n, ids in rows
        )
    )
    assert lengths(workload) == [(0, 1100, 3), (1.5, 1300, 3), (3, 600, 3)]
    scaled = workload.scaled(time_scale=2, length_scale=0.125)
    assert lengths(scaled) == [(0, 138, 1), (3, 162, 1), (6, 75, 1)]
    first, second, third = (call.prefix for call in scaled.calls)
    assert [tokens for _, tokens in first] == [64, 64]
    assert (second, third) == (first, first[:1])


def test_a_qwen_trace_is_in_seconds_and_blocks_of_sixteen(read):
    rows = [
        {"timestamp": at, "input_length": 48, "output_length": 5, "hash_ids": [7, n, n + 1]}
        for n, at in ((10, 0.0), (20, 12.5))
    ]
    workload = read("\n".join(json.dumps({"chat_id": n, **row}) for n, row in enumerate(rows)))
    assert lengths(workload) == [(0, 48, 5), (12.5, 48, 5)]
    assert [tokens for _, tokens in workload.calls[1].prefix] == [16]
    with pytest.raises(PacelineError, match=r"line 1, column hash_ids: 3 ids are too many"):
        read("\n".join(map(json.dumps, rows)))


def test_a_vidur_trace_is_read(read):
    trace = "arrived_at,num_prefill_tokens,num_decode_tokens\n1.0,70,9\n3.5,20,4\n"
    assert lengths(read(trace)) == [(0, 70, 9), (2.5, 20, 4)]
