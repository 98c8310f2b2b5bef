import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.disk import replacing
from paceline.errors import DiskTrouble


def write(path, *pieces):
    with replacing(path) as file:
        for piece in pieces:
            file.write(piece)
            file.flush()


def test_a_write_that_is_stopped_leaves_the_old_file_and_nothing_else(tmp_path):
    write(tmp_path / "file", b"old")
    with pytest.raises(TypeError):
        write(tmp_path / "file", b"new", None)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_the_draft_that_a_crash_left_is_reused(tmp_path):
    (tmp_path / ".file.paceline-partial").write_bytes(b"half of something longer")
    write(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_writers_at_once_never_mix(tmp_path):
    def write_and_read(byte):
        write(tmp_path / "file", *[bytes([byte])] * 200)
        return (tmp_path / "file").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(write_and_read, range(16)))
    assert {(len(data), len(set(data))) for data in seen} == {(200, 1)}


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit((tmp_path / "pipe").read_bytes)
        write(tmp_path / "pipe", b"text")
    assert read.result() == b"text"
    assert (tmp_path / "pipe").is_fifo()


def test_a_failure_names_the_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DiskTrouble, match=r"cannot write .*file/below"):
        write(tmp_path / "file/below", b"")
