import json
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paceline.errors import PacelineError
from paceline.models import load_model


def assert_same_weights(model):
    import torch
    from transformers import LlamaForCausalLM

    reference = LlamaForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
    description = model.description
    pairs = [
        (description.embedding, reference.model.embed_tokens),
        (description.final_norm.weight, reference.model.norm),
        (description.output, reference.lm_head),
    ]
    for ours, theirs in zip(description.layers, reference.model.layers, strict=True):
        pairs += [
            (ours.mixer_norm.weight, theirs.input_layernorm),
            (ours.mixer.query, theirs.self_attn.q_proj),
            (ours.mixer.key, theirs.self_attn.k_proj),
            (ours.mixer.value, theirs.self_attn.v_proj),
            (ours.mixer.output, theirs.self_attn.o_proj),
            (ours.feed_forward_norm.weight, theirs.post_attention_layernorm),
            (ours.feed_forward.gate, theirs.mlp.gate_proj),
            (ours.feed_forward.up, theirs.mlp.up_proj),
            (ours.feed_forward.down, theirs.mlp.down_proj),
        ]
    for weight, module in pairs:
        tensor = model.checkpoint[weight]
        np.testing.assert_array_equal(tensor.read(), module.weight.detach().numpy(), strict=True)
    return reference


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16", "sharded": True},
        {"dtype": "float16"},
        {"tie_word_embeddings": True, "head_dim": 32},
    ],
    ids=str,
)
def test_weights_equal_those_that_transformers_loads(tiny_model, options):
    folder = tiny_model(**options)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("sharded" in options)
    model = load_model(folder)
    reference = assert_same_weights(model)
    assert model.description.parameters == reference.num_parameters()
    tied = (
        model.checkpoint[model.description.output] is model.checkpoint[model.description.embedding]
    )
    assert tied == ("tie_word_embeddings" in options)


def test_rows_of_a_large_real_tensor(smol):
    from safetensors import safe_open

    with safe_open(smol.folder / "model.safetensors", "pt") as file:
        expected = file.get_slice("model.embed_tokens.weight")[48_000:].float().numpy()
    embedding = smol.checkpoint[smol.description.embedding]
    np.testing.assert_array_equal(embedding.read(slice(48_000, 99_999)), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is cut off after"),
        (lambda data: data[:100], "is cut off; delete"),
        (lambda data: b"", "is cut off; delete"),
        (lambda data: data[:8] + b"[" + data[9:], "has a damaged header; delete"),
        (lambda data: b"<html>Not found</html>", "is not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
    ],
)
def test_damaged_weights(folder, refusal, damage, message):
    weights = folder / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    assert message in refusal(folder)


def test_any_damage_to_the_header_loads_or_is_explained(folder):
    weights, chance = folder / "model.safetensors", random.Random(0)
    data = weights.read_bytes()
    refused = 0
    for _ in range(60):
        at = chance.randrange(8 + int.from_bytes(data[:8], "little"))
        weights.write_bytes(data[:at] + bytes([chance.choice(b'0-9e.,"[{\xff')]) + data[at + 1 :])
        refused += 1
        with suppress(PacelineError):
            model = load_model(folder)
            model.checkpoint[model.description.output].read()
            refused -= 1
    assert refused > 40


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.norm.weight", None, "its weights lack model.norm.weight"),
        ("lm_head.weight", None, "its weights lack lm_head.weight"),
        ("model.norm.weight", np.ones(65, "f"), "shape [65], but config.json implies [64]"),
        ("model.norm.weight", np.ones(64, "b"), "is I8, and only BF16, F16, F32, FP8"),
        ("model.layers.0.self_attn.q_proj.bias", np.ones(64, "f"), "hold model.layers.0.self_attn"),
    ],
)
def test_weights_of_some_other_model(folder, refusal, name, value, message):
    weights = folder / "model.safetensors"
    tensors = load_file(weights) | {name: value}
    save_file({key: item for key, item in tensors.items() if item is not None}, weights)
    assert message in refusal(folder)


def test_a_missing_shard_and_one_outside_the_folder(tiny_model, tmp_path, refusal):
    folder = shutil.copytree(tiny_model(dtype="bfloat16", sharded=True), tmp_path / "model")
    shard = max(folder.glob("*.safetensors"))
    shard.rename(tmp_path / shard.name)
    assert f"{shard} is missing" in refusal(folder)
    index = {"weight_map": {"lm_head.weight": f"../{shard.name}"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "no safetensors file beside it" in refusal(folder)


def test_pickled_weights_are_never_loaded(folder, refusal):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "only pickled weights" in refusal(folder)
