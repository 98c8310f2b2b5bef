"""What is particular to routed experts. test_families.py holds them to transformers."""

import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paceline import _native
from paceline.models import load_model
from paceline.records import Draw, Row, Step
from paceline.runners.cpu.packing import packed_weights
from paceline.runners.cpu.runner import CpuRunner, cache_bytes_per_token
from tests.models.tiny_families import FAMILIES, SIZES

DRAW = Draw(logprobs=5)


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model(**SIZES, **FAMILIES["granitemoe"]))


def test_a_step_of_more_tokens_than_are_routed_at_once_gives_the_same_bits(model):
    tokens = random.Random(0).choices(range(301), k=1100)

    def scores(chunk, threads):
        runner = CpuRunner(model, "int8", 1104, threads)
        rows = (
            Row(0, tokens, 1100, at, chunk, [*range(69)], None, prompt_logprobs=1)
            for at in range(0, 1100, chunk)
        )
        return [score for row in rows for score in runner.run(Step([row])).prompt_logprobs[0]]

    assert scores(1100, threads=3) == scores(55, threads=1)


def test_only_the_experts_that_a_token_takes_are_read(model):
    def answer(spoiled_experts):
        weights = packed_weights(model, "int8", 1)
        for expert in spoiled_experts:
            matrix = weights.layers[0].feed_forward.experts[expert].down
            matrix.stored = np.full_like(matrix.stored, 0xFF)  # NaN, which a weight of 0 would keep
        cache = np.zeros(16 * cache_bytes_per_token(model.description, "int8"), np.uint8)
        decoder = _native.Decoder(weights, cache, True, "portable", _native.ThreadPool(1))
        return decoder.run(Step([Row(0, [7], 1, 0, 1, [0], DRAW)]))[0].top

    assert sum(answer([expert]) != answer([]) for expert in range(7)) == 3


def test_experts_that_tie_are_taken_in_order(tiny_model, tmp_path):
    def answer(name, change):
        options = SIZES | FAMILIES["granitemoe"] | {"dtype": "float32"}
        folder = shutil.copytree(tiny_model(**options), tmp_path / name)
        tensors = load_file(folder / "model.safetensors")
        for key, tensor in tensors.items():
            if "router" in key:
                tensor[:] = 0
            elif "output_linear" in key:
                tensor[change] *= 2
        save_file(tensors, folder / "model.safetensors")
        runner = CpuRunner(load_model(folder), "none", 16, threads=2)
        return runner.run(Step([Row(0, [7, 8, 9], 3, 0, 3, [0], DRAW)]))

    assert answer("plain", slice(0)) == answer("later", slice(3, None)) != answer("third", 2)
