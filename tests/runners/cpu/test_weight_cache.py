import os
import shutil

import pytest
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


def answer(folder, quantization="int8"):
    runner = CpuRunner(load_model(folder), quantization, 16, threads=2)
    return runner.run(Step([Row(0, [5, 6, 7], 3, 0, 3, [0], Draw(logprobs=3))]))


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


def test_a_cut_off_entry_is_made_again(cache, folder):
    before = answer(folder)
    os.truncate(next(cache.rglob("*.bin")), 1000)
    assert answer(folder) == before


def test_a_full_disk_leaves_nothing_behind_and_still_serves(cache, folder, monkeypatch, caplog):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fail)
        uncached = answer(folder)
    assert "No space left on device" in caplog.text
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["lock"]
    assert answer(folder) == uncached


@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
def test_weights_that_are_not_numbers_are_refused(cache, folder, factor):
    scale_a_matrix(folder, factor)
    with pytest.raises(PacelineError, match=r"model\.safetensors holds weights that are NaN"):
        answer(folder)
    assert not list(cache.rglob("*.bin"))
