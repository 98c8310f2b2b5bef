"""Whatever a file holds, its readers give a result that can be used, or one clear error."""

import csv
import io
import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paceline import simulate
from paceline.capacity.workloads.prompt_files import read_prompts
from paceline.capacity.workloads.workload_files import read_workload
from paceline.errors import PacelineError
from paceline.telemetry.run import run_lines

OWN = {"id": "a", "arrival": 0.5, "prompt_tokens": 40, "output_tokens": 3, "max_tokens": 5}
ROWS = [
    OWN | {"prefix_id": "p", "prefix_tokens": 16, "service_tier": "flex", "user": "u"},
    {"arrival": 1, "prompt": "Hello", "output_tokens": 2, "questions": 2},
    {"TIMESTAMP": "2023-11-16 18:15:46.68", "ContextTokens": 9, "GeneratedTokens": 2},
    {"Timestamp": 5, "Model": "m", "Request tokens": 9, "Response tokens": 2},
    {"timestamp": 5, "input_length": 600, "output_length": 2, "hash_ids": [1, 2]},
    {"messages": [{"role": "user", "content": "Hello"}]},
]
ODD_VALUES = st.sampled_from(
    [
        *(None, True, 0, -1, 2.5, 1e14, 1e300, 10**400, math.nan, math.inf, [], [[]], {}, [{}]),
        *("", " ", "x", "1,250", "1.250", "1 2", "1e999", "²", "٣", "\0", "\ud800", '"', "a\nb"),
        *("9" * 5000, "0001-01-01T00:00+23:59", "9999-12-31", [1, "a", None], {"prompt": 5}),
    ]
)
SPLINTERS = st.sampled_from(
    [b"", b'"', b",", b";", b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b"]", b"{", b"[" * 2000]
)
QUICK = settings(
    derandomize=True, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck)
)


@st.composite
def altered(draw, document):
    """A copy with one value, at any depth, replaced or left out."""
    if not (isinstance(document, list | dict) and document):
        return draw(ODD_VALUES)
    copy = document.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    match draw(st.integers(0, 9)):
        case 8:
            del copy[key]
        case 9:
            copy[key] = draw(ODD_VALUES)
        case _:
            copy[key] = draw(altered(copy[key]))
    return copy


@st.composite
def saved(draw, text):
    """The text in some encoding, perhaps with a few bytes spoilt."""
    encoding = draw(st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
    data = text.encode(encoding, "surrogatepass")
    if draw(st.integers(0, 2)) == 2:
        at, lost = draw(st.integers(0, len(data))), draw(st.sampled_from([0, 1, 7, len(data)]))
        data = data[:at] + draw(SPLINTERS) + data[at + lost :]
    return data


@st.composite
def tables(draw):
    first = draw(st.sampled_from(ROWS))
    second = first | {"id": "b"} if "id" in first else first
    rows = draw(st.permutations([first, draw(altered(second))]))
    form = draw(st.sampled_from([".jsonl", ".json", ".csv", ".csv"]))
    text = json.dumps(rows) if form == ".json" else "\n".join(map(json.dumps, rows))
    if form == ".csv":
        writer = csv.writer(file := io.StringIO(), delimiter=draw(st.sampled_from(",;\t")))
        writer.writerows([first, *(row.values() for row in rows)])
        text = file.getvalue()
    return form, draw(saved(text))


def result_or_error(read, path):
    try:
        return read(path)
    except PacelineError as error:
        assert path.name in str(error)
        assert len(str(error)) < 1000
        return None


def check_workload(path):
    if workload := result_or_error(read_workload, path):
        arrivals = [call.arrival for call in workload.calls]
        assert arrivals == sorted(arrivals) and 0 <= arrivals[0] <= arrivals[-1] < math.inf
        assert len({call.id for call in workload.calls}) == len(arrivals)
        assert all(c.prompt_tokens > 0 < c.output_tokens and c.max_tokens for c in workload.calls)


@QUICK
@given(table=tables())
def test_a_table_or_a_trace(tmp_path, table):
    path = tmp_path / f"load{table[0]}"
    path.write_bytes(table[1])
    check_workload(path)
    prompts = result_or_error(read_prompts, path)
    assert prompts is None or (prompts and all(isinstance(p, str) and p for p in prompts))


@pytest.fixture(scope="module")
def run_file():
    rows = [ROWS[0], ROWS[0] | {"id": "b"}, ROWS[1]]
    return json.loads("".join(run_lines(simulate(rows, cost="step=1", steps=True))))


@settings(QUICK, max_examples=40)
@given(data=st.data())
def test_a_run_file(tmp_path, run_file, data):
    requests = run_file | {"requests": data.draw(altered(run_file["requests"]))}
    document = data.draw(st.just(requests) | altered(run_file))
    path = tmp_path / "run.json"
    path.write_bytes(data.draw(saved(json.dumps(document))))
    check_workload(path)
