"""Once a model is loaded its files do not matter, and until then they must not change."""

import hashlib
import json
import os
import random
import shutil

import pytest

from paceline import LLM, SamplingParams
from paceline.errors import PacelineError
from paceline.jobs.runner import model_mark
from paceline.models import load_model
from paceline.models.sources import cache, identity
from paceline.models.sources import folder as source
from paceline.models.sources.identity import Identity

CHANGED = "changed while it was being loaded"


def overwrite(folder, other):
    for path in folder.iterdir():
        shutil.copyfile(other / path.name, path)


def truncate(folder, other):
    for path in folder.iterdir():
        os.truncate(path, 0)


def delete(folder, other):
    shutil.rmtree(folder)


def behaviour(llm):
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=2, regex="[a-z]+")
    return llm.chat([{"role": "user", "content": "Hi"}], params).choices, model_mark(llm._engine)


@pytest.mark.parametrize("quantization", ["int8", "none"])
@pytest.mark.parametrize("change", [overwrite, truncate, delete])
def test_a_loaded_model_does_not_need_its_files(folder, tiny_model, change, quantization):
    with LLM(folder, quantization=quantization) as llm:
        expected = behaviour(llm)
    with LLM(folder, quantization=quantization) as llm:
        change(folder, tiny_model(seed=1))
        assert behaviour(llm) == expected


@pytest.mark.parametrize("change", [overwrite, delete])
def test_health_describes_the_files_that_were_loaded(folder, tiny_model, serve, change):
    expected = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    server = serve(folder)
    change(folder, tiny_model(seed=1))
    assert server.http.get("/health").json()["model_files"]["model.safetensors"] == expected


def test_weights_are_hashed_once_for_each_version(folder, tiny_model, monkeypatch):
    first = load_model(folder).identity.fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(identity, "_hash_file")
        assert load_model(f"{folder}/.").identity.fingerprint == first
    weights = folder / "model.safetensors"
    status = weights.stat()
    shutil.copyfile(tiny_model(seed=1) / weights.name, weights)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` might
    hashes = load_model(folder).identity.file_hashes
    assert hashes[weights.name] == hashlib.sha256(weights.read_bytes()).hexdigest()


def test_hashes_of_other_weights_are_never_reported(folder, tiny_model):
    loaded = load_model(folder)
    overwrite(folder, tiny_model(seed=1))
    with pytest.raises(PacelineError, match=CHANGED):
        loaded.identity.fingerprint  # noqa: B018


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja", "model.safetensors"])
def test_a_file_that_changes_during_the_load_is_refused(folder, refusal, monkeypatch, name):
    def write_and_go_on(*given):
        with (folder / name).open("a") as file:
            file.write("\n")
        return read(*given)

    read = source._read_vocabulary
    monkeypatch.setattr(source, "_read_vocabulary", write_and_go_on)
    assert CHANGED in refusal(folder)


def test_a_write_that_leaves_the_stamp_alone_is_noticed(folder, tiny_model, monkeypatch):
    monkeypatch.setattr(cache, "_stamp", lambda path: "as it was")
    before = load_model(folder).identity
    with pytest.raises(PacelineError, match=CHANGED), before.unchanged():
        overwrite(folder, tiny_model(seed=1))
    assert load_model(folder).identity.cache_folder() != before.cache_folder()


def test_a_jobs_digest_is_the_one_in_results_of_version_0_1(tmp_path):
    chance = random.Random(0)
    shards = {"x": "b.safetensors", "y": "a.safetensors"}
    small = "config generation_config tokenizer tokenizer_config special_tokens_map"
    for name in (*(f"{name}.json" for name in small.split()), "chat_template.jinja"):
        (tmp_path / name).write_bytes(chance.randbytes(100))
    for name in shards.values():
        (tmp_path / name).write_bytes(chance.randbytes(700_001))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert Identity.of_folder(str(tmp_path), tmp_path, tmp_path).job_digests == {
        "int8": "346230b37daae28e",
        "int4": "63ab1f68cf5180dc",
        "none": "5450b83eb1137ce9",
    }
