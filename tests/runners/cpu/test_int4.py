"""`--quantization int4`: smaller than Q4_K_M, fitted to the model's own text, and reproducible."""

import shutil
from copy import deepcopy

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.speed.accuracy import mean_kl
from paceline import LLM, SamplingParams, _native
from paceline._native import Format
from paceline.engine.launch import summary
from paceline.errors import PacelineError
from paceline.models import load_model
from paceline.models.families import describe
from paceline.runners import packed_bytes
from paceline.runners.cpu.int4 import matrix, passes, writing
from paceline.runners.cpu.packing import packed_weights
from tests.models import rows
from tests.models.gguf.writing import converted
from tests.models.tiny_families import FAMILIES, SIZES

TOKENS = np.random.default_rng(0).integers(301, size=40).tolist()


@pytest.fixture(autouse=True)
def own_cache_and_less_text(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(writing, "OPENINGS", writing.OPENINGS[:9])
    monkeypatch.setattr(writing, "_TEXT_TOKENS", 40)


@pytest.fixture
def changed(tiny_model, tmp_path):
    """`changed(change)` is a model whose tensors have been through `change`."""

    def changed(change, **config):
        folder = shutil.copytree(tiny_model(**config), tmp_path / "model")
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        return load_model(folder)

    return changed


def error(model, tmp_path, tokens=TOKENS):
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    return mean_kl(rows.logprobs(model, tokens), rows.logprobs(model, tokens, "int4"))


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen3_5_moe", "gemma4_e", "lfm2"])
def test_every_kind_of_block_loses_what_its_bits_imply(tiny_model, family, tmp_path):
    """Four bits and a half have about 12 times the error of int8, and so 144 times its KL."""
    model = load_model(tiny_model(**SIZES | deepcopy(FAMILIES.get(family, {}))))
    int8 = mean_kl(rows.logprobs(model, TOKENS), rows.logprobs(model, TOKENS, "int8"))
    assert int8 < error(model, tmp_path) < 144 * int8


def test_weights_that_meet_large_inputs_are_rounded_finely(changed, tmp_path, monkeypatch):
    def add_outliers(tensors):
        """The model computes the same, but a few inputs are large and their weights small."""
        for name in [name for name in tensors if "post_attention_layernorm" in name]:
            tensors[name][::16] *= 32
            for part in ("gate", "up"):
                tensors[name.replace("post_attention_layernorm", f"mlp.{part}_proj")][:, ::16] /= 32

    model = changed(add_outliers, **SIZES)
    fitted = error(model, tmp_path)
    monkeypatch.setattr(matrix, "_COLUMN_POWER", 0)
    monkeypatch.setattr(matrix, "_INPUT_POWER", 0)
    monkeypatch.setattr(passes, "_MAX_SAMPLES", 0)
    assert fitted < error(model, tmp_path) / 5


def test_feedback_cancels_the_error_along_the_inputs_that_occur(changed, tmp_path, monkeypatch):
    def flatten(tensors):
        """Every MLP's input lies near a space of four dimensions."""
        rng = np.random.default_rng(0)
        for name, values in tensors.items():
            if "embed_tokens" in name or "o_proj.weight" in name or "down_proj.weight" in name:
                vectors = values if "embed_tokens" in name else values.T
                basis = np.linalg.qr(np.random.default_rng(1).normal(size=(vectors.shape[1], 4)))[0]
                vectors[:] = (
                    8 * vectors @ basis @ basis.T + 0.01 * rng.normal(size=vectors.shape) * vectors
                )

    model = changed(flatten, hidden_size=256)
    tokens = np.random.default_rng(0).integers(301, size=400).tolist()  # 40 are too noisy here
    with_feedback = error(model, tmp_path, tokens)
    monkeypatch.setattr(passes, "_MAX_SAMPLES", 0)
    assert with_feedback < error(model, tmp_path, tokens) / 2


def test_the_bytes_are_the_same_on_any_threads_and_are_packed_once(tiny_model, tmp_path, capsys):
    model = load_model(tiny_model(**SIZES | FAMILIES["granitemoe"]))
    first = packed_weights(model, "int4", 1).memory.bytes.tobytes()
    assert len(first) == packed_bytes(model.description, "int4")
    assert "(3 of 3)" in capsys.readouterr().err
    packed_weights(model, "int4", 1)
    assert "Packing" not in capsys.readouterr().err
    shutil.rmtree(tmp_path / "cache")
    assert packed_weights(model, "int4", 3).memory.bytes.tobytes() == first


def test_a_matrix_that_saw_no_input_is_rounded_as_well_as_without_feedback():
    weights = np.random.default_rng(0).normal(size=(16, 128)).astype(np.float32)
    scales = np.full(128, 1 / 64, np.float32)
    unused = _native.Feedback(_native.InputSamples(128, 32), scales)
    panels = np.zeros((2, 1, _native.panel_bytes(Format.INT4, 128)), np.uint8)
    for feedback, panel in zip((unused, None), panels, strict=True):
        assert _native.pack_rounded(weights, Format.INT4, panel, scales, feedback)
    assert panels.any()
    assert (panels[0] == panels[1]).all()


SMOLLM2 = {
    "num_hidden_layers": 24,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "vocab_size": 49_152,
}
SMOLLM3 = {
    "num_hidden_layers": 36,
    "intermediate_size": 11_008,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 128_256,
}


@pytest.mark.parametrize(
    ("sizes", "q4_k_m_bytes"), [(SMOLLM2, 1_055_609_472), (SMOLLM3, 1_915_305_472)]
)
def test_it_is_a_little_smaller_than_llama_cpps_q4_k_m(sizes, q4_k_m_bytes):
    config = {"model_type": "llama", "hidden_size": 2048, "tie_word_embeddings": True}
    assert (
        0.97 * q4_k_m_bytes < packed_bytes(describe(config | sizes), "int4") < 0.99 * q4_k_m_bytes
    )


def test_weights_that_are_not_numbers_are_refused(changed):
    model = changed(lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].fill(np.nan))
    with pytest.raises(PacelineError, match="NaN or infinite"):
        packed_weights(model, "int4", 1)


def test_a_file_is_rounded_again_only_from_8_bits(tiny_model, tmp_path):
    file = converted(tiny_model(hidden_size=256, intermediate_size=256))
    path = file.write(tmp_path / "a.gguf", lambda name: "Q4_0" if "ffn_down" in name else "Q8_0")
    formats = {each.format for each in packed_weights(load_model(path), "int4", 1).matrices}
    assert formats == {Format.Q4_0, Format.INT4, Format.INT5}
    with LLM(path, quantization="int4", threads=1) as llm:
        assert "int4 weights, except that Q4_0 is not rounded again" in summary(llm._engine)[0]
        (answer,) = llm.generate([TOKENS], SamplingParams(max_tokens=3, ignore_eos=True))
    assert answer.choices[0].finish_reason == "length"
