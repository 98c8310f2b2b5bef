"""A GGUF file gives the answers of the checkpoint that it was made from."""

import json
from copy import deepcopy

import gguf
import numpy as np
import pytest

from paceline.models import families, load_model
from paceline.models.gguf.architectures import ARCHITECTURES
from tests.models.gguf import writing
from tests.models.gguf.writing import AS_PUBLISHED, converted
from tests.models.rows import logprobs
from tests.models.tiny_families import FAMILIES, SIZES

TOKENS = np.random.default_rng(0).integers(301, size=70).tolist()


@pytest.fixture
def checkpoint(tiny_model):
    return lambda family: tiny_model(**SIZES | deepcopy(FAMILIES[family]) | AS_PUBLISHED[family])


def test_every_family_has_an_architecture():
    assert {writing.ARCHITECTURES.get(name, name) for name in families.FAMILIES} == {*ARCHITECTURES}


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_equal_those_of_the_checkpoint(checkpoint, path, family):
    folder = checkpoint(family)
    file, expected = converted(folder), logprobs(load_model(folder), TOKENS)
    apart = logprobs(load_model(file.write(path)), TOKENS)
    np.testing.assert_allclose(apart, expected, atol=5e-5)

    file.join("attn_qkv_gate", "attn_qkv", "attn_gate")
    file.join("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    file.join("attn_qkv", "attn_q", "attn_k", "attn_v")
    if family != "gpt_oss":  # whose biases the converter never joins
        file.join("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
    np.testing.assert_array_equal(logprobs(load_model(file.write(path)), TOKENS), apart)


def test_a_head_that_predicts_further_tokens_is_left_unused(checkpoint, path):
    file = converted(checkpoint("qwen3_5"))
    plain = load_model(file.write(path)).description
    file.metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    file.tensors["blk.3.nextn.enorm.weight"] = np.ones(78, "f")
    assert load_model(file.write(path)).description == plain


def test_what_older_files_leave_out_is_as_published(checkpoint, path):
    file = converted(checkpoint("gpt_oss"))
    whole = load_model(file.write(path)).description
    del file.metadata["gpt-oss.rope.scaling.yarn_truncate"]
    del file.metadata["gpt-oss.attention.sliding_window_pattern"]
    assert load_model(file.write(path)).description == whole


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q8_0", "MXFP4"])
def test_reordered_rows_keep_their_blocks(file, path, tiny_model, kind):
    model, original = load_model(file.write(path, lambda name: kind)), load_model(tiny_model())
    kind = gguf.GGMLQuantizationType[kind]
    for weight, tensor in model.checkpoint.items():
        if len(tensor.shape) > 1:
            blocks = gguf.quantize(original.checkpoint[weight].read(), kind)
            assert tensor.dtype == model.description.stored_types[weight] == kind.name
            np.testing.assert_array_equal(tensor.stored_rows(), blocks.view(np.uint8))
            np.testing.assert_array_equal(
                tensor.read(slice(3, 9)), gguf.dequantize(blocks, kind)[3:9]
            )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"general.architecture": "mamba"}, 'general.architecture is "mamba", and only gemma3,'),
        ({"general.type": "mmproj"}, "goes beside a model"),
        ({"llama.expert_count": 8}, "llama.expert_count is 8, which is not supported"),
        ({"llama.attention.causal": False}, "llama.attention.causal is False"),
        ({"llama.rope.scaling.type": "ntk"}, "llama.rope.scaling.type is ntk"),
        ({"llama.rope.dimension_count": 8}, "is 8, and only 16 is supported"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version is not supported"),
        ({"llama.block_count": 2_000_000}, "llama.block_count must be from 1 to 512"),
        ({"llama.block_count": "two"}, "llama.block_count must be a whole number"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, "there is a tensor blk.1."),
        ({"llama.attention.head_count_kv": 3}, "llama.attention.head_count_kv (3) must divide"),
        ({"llama.feed_forward_length": 96}, "[128, 64], but the metadata imply [96, 64]"),
        ({"llama.rope.freq_base": -1.0}, "llama.rope.freq_base must be a positive number"),
        ({"llama.rope.freq_base": 1e-44}, "llama.rope.freq_base must be a positive number"),
        ({"general.sampling.top_p": 7.0}, "general.sampling.top_p must be"),
    ],
    ids=json.dumps,
)
def test_what_would_change_the_answer_is_refused_by_name(file, path, refusal, change, message):
    file.metadata |= change
    assert message in refusal(file.write(path))


def test_so_is_a_tensor_that_has_no_place(file, path, refusal):
    file.tensors["blk.0.attn_q.bias"] = np.ones(64, "f")
    assert "there is a tensor blk.0.attn_q.bias, which is not" in refusal(file.write(path))


def test_divisors_of_rope_are_never_ignored(checkpoint, path, refusal):
    divisors = {"rope_freqs.weight": np.full(11, 2, "f")}
    for family in ("granite", "smollm3"):
        file = converted(checkpoint(family))
        plain = load_model(file.write(path)).description.attentions[0].rope.frequencies
        file.tensors |= divisors
        slowed = load_model(file.write(path)).description.attentions[0].rope.frequencies
        assert slowed == tuple(frequency / 2 for frequency in plain)
    file = converted(checkpoint("qwen2"))
    file.tensors |= divisors
    assert "there is a tensor rope_freqs.weight" in refusal(file.write(path))


def test_a_size_may_be_given_for_each_layer(file, path):
    plain = load_model(file.write(path)).description
    file.metadata["llama.attention.head_count_kv"] = [2, 2]
    assert load_model(file.write(path)).description == plain


def test_sampling_defaults(file, path):
    file.metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    assert load_model(file.write(path)).sampling_defaults == {"temperature": 0.6, "top_k": 20}
