"""Checkpoints in the forms that their makers publish, against the plain form of the same model."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from paceline.models import load_model
from tests.models import rows
from tests.models.tiny_families import FAMILIES, SIZES

TOKENS = list(range(3, 300, 9))
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_VISION = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 78}
WRAPPERS = [
    ("qwen3_5", "qwen3_5", _QWEN_VISION),
    ("qwen3_5_moe", "qwen3_5_moe", _QWEN_VISION),
    ("gemma3", "gemma3", _VISION),
    ("gemma4_e", "gemma4", _VISION | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    ("gemma4_unified", "gemma4_unified", {"mm_embed_dim": 16, "output_proj_dims": 16}),
    ("ministral3", "mistral3", _VISION | {"head_dim": 8}),
]


@pytest.fixture
def copied(tiny_model, tmp_path):
    def copied(family, name="model", **changes):
        options = SIZES | deepcopy(FAMILIES[family]) | changes
        return shutil.copytree(tiny_model(**options), tmp_path / name)

    return copied


def logprobs(folder):
    return rows.logprobs(load_model(folder), TOKENS)


def rewrite(folder, change):
    """`change` edits the dict of tensors."""
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(("family", "wrapper", "vision"), WRAPPERS, ids=[w[1] for w in WRAPPERS])
def test_a_multimodal_model_runs_as_its_text_model(copied, family, wrapper, vision, original_names):
    folder = copied(family)
    expected, text = logprobs(folder), AutoModelForCausalLM.from_pretrained(folder)
    config = AutoConfig.for_model(
        wrapper,
        text_config=text.config.to_dict() | {"eos_token_id": 7},
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder, save_original_format=original_names)
    (folder / "generation_config.json").unlink()
    rewrite(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2, 2)}))
    names = load_file(folder / "model.safetensors")
    assert any("vis" in name for name in names)
    assert any("language_model" in name for name in names)

    np.testing.assert_array_equal(logprobs(folder), expected)
    assert load_model(folder).end_tokens == {2, 7}


def test_a_wrapper_is_refused_by_the_key_of_its_text_model(folder, refusal):
    text = json.loads((folder / "config.json").read_text())
    for config, message in [
        ({"model_type": "gemma3"}, "text_config is missing"),
        ({"model_type": "gemma3", "text_config": text}, 'text_config.model_type is "llama"'),
        (
            {"model_type": "mistral3", "text_config": {"hidden_act": "relu"}},
            'text_config.hidden_act is "relu"',
        ),
        ({"model_type": "gemma3", "architectures": ["Gemma3Model"]}, "architectures is"),
    ]:
        (folder / "config.json").write_text(json.dumps(config))
        assert message in refusal(folder)


def test_gemma_4_may_store_keys_and_values_for_layers_that_reuse_them(copied, refusal):
    folder = copied("gemma4_e")
    expected = logprobs(folder)
    spare = {
        f"model.layers.4.self_attn.{name}.weight": torch.ones(2) for name in ("k_proj", "k_norm")
    }
    rewrite(folder, lambda tensors: tensors.update(spare))
    np.testing.assert_array_equal(logprobs(folder), expected)
    rewrite(
        folder, lambda tensors: tensors.update({"model.layers.4.self_attn.sinks": torch.ones(2)})
    )
    assert "self_attn.sinks, for which config.json has no place" in refusal(folder)


def test_gpt_oss_in_mxfp4(copied, edit):
    sizes = {
        "hidden_size": 96,
        "intermediate_size": 96,
    }  # square, so only the config tells the axes
    plain, packed = copied("gpt_oss", "plain", **sizes), copied("gpt_oss", "packed", **sizes)
    ordinary, published = load_file(plain / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, tensor in ordinary.items():
        if name.endswith("_proj"):
            experts, _, outputs = tensor.shape
            blocks = torch.randint(256, (experts, outputs, 3, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, (experts, outputs, 3), dtype=torch.uint8)
            published |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        else:
            published[name] = tensor
    save_file(ordinary, plain / "model.safetensors")
    save_file(published, packed / "model.safetensors")
    edit(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    np.testing.assert_allclose(logprobs(packed), logprobs(plain), atol=1e-4)


def test_ministral_3_in_fp8(copied, edit):
    plain, packed = copied("ministral3", "plain"), copied("ministral3", "packed")
    ordinary, published = load_file(plain / "model.safetensors"), {}
    for name, tensor in ordinary.items():
        if name.endswith("_proj.weight"):
            scale = tensor.abs().max() / 448
            published[name] = (tensor / scale).to(torch.float8_e4m3fn)
            published[f"{name}_scale_inv"] = scale
            published[name.replace("weight", "activation_scale")] = torch.ones(())
            tensor.copy_(published[name].float() * scale)
    save_file(ordinary, plain / "model.safetensors")
    save_file(ordinary | published, packed / "model.safetensors")
    edit(packed / "config.json", quantization_config={"quant_method": "fp8"})
    np.testing.assert_array_equal(logprobs(packed), logprobs(plain))


def test_qwen3_5_with_its_value_heads_tiled(copied, edit):
    folder = copied("qwen3_5")
    expected, heads = logprobs(folder), torch.tensor([0, 2, 4, 1, 3, 5])
    values = (35 * heads[:, None] + torch.arange(35)).flatten()
    channels = torch.cat([torch.arange(2 * 3 * 19), 2 * 3 * 19 + values])
    orders = {"in_proj_qkv": channels, "conv1d": channels, "in_proj_z": values}
    orders |= dict.fromkeys(["in_proj_a", "in_proj_b", "A_log", "dt_bias"], heads)
    orders["out_proj"] = (slice(None), values)

    def tile(tensors):
        for name in tensors:
            if "linear_attn" in name and (part := name.split(".")[4]) in orders:
                tensors[name] = tensors[name][orders[part]]

    rewrite(folder, tile)
    edit(folder / "config.json", linear_value_heads_tiled=True)
    np.testing.assert_allclose(logprobs(folder), expected, atol=1e-4)
