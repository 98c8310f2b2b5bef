"""Every family computes what transformers does, and the same in any batch."""

import random
import shutil
from copy import deepcopy
from functools import cache

import numpy as np
import pytest

from benchmarks.speed.accuracy import all_logprobs, mean_kl, reference_logprobs
from paceline import LLM, SamplingParams, _native
from paceline.models import families, load_model
from paceline.records import Draw, Row, Step
from paceline.runners.cpu.runner import CpuRunner
from tests.models.shapes import with_blocks

# No size is a multiple of a tile, so a bias or a norm that is padded wrongly shows.
SIZES = {
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "head_dim": 22,
    "vocab_size": 301,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.3, 2.1, 3.0, 5.5, 9.0, 17.0, 30.0],
    "long_factor": [40.0] * 8,
}
FAMILIES = {
    "llama3": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "mistral": {"family": "mistral", "sliding_window": 150},
    "qwen2": {"family": "qwen2", "dtype": "bfloat16", "tie_word_embeddings": True},
    "qwen3": {"family": "qwen3", "dtype": "bfloat16"},
    "yarn": {"family": "qwen3", "rope_parameters": YARN},
    "phi3": {
        "family": "phi3",
        "hidden_size": 132,  # its config in transformers takes a head to be a share of this
        "initializer_range": 0.077,  # so that its products are as large as the others'
        "original_max_position_embeddings": 150,
        "rope_parameters": LONGROPE,
        "pad_token_id": None,
    },
    "qwen3_moe": {
        "family": "qwen3_moe",
        "num_hidden_layers": 4,  # only the second has experts
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "num_experts": 19,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 37,
        "norm_topk_prob": False,
    },
    "smollm3": {
        "family": "smollm3",
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "pad_token_id": None,
    },
    "granite": {"family": "granite", "tie_word_embeddings": True, **MULTIPLIERS},
    "granitemoe": {
        "family": "granitemoe",
        "dtype": "bfloat16",
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        **MULTIPLIERS,
    },
}
TOKENS = np.random.default_rng(0).integers(301, size=150).tolist()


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
    return all_logprobs(CpuRunner(model, quantization, 150, threads=2), TOKENS, 301)


def test_longrope_ends_the_context_where_its_long_factors_would_take_over(load):
    assert load("phi3").description.context_tokens == 150


def test_every_family_is_tested():
    assert {each.get("family", "llama") for each in FAMILIES.values()} == {*families.FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_equal_those_of_transformers(load, reference, monkeypatch, family):
    for name in _native.instruction_sets():
        monkeypatch.setenv("PACELINE_INSTRUCTION_SET", name)
        np.testing.assert_allclose(logprobs(load(family)), reference(family), atol=1e-4)
        assert mean_kl(reference(family), logprobs(load(family), "int8")) < 0.002


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama3", {"rope_parameters": {"rope_theta": 500_000.0}}),
        ("yarn", {"rope_parameters": YARN | {"attention_factor": 1}}),
        ("yarn", {"rope_parameters": YARN | {"beta_slow": 0.1}}),
        ("phi3", {"rope_parameters": LONGROPE | {"attention_factor": 1}}),
        ("phi3", {"rope_parameters": LONGROPE | {"short_factor": [1] * 8}}),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 1}}),
        ("smollm3", {"no_rope_layers": [1, 1, 1]}),
        ("smollm3", {"rope_parameters": {"rope_theta": 10_000.0}}),
        *((family, {key: ...}) for family in ("granite", "granitemoe") for key in MULTIPLIERS),
        ("granitemoe", {"num_experts_per_tok": 4}),
        ("qwen3_moe", {"num_experts_per_tok": 4}),
        ("qwen3_moe", {"norm_topk_prob": True}),
    ],
    ids=str,
)
def test_each_key_of_a_family_shows_in_that_test(edited, reference, family, change):
    assert abs(logprobs(load_model(edited(family, **change))) - reference(family)).max() > 0.01


@pytest.mark.parametrize(
    ("family", "role", "change"),
    [
        ("qwen2", "mixer", {"biases": ()}),
        ("qwen3", "mixer", {"head_norms": None}),
        ("qwen3_moe", "mixer", {"head_norms": None}),
        ("granitemoe", "feed_forward", {"renormalize": False}),
    ],
    ids=str,
)
def test_so_does_each_part_that_has_no_key(load, reference, family, role, change):
    assert abs(logprobs(with_blocks(load(family), role, **change)) - reference(family)).max() > 0.01


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("smollm3", {"no_rope_layers": ..., "layer_types": ..., "rope_parameters": ...}),
        (
            "phi3",
            {
                "rope_parameters": ...,
                "partial_rotary_factor": 0.75,
                "rope_scaling": {"type": "su", "short_factor": LONGROPE["short_factor"]},
            },
        ),
        ("qwen3_moe", {"num_local_experts": ..., "num_experts": 19, "norm_topk_prob": ...}),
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
    ],
    ids=str,
)
def test_what_a_family_cannot_compute_is_refused_by_name(edited, refusal, family, change, message):
    assert message in refusal(edited(family, **change))


def test_the_parameter_count_equals_that_of_transformers(model):
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(model.folder)
    assert model.description.parameters == reference.num_parameters()


@pytest.mark.parametrize("quantization", ["int8", "none"])
def test_the_answer_is_the_same_in_any_batch(model, quantization):
    chance, draw = random.Random(0), Draw(temperature=1.0, seed=3, logprobs=5)
    prompts = [chance.choices(range(301), k=size) for size in (140, 33, 5)]

    def row(index, start, end):
        blocks = list(range(10 * index, 10 * index + 10))
        return Row(index, prompts[index], len(prompts[index]), start, end - start, blocks, draw)

    together = CpuRunner(model, quantization, 480, threads=3).run(
        Step([row(index, 0, len(prompt)) for index, prompt in enumerate(prompts)])
    )
    single = CpuRunner(model, quantization, 480, threads=1)
    for index, prompt in enumerate(prompts):
        *_, alone = (single.run(Step([row(index, at, at + 1)])) for at in range(len(prompt)))
        assert alone.tokens[index] == together.tokens[index]
        assert alone.logprobs[index] == together.logprobs[index]


def test_the_answer_is_the_same_through_chunks_cache_hits_and_preemption(model):
    prompts = [TOKENS[:32] + TOKENS[at : at + 13] for at in (40, 60, 80)]
    params = SamplingParams(temperature=1, seed=3, max_tokens=24, logprobs=3, ignore_eos=True)
    with LLM(model.folder, max_num_seqs=1, threads=1) as llm:
        alone = llm.generate(prompts[::-1], params)[::-1]
    tight = {"max_num_seqs": 3, "max_num_batched_tokens": 19, "kv_cache_tokens": 112}
    with LLM(model.folder, policy="continuous", threads=2, **tight) as llm:
        crowded = llm.generate(prompts, params)
    assert crowded[-1].cached_tokens > alone[-1].cached_tokens == 0
    assert any(completion.timing.preemptions for completion in crowded)
    assert [each.choices for each in crowded] == [each.choices for each in alone]


@pytest.mark.parametrize(
    ("family", "change", "context"),
    [
        ("mistral", {}, 150),
        ("mistral", {"sliding_window": None}, 2048),
        ("mistral", {"sliding_window": 4096}, 2048),
        ("mistral", {"sliding_window": ..., "max_position_embeddings": ...}, 4096),
        ("qwen2", {"sliding_window": 100}, 2048),
        ("qwen2", {"sliding_window": 100, "use_sliding_window": True}, 100),
        ("llama3", {"sliding_window": 100}, 2048),
        ("qwen3_moe", {"sliding_window": 100, "use_sliding_window": True}, 100),
        ("phi3", {"sliding_window": 100}, 100),
        ("yarn", {"max_position_embeddings": 80}, 32 * 64),
        ("smollm3", {"sliding_window": 100}, 2048),
        ("smollm3", {"sliding_window": 100, "layer_types": ["sliding_attention"] * 3}, 100),
        ("smollm3", {"sliding_window": 100, "layer_types": ..., "use_sliding_window": True}, 100),
    ],
)
def test_the_context_ends_where_a_window_would_begin_to_slide(edited, family, change, context):
    assert load_model(edited(family, **change)).description.context_tokens == context


def test_weights_of_another_family_are_refused(tiny_model, tmp_path, edit, refusal):
    folder = shutil.copytree(tiny_model(**SIZES, **FAMILIES["qwen3"]), tmp_path / "model")
    edit(folder / "config.json", model_type="qwen2", architectures=...)
    assert "its weights lack model.layers.0.self_attn.q_proj.bias" in refusal(folder)
    edit(folder / "config.json", model_type="llama")
    assert "_norm.weight, for which config.json has no place" in refusal(folder)
