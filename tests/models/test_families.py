"""Every family computes what transformers does, and the same in any batch."""

import random
import shutil

import numpy as np
import pytest

from benchmarks.speed.accuracy import all_logprobs, mean_kl, reference_logprobs
from paceline.models import load_model
from paceline.records import Draw, Row, Step
from paceline.runners.cpu.runner import CpuRunner

# No size is a multiple of a tile, so a bias or a norm that is padded wrongly shows.
SIZES = {
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "head_dim": 22,
    "vocab_size": 301,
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
}


@pytest.fixture(params=FAMILIES)
def model(request, tiny_model):
    return load_model(tiny_model(**SIZES, **FAMILIES[request.param]))


def test_logits_equal_those_of_transformers(model):
    tokens = np.random.default_rng(0).integers(301, size=150).tolist()
    expected = reference_logprobs(model, tokens)
    exact, int8 = (CpuRunner(model, kind, 150, threads=2) for kind in ("none", "int8"))
    np.testing.assert_allclose(all_logprobs(exact, tokens, 301), expected, atol=1e-4)
    assert mean_kl(expected, all_logprobs(int8, tokens, 301)) < 0.002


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
    ],
)
def test_the_context_ends_where_a_window_would_begin_to_slide(
    tiny_model, tmp_path, edit, family, change, context
):
    folder = shutil.copytree(tiny_model(**SIZES, **FAMILIES[family]), tmp_path / "model")
    edit(folder / "config.json", **change)
    assert load_model(folder).description.context_tokens == context


def test_weights_of_another_family_are_refused(tiny_model, tmp_path, edit, refusal):
    folder = shutil.copytree(tiny_model(**SIZES, **FAMILIES["qwen3"]), tmp_path / "model")
    edit(folder / "config.json", model_type="qwen2", architectures=...)
    assert "its weights lack model.layers.0.self_attn.q_proj.bias" in refusal(folder)
    edit(folder / "config.json", model_type="llama")
    assert "_norm.weight, for which config.json has no place" in refusal(folder)
