import json

import pytest

from paceline.errors import InUse, PacelineError
from paceline.jobs.results import ModelMark, ResultFile, parse_result
from paceline.jobs.rows import Result

INPUT = "0123456789abcdef"


def add(path, numbers):
    with ResultFile(path, INPUT, 3) as results:
        results.use_model(ModelMark("model", "digest"))
        undone = [n for n in numbers if not results.has(n)]
        results.append([Result(n, n, f"id-{n}", 200, {"usage": {}}) for n in undone])
        if results.counts.done == 3:
            results.finish()
    return path.read_bytes()


def test_a_file_cut_anywhere_resumes_to_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    partial, whole = add(tmp_path / "partial", [3, 1]), add(tmp_path / "whole", [2, 3, 1])
    assert [parse_result(line).number for line in whole.splitlines()] == [1, 2, 3]
    second_line = partial.index(b"\n") + 1
    for size in (*range(30), *range(second_line - 3, second_line + 4), *range(-300, 0, 23), -1):
        (tmp_path / "out").write_bytes(partial[:size] + b"\0" * (size % 2))
        assert add(tmp_path / "out", [2, 1, 3]) == whole


@pytest.mark.parametrize(
    "contents",
    [b"notes", b"\n", b"\0\0\0", b'{"id":"batch_req_9', b'{"prompt": "hi"}', b'{"paceline": 1}\n'],
)
def test_a_strangers_file_is_left_alone(tmp_path, contents):
    (tmp_path / "out").write_bytes(contents)
    with pytest.raises(PacelineError, match="does not hold results"):
        add(tmp_path / "out", [1])
    assert (tmp_path / "out").read_bytes() == contents


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda own: own + b"my notes", "line 2: this is not a result"),
        (lambda own: own + b'{"mine": 1}', "line 2: this is not a result"),
        (lambda own: own + own, "line 2: this is not a result, or repeats one"),
        (lambda own: own.replace(b'"version":2', b'"version":3'), "later version"),
        (lambda own: own.replace(b'"row":1', b'"row":4'), "does not hold results"),
    ],
)
def test_results_that_were_changed_are_left_alone(tmp_path, spoil, message):
    spoiled = spoil(add(tmp_path / "out", [1]))
    (tmp_path / "out").write_bytes(spoiled)
    with pytest.raises(PacelineError, match=message):
        add(tmp_path / "out", [2])
    assert (tmp_path / "out").read_bytes() == spoiled


def test_results_that_were_reformatted_still_count(tmp_path):
    line = json.dumps(json.loads(add(tmp_path / "out", [2])), sort_keys=True)
    (tmp_path / "out").write_bytes(line.encode() + b"\r\n\r\n")
    lines = add(tmp_path / "out", [1, 2, 3]).decode().splitlines()
    assert len(lines) == 3
    assert lines[1] == line


def test_only_one_writer_at_a_time(tmp_path):
    with ResultFile(tmp_path / "out", INPUT, 3), pytest.raises(InUse):
        add(tmp_path / "out", [1])
    assert not (tmp_path / "out").exists()  # a run that wrote nothing leaves nothing


def test_ordering_keeps_a_link_and_its_targets_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    add(tmp_path / "link", [3, 2, 1])
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]
