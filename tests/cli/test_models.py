"""`paceline models`, on a stand-in for the hub and in caches of the test's own."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, scan_cache_dir

from tests.hub import COMMIT, MODEL


@pytest.fixture
def cache(hub, paceline, monkeypatch, tmp_path):
    """The Hugging Face cache, with another program's model that has our model's commit."""
    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path / "packed"))
    monkeypatch.setenv("PACELINE_THREADS", "1")
    snapshot = Path(constants.HF_HUB_CACHE, "models--someone--painter", "snapshots", COMMIT)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text('{"model_type": "unet"}')
    assert "no models on this disk" in paceline("models list").out  # so it is not the user's cache
    return Path(constants.HF_HUB_CACHE)


def packed():
    return len([*Path("packed").rglob("*.bin")])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_pull_list_and_rm(paceline, hub, cache):
    others = contents(cache / "models--someone--painter")
    assert paceline(f"models pull {MODEL}").out == f"{MODEL} is ready.\n"
    paceline(f"models pull {MODEL} --quantization none")
    listed = paceline("models list")
    assert listed.line(MODEL).endswith("int8, none") and packed() == 2
    assert "painter" not in listed.out and "Not shown: 1 " in listed.out

    assert "someone/tin is not on this disk" in paceline(f"models rm {MODEL} someone/tin").error
    assert packed() == 2
    hub.requests.clear()
    assert "kept the files" in paceline(f"models rm {MODEL} --packed").out
    assert packed() == 0
    paceline(f"models pull {MODEL}")
    assert (packed(), hub.requests) == (1, [])

    assert paceline(f"models rm {MODEL}").out.startswith(f"Removed {MODEL}: ")
    assert packed() == 0 and not (cache / "models--someone--tiny").exists()
    assert contents(cache / "models--someone--painter") == others


def test_a_tag_names_one_gguf_model_with_all_its_parts(paceline, hub, ggufs, cache):
    assert not paceline(f"models pull {MODEL}:Q8_0 {MODEL}:Q4_0").error
    assert paceline("models list").line(f"{MODEL}:Q8_0").endswith("int8")
    choices = f"there is {MODEL}:Q4_0, {MODEL}:Q8_0"
    assert choices in paceline(f"models rm {MODEL}").error
    assert choices in paceline(f"models rm {MODEL}:Q4_K_M").error

    assert not paceline(f"models rm {MODEL}:q8_0").error
    assert packed() == 1 and not scan_cache_dir(cache).warnings
    assert len([*(cache / "models--someone--tiny/blobs").iterdir()]) == 1
    hub.requests.clear()
    assert not paceline(f"models pull {MODEL}:Q4_0").error and not hub.requests


def test_the_users_own_files_are_never_removed(paceline, hub, cache, tiny_model, tmp_path):
    own = shutil.copytree(tiny_model(), tmp_path / "own")
    before = contents(own)
    paceline(f"models pull own {MODEL}")
    assert paceline("models list").line(str(own)).startswith("- ")
    assert "kept the files of own" in paceline("models rm own").out
    assert packed() == 1
    assert "no packed weights" in paceline("models rm own").error

    snapshot = cache / "models--someone--tiny/snapshots" / COMMIT
    (snapshot / "mine.safetensors").symlink_to(own / "model.safetensors")
    assert not paceline(f"models rm {MODEL}").error
    assert contents(own) == before and not snapshot.exists()


def test_packed_weights_outlive_their_folder_until_they_are_named(paceline, cache, tiny_model):
    shutil.copytree(tiny_model(), "own")
    paceline("models pull own")
    shutil.rmtree("own")
    assert not paceline("models rm own").error
    assert packed() == 0
