import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from paceline import _native
from paceline.errors import PacelineError
from paceline.models import load_model
from paceline.records import Draw, Row, Step
from paceline.runners.cpu.runner import CpuRunner


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def start(folder, quantization="int8"):
    return CpuRunner(load_model(folder), quantization, 16, threads=2)


def step(runner):
    return runner.run(Step([Row(0, [5, 6, 7], 3, 0, 3, [0], Draw(logprobs=3))]))


def answer(folder, quantization="int8"):
    return step(start(folder, quantization))


def packed_files(cache):
    return sorted(cache.rglob("*.bin"))


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def scale_a_matrix(folder, factor):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] *= factor
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def test_each_format_is_packed_once(cache, folder, monkeypatch):
    first = answer(folder), answer(folder, "none")
    monkeypatch.delattr(_native, "pack")
    assert (answer(folder), answer(folder, "none")) == first
    assert first[0] != first[1]


def test_a_changed_checkpoint_replaces_its_entry(cache, folder):
    before = answer(folder)
    scale_a_matrix(folder, 2)
    assert answer(folder) != before
    assert len(list(cache.rglob("*.bin"))) == 1


@pytest.mark.parametrize("quantization", ["int8", "none"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 1000),
        lambda path: os.truncate(path, 0),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: flip_a_bit(path, 0),
        lambda path: flip_a_bit(path, 50_000),
        lambda path: flip_a_bit(path, -1),
    ],
)
def test_a_damaged_file_is_made_again(cache, folder, damage, quantization, monkeypatch):
    monkeypatch.setattr("paceline.runners.cpu.weight_cache._HASHED_PIECE_BYTES", 10_000)
    before = answer(folder, quantization)
    (path,) = packed_files(cache)
    whole = path.read_bytes()
    damage(path)
    assert answer(folder, quantization) == before
    assert [each.read_bytes() for each in packed_files(cache)] == [whole]


@pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")
@pytest.mark.parametrize("mode", ["r+b", "wb"])  # in place, and after truncating
def test_idle_servers_share_the_file_until_something_writes_to_it(cache, folder, mode):
    runners = start(folder), start(folder)
    before, (path,) = step(runners[0]), packed_files(cache)
    assert is_mapped(path)
    write = f"open({str(path)!r}, {mode!r}).write(bytes(50_000))"
    subprocess.run([sys.executable, "-c", write], check=True, timeout=30)  # the lease lasts 45 s
    assert not is_mapped(path)
    assert [step(runner) for runner in runners] == [before, before]


def test_a_busy_server_gives_the_same_answers_while_the_file_is_written(cache, folder):
    runner = start(folder)
    before, (path,) = step(runner), packed_files(cache)
    with subprocess.Popen(["cp", folder / "config.json", path]) as writer:
        while writer.poll() is None:
            assert step(runner) == before
    assert (writer.returncode, step(runner)) == (0, before)


def test_without_a_lease_the_weights_are_copied(cache, folder):
    before = answer(folder)
    (path,) = packed_files(cache)
    with path.open("r+b") as writer:  # no lease is given while there is one
        runner = start(folder)
        writer.truncate(0)
    assert step(runner) == before


@pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")
@pytest.mark.parametrize("damage", [lambda path: flip_a_bit(path, 0), lambda p: os.truncate(p, 0)])
def test_a_write_that_a_paused_server_missed_gives_errors_and_no_answer(cache, folder, damage):
    runner = start(folder)
    _native.release_lease(runner._weights_in_use.__self__._descriptor)  # as Linux does after 45 s
    damage(*packed_files(cache))
    for _ in range(2):
        with pytest.raises(PacelineError, match="was overwritten while in use"):
            step(runner)


@pytest.mark.parametrize("kept_bytes", [None, 100_000])
def test_a_checkpoint_written_while_it_is_packed_is_refused(
    cache, folder, tiny_model, monkeypatch, kept_bytes
):
    other = (tiny_model(seed=1) / "model.safetensors").read_bytes()

    def write_and_pack(*given):
        (folder / "model.safetensors").write_bytes(other[:kept_bytes])
        return pack(*given)

    pack = _native.pack
    monkeypatch.setattr(_native, "pack", write_and_pack)
    with pytest.raises(PacelineError, match="changed while it was being loaded"):
        start(folder)
    assert not packed_files(cache)


def test_cached_matrices_never_meet_the_norms_of_another_checkpoint(cache, folder, tiny_model):
    answer(folder)
    model = load_model(folder)
    shutil.copyfile(tiny_model(seed=1) / "model.safetensors", folder / "model.safetensors")
    with pytest.raises(PacelineError, match="changed while it was being loaded"):
        CpuRunner(model, "int8", 16, threads=2)


def test_a_new_version_on_the_hub_replaces_the_old(cache, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--lab--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed in (0, 1):
        shutil.copytree(tiny_model(seed=seed), repository / "snapshots" / f"commit{seed}")
        (repository / "refs" / "main").write_text(f"commit{seed}")
        answer("lab/tiny")
    assert len(packed_files(cache)) == 1


def test_a_launch_removes_what_no_one_will_use_again(cache, folder, tmp_path):
    entries = {}
    for name in ("kept", "deleted", "overwritten", "unused"):
        answer(shutil.copytree(folder, tmp_path / name))
        entries[name] = load_model(tmp_path / name).identity.cache_folder()
    running = start(tmp_path / "deleted")
    shutil.rmtree(tmp_path / "deleted")
    scale_a_matrix(tmp_path / "overwritten", 2)
    os.utime(entries["unused"] / "stamps.json", (time.time() - 31 * 24 * 3600,) * 2)
    for name in ("0123456789abcdef-int8", "someone-elses"):  # the first is as version 0.1 wrote it
        entries[name] = cache / "weights" / name
        entries[name].mkdir()
        (entries[name] / "weights-v1.bin").touch()
    assert answer(folder) == step(running)
    assert [name for name, path in entries.items() if path.exists()] == ["kept", "someone-elses"]


def test_a_cache_folder_that_cannot_be_made_is_done_without(cache, folder, caplog):
    cache.write_text("a file")
    assert step(start(folder)).tokens
    assert "PACELINE_CACHE_DIR chooses another folder" in caplog.text
    assert "model.safetensors" in load_model(folder).identity.file_hashes


def test_a_full_disk_leaves_nothing_behind_and_still_serves(cache, folder, monkeypatch, caplog):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fail)
        uncached = answer(folder)
    assert "No space left on device" in caplog.text
    assert {path.name for path in cache.rglob("*") if path.is_file()} <= {"lock", "stamps.json"}
    assert answer(folder) == uncached


@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
def test_weights_that_are_not_numbers_are_refused(cache, folder, factor):
    scale_a_matrix(folder, factor)
    with pytest.raises(PacelineError, match=r"model\.safetensors holds weights that are NaN"):
        answer(folder)
    assert not list(cache.rglob("*.bin"))
