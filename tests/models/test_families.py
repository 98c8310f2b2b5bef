"""Every family computes what transformers does, and the same in any batch."""

import random
import shutil
from copy import deepcopy
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.speed.accuracy import mean_kl, reference_logprobs
from paceline import LLM, SamplingParams, _native
from paceline.engine.sizing import cache_tokens_for
from paceline.models import families, load_model
from paceline.models.description import (
    Experts,
    GatedDeltaRule,
    Layer,
    Mlp,
    ModelDescription,
    Norm,
    SelfAttention,
)
from paceline.models.rope import for_context
from paceline.records import Draw, Step
from paceline.runners import cache_layout
from paceline.settings import Settings
from tests.models import rows
from tests.models.shapes import with_description, with_every
from tests.models.tiny_families import (
    FAMILIES,
    FULL,
    GEMMA3_ROPES,
    LONGROPE,
    MINISTRAL_ROPE,
    MULTIPLIERS,
    SIZES,
    SLIDING,
    YARN,
)

TOKENS = np.random.default_rng(0).integers(301, size=150).tolist()
# int8 costs every checkpoint here about as much KL as noise of 1% on its weights does. These four
# feel that noise more than the others, and their bound is twice its cost.
SENSITIVE = {"qwen3_5": 0.007, "qwen3_5_moe": 0.023, "gemma4_e": 0.011, "gemma4_moe": 0.013}


@pytest.fixture(scope="module")
def load(tiny_model):
    return cache(lambda family: load_model(tiny_model(**SIZES | deepcopy(FAMILIES[family]))))


@pytest.fixture(scope="module")
def reference(load):
    return cache(lambda family: reference_logprobs(load(family), TOKENS))


@pytest.fixture(params=FAMILIES)
def model(request, load):
    return load(request.param)


@pytest.fixture
def edited(load, tmp_path, edit):
    """`edited(family, key=value)` is a copy of that family's folder, with another config."""

    def edited(family, **changes):
        folder = shutil.copytree(load(family).folder, tmp_path / "model")
        edit(folder / "config.json", **changes)
        return folder

    return edited


def logprobs(model, quantization="none"):
    return rows.logprobs(model, TOKENS, quantization)


def test_longrope_takes_its_short_factors_if_the_context_is_the_original_one(load):
    model, tokens = load("phi3"), TOKENS[:64]
    assert model.description.context_tokens == 2048
    assert for_context(model.description, 65) == model.description
    expected = reference_logprobs(model, tokens)
    short = with_description(model, layers=for_context(model.description, 64).layers)
    np.testing.assert_allclose(rows.logprobs(short, tokens), expected, atol=1e-4)
    assert abs(rows.logprobs(model, tokens) - expected).max() > 0.01
    with LLM(model.folder, max_model_len=64, quantization="none", threads=1) as llm:
        (answer,) = llm.generate([tokens[:63]], SamplingParams(temperature=0, logprobs=0))
    assert answer.choices[0].logprobs[0].chosen == pytest.approx(expected[62].max(), abs=1e-4)


def test_every_family_is_tested():
    assert {each.get("family", "llama") for each in FAMILIES.values()} == {*families.FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_equal_those_of_transformers(load, reference, monkeypatch, family):
    bound = SENSITIVE.get(family, 0.002)
    for name in _native.instruction_sets():
        monkeypatch.setenv("PACELINE_INSTRUCTION_SET", name)
        np.testing.assert_allclose(logprobs(load(family)), reference(family), atol=1e-4)
        assert mean_kl(reference(family), logprobs(load(family), "int8")) < bound


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama3", {"rope_parameters": {"rope_theta": 500_000.0}}),
        ("yarn", {"rope_parameters": YARN | {"attention_factor": 1}}),
        ("yarn", {"rope_parameters": YARN | {"beta_slow": 0.1}}),
        ("phi3", {"rope_parameters": LONGROPE | {"attention_factor": 1}}),
        ("phi3", {"rope_parameters": LONGROPE | {"long_factor": [1] * 8}}),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 1}}),
        ("smollm3", {"no_rope_layers": [1, 1, 1]}),
        ("smollm3", {"rope_parameters": {"rope_theta": 10_000.0}}),
        *((family, {key: ...}) for family in ("granite", "granitemoe") for key in MULTIPLIERS),
        ("granitemoe", {"num_experts_per_tok": 4}),
        ("qwen3_moe", {"num_experts_per_tok": 4}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        *((family, {"sliding_window": 22}) for family in ("mistral", "gemma3", "gemma4_e")),
        ("phi3", {"sliding_window": 46}),
        ("qwen3", {"use_sliding_window": False}),
        ("qwen3_5", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("qwen3_5_moe", {"num_experts_per_tok": 4}),
        ("gemma3", {"query_pre_attn_scalar": 22}),
        ("gemma3", {"rope_parameters": GEMMA3_ROPES | {FULL: GEMMA3_ROPES[SLIDING]}}),
        ("gemma3", {"rope_parameters": GEMMA3_ROPES | {SLIDING: GEMMA3_ROPES[FULL]}}),
        ("gemma4_e", {"final_logit_softcapping": None}),
        ("gemma4_e", {"rope_parameters": {kind: {"rope_theta": 1e4} for kind in (FULL, SLIDING)}}),
        ("gpt_oss", {"sliding_window": 22}),
        ("gpt_oss", {"swiglu_limit": 7.0}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("gpt_oss", {"rope_parameters": YARN}),
        ("lfm2", {"norm_eps": 0.01}),
        ("ministral3", {"rope_parameters": MINISTRAL_ROPE | {"llama_4_scaling_beta": 0}}),
    ],
    ids=str,
)
def test_each_key_of_a_family_shows_in_that_test(edited, reference, family, change):
    assert abs(logprobs(load_model(edited(family, **change))) - reference(family)).max() > 0.01


@pytest.mark.parametrize(
    ("family", "kind", "change"),
    [
        ("qwen2", SelfAttention, {"biases": ()}),
        *(
            (family, SelfAttention, {norm: None})
            for family in ("qwen3", "qwen3_moe", "qwen3_5", "gemma3", "gemma4_e", "lfm2")
            for norm in ("query_norm", "key_norm")
        ),
        ("granitemoe", Experts, {"renormalize": False}),
        ("qwen3_5", Norm, {"offset": 0}),
        ("qwen3_5", GatedDeltaRule, {"tiled_values": True}),
        ("qwen3_5_moe", Experts, {"renormalize": False}),
        ("qwen3_5_moe", Experts, {"shared": None}),
        ("gemma3", Norm, {"offset": 0}),
        *(
            (family, *change)
            for family in ("gemma3", "gemma4_e")
            for change in (
                (Mlp, {"activation": "silu"}),
                (Layer, {"mixer_output_norm": None}),
                (Layer, {"feed_forward_output_norm": None}),
                (ModelDescription, {"embedding_scale": 1}),
            )
        ),
        ("gemma4_e", SelfAttention, {"value_norm_eps": None}),
        ("gemma4_e", SelfAttention, {"scale": 0.4}),
        ("gemma4_e", Layer, {"output_scale": None}),
        ("gemma4_e", Layer, {"per_layer_input": None}),
        ("gemma4_moe", Experts, {"router_norm": None}),
        ("gemma4_moe", Experts, {"router_scale": 1}),
        ("gemma4_moe", Experts, {"expert_scales": None}),
        ("gpt_oss", SelfAttention, {"sinks": None}),
        ("gpt_oss", SelfAttention, {"biases": ()}),
        ("gpt_oss", SelfAttention, {"output_bias": None}),
        ("gpt_oss", Experts, {"router_bias": None}),
        ("gpt_oss", Mlp, {"gate_up_bias": None}),
        ("gpt_oss", Mlp, {"down_bias": None}),
    ],
    ids=str,
)
def test_so_does_each_part_that_has_no_key(load, reference, family, kind, change):
    assert abs(logprobs(with_every(load(family), kind, **change)) - reference(family)).max() > 0.01


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("qwen3_5", name) for name in ("A_log", "dt_bias", "in_proj_a", "in_proj_b", "conv1d")),
        *(("qwen3_5", name) for name in ("in_proj_z", "linear_attn.norm")),
        ("qwen3_5_moe", "shared_expert_gate"),
        *(("gemma4_e", name) for name in ("tokens_per_layer", "model_projection", "input_gate")),
        *(("gemma4_moe", f"layernorm_{n}") for n in (1, 2)),
        ("lfm2", "conv.conv"),
    ],
)
def test_and_each_tensor_that_a_block_cannot_do_without(edited, reference, family, name):
    folder = edited(family)
    tensors = load_file(folder / "model.safetensors")
    reversed_rows = {
        key: tensor[::-1, ...].copy() if len(tensor) > 1 else -tensor
        for key, tensor in tensors.items()
        if name in key
    }
    save_file(tensors | reversed_rows, folder / "model.safetensors")
    assert abs(logprobs(load_model(folder)) - reference(family)).max() > 0.01


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("smollm3", {"no_rope_layers": ..., "layer_types": ..., "rope_parameters": ...}),
        (
            "phi3",
            {
                "rope_parameters": ...,
                "partial_rotary_factor": 0.75,
                "rope_scaling": {
                    "type": "su",
                    **{key: LONGROPE[key] for key in ("short_factor", "long_factor")},
                },
            },
        ),
        ("qwen3_moe", {"num_local_experts": ..., "num_experts": 19, "norm_topk_prob": ...}),
        ("qwen3", {"layer_types": ...}),
        ("qwen3_5", {"layer_types": ..., "full_attention_interval": 2, "rope_parameters": ...}),
        (
            "gemma3",
            {
                "layer_types": ...,
                "sliding_window_pattern": 2,
                "rope_parameters": ...,
                "rope_theta": 50_000,
                "rope_local_base_freq": 300,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
            },
        ),
        (
            "gemma4_unified",
            {"per_layer_config": ..., "global_head_dim": 18, "num_global_key_value_heads": 3},
        ),
        (
            "gemma4_e",  # where the full layers' own number of KV heads has no effect
            {"per_layer_config": ..., "global_head_dim": 18, "num_global_key_value_heads": 3},
        ),
        ("lfm2", {"layer_types": ..., "intermediate_size": ..., "block_ff_dim": 101}),
    ],
    ids=str,
)
def test_a_config_as_other_versions_write_it(load, edited, family, change):
    assert load_model(edited(family, **change)).description == load(family).description


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers must be a list with an entry for"),
        ("smollm3", {"no_rope_layers": [1, 2, 1]}, "no_rope_layers[1] is 2, and only 0 or 1"),
        ("smollm3", {"layer_types": ["mamba"] * 3}, 'layer_types[0] is "mamba", and only'),
        ("yarn", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "scaling_beta is not"),
        ("yarn", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("phi3", {"rope_parameters": LONGROPE | {"short_factor": [1]}}, "a list of 8 positive"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "must give an even part"),
        ("granite", {"attention_bias": True}, "attention_bias is true"),
        ("granite", {"logits_scaling": 0}, "logits_scaling must be a positive number"),
        ("granitemoe", {"num_experts_per_tok": 8}, "num_experts_per_tok must be at most 7"),
        ("granitemoe", {"num_local_experts": 10**9}, "num_local_experts must be at most 1024"),
        ("granitemoe", {"num_local_experts": 6}, "but config.json implies [6, 78]"),
        ("granitemoe", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("qwen3_moe", {"mlp_only_layers": "3"}, "mlp_only_layers must be a list of whole"),
        ("qwen3_moe", {"mlp_only_layers": []}, "its weights lack model.layers.3.mlp.gate.weight"),
        ("qwen3_5", {"linear_num_value_heads": 4}, "linear_num_key_heads (3) must divide"),
        ("qwen3_5", {"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim must be at most 8"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("qwen3_5", {"layer_types": [SLIDING] * 3}, 'layer_types[0] is "sliding_attention"'),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
        ("gemma3", {"hidden_activation": "relu"}, 'hidden_activation is "relu"'),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ("gemma4_e", {"use_bidirectional_attention": "all"}, 'bidirectional_attention is "all"'),
        ("gemma4_e", {"num_kv_shared_layers": 4}, "num_kv_shared_layers leaves layer 1 none"),
        ("gemma4_e", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input is 9"),
        ("gemma4_e", {"per_layer_config": {"01": {"skip": 1}}}, "config.01.skip is not supported"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias is false"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, 'quant_method is "awq"'),
        ("lfm2", {"conv_bias": True}, "conv_bias is true"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache must be at least 2"),
    ],
    ids=str,
)
def test_what_a_family_cannot_compute_is_refused_by_name(edited, refusal, family, change, message):
    assert message in refusal(edited(family, **change))


def test_the_parameter_count_equals_that_of_transformers(model):
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(model.folder)
    scalars = sum(name.endswith("layer_scalar") for name, _ in reference.named_buffers())
    assert model.description.parameters == reference.num_parameters() + scalars


@pytest.mark.parametrize("quantization", ["int8", "none"])
def test_the_answer_is_the_same_in_any_batch(model, quantization):
    chance, draw = random.Random(0), Draw(temperature=1.0, seed=3, logprobs=5)
    prompts = [chance.choices(range(301), k=size) for size in (140, 33, 5)]

    sequences = rows.Sequences(model, quantization, *prompts)
    together = sequences.runner(threads=3).run(
        Step([sequences.row(index, 0, len(prompt), draw) for index, prompt in enumerate(prompts)])
    )
    single = sequences.runner(threads=1)
    for index, prompt in enumerate(prompts):
        steps = (Step([sequences.row(index, at, at + 1, draw)]) for at in range(len(prompt)))
        *_, alone = map(single.run, steps)
        assert alone.tokens[index] == together.tokens[index]
        assert alone.logprobs[index] == together.logprobs[index]


def test_the_answer_is_the_same_through_chunks_cache_hits_and_preemption(model):
    prompts = [TOKENS[:32] + TOKENS[at : at + 13] for at in (40, 60, 80)]
    params = SamplingParams(temperature=1, seed=3, max_tokens=70, logprobs=3, ignore_eos=True)
    with LLM(model.folder, max_num_seqs=1, threads=1) as llm:
        alone = llm.generate(prompts[::-1], params)[::-1]
        (repeated,) = llm.generate(prompts[-1:], params)
    assert repeated.cached_tokens > alone[-1].cached_tokens == 0
    assert repeated.choices == alone[-1].choices

    # A second sequence can start beside the first, and cannot finish there.
    layout = cache_layout(model.description, "int8")
    limits = {"max_num_seqs": 3, "max_num_batched_tokens": 19, "policy": "continuous"}
    for_one = cache_tokens_for(Settings(**limits).resolved(), layout, 45 + 70)
    tight = for_one + 16 * (2 * layout.state_blocks + layout.window_blocks)
    with LLM(model.folder, kv_cache_tokens=tight, threads=2, **limits) as llm:
        crowded = llm.generate(prompts, params)
    assert any(completion.timing.preemptions for completion in crowded)
    assert [each.choices for each in crowded] == [each.choices for each in alone]


@pytest.mark.parametrize(
    ("family", "change", "windows"),
    [
        ("mistral", {}, [21, 21]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("mistral", {"sliding_window": 2048}, [None, None]),
        ("mistral", {"sliding_window": ..., "max_position_embeddings": ...}, [4096, 4096]),
        ("mistral", {"layer_types": [FULL, SLIDING]}, [None, 21]),
        ("qwen2", {"sliding_window": 100, "layer_types": ...}, [None, None]),
        ("qwen3", {"layer_types": ..., "max_window_layers": 0}, [131, 131]),
        ("llama3", {"sliding_window": 100}, [None, None]),
        ("qwen3_moe", {"sliding_window": 100, "use_sliding_window": True}, [100] * 4),
        ("smollm3", {"sliding_window": 100}, [None] * 3),
        ("smollm3", {"sliding_window": 100, "layer_types": [SLIDING] * 3}, [100] * 3),
        (
            "smollm3",
            {"sliding_window": 100, "layer_types": ..., "use_sliding_window": True},
            [None, 100, None],
        ),
    ],
)
def test_which_layers_slide(edited, family, change, windows):
    description = load_model(edited(family, **change)).description
    assert [mixer.window for mixer in description.mixers] == windows
    assert description.context_tokens >= 2048


def test_yarn_lengthens_the_context(edited):
    model = load_model(edited("yarn", max_position_embeddings=80))
    assert model.description.context_tokens == 32 * 64


def test_weights_of_another_family_are_refused(tiny_model, tmp_path, edit, refusal):
    folder = shutil.copytree(tiny_model(**SIZES, **FAMILIES["qwen3"]), tmp_path / "model")
    edit(folder / "config.json", model_type="qwen2", architectures=...)
    assert "its weights lack model.layers.0.self_attn.q_proj.bias" in refusal(folder)
    edit(folder / "config.json", model_type="llama")
    assert "_norm.weight, for which config.json has no place" in refusal(folder)
