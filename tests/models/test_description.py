import numpy as np
import pytest

from paceline.models import load_model
from tests.chats import encode_chat

LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}


def test_smollm2(smol):
    model = smol.description
    assert (model.hidden_size, model.vocab_size, model.context_tokens) == (576, 49152, 8192)
    assert (len(model.layers), model.tied_output) == (30, True)
    for layer in model.layers:
        attention = layer.mixer
        assert (attention.heads, attention.kv_heads, attention.head_dim) == (9, 3, 64)
        assert (layer.feed_forward.intermediate_size, layer.mixer_norm.eps) == (1536, 1e-5)
    assert smol.description.parameters == 134_515_008
    assert smol.end_tokens == {2}
    assert smol.sampling_defaults == {}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": ...},
        {"rope_parameters": ..., "rope_theta": 130_000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0}},
        {"rope_parameters": ..., "rope_theta": 500_000.0, "rope_scaling": LLAMA_3},
        {"rope_parameters": LLAMA_3 | {"rope_theta": 500_000.0, "factor": 8.0}},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"truncate": False, "beta_fast": 20, "beta_slow": 2}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "factor": None}},
        {"rope_scaling": YARN | {"attention_factor": 1.5}, "original_max_position_embeddings": 512},
    ],
)
def test_rope_frequencies_equal_those_of_transformers(folder, edit, rope):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    edit(folder / "config.json", max_position_embeddings=131_072, **rope)
    expected = LlamaRotaryEmbedding(LlamaConfig.from_pretrained(folder))
    ours = load_model(folder).description.mixers[0].rope
    frequencies = np.float32(ours.frequencies)
    np.testing.assert_array_max_ulp(frequencies, expected.inv_freq.numpy(), maxulp=1)
    assert ours.scale == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2", and only "bert", "gemma3", '),
        ({"model_type": ["llama"]}, 'model_type is ["llama"]'),
        ({"model_type": "qwen2"}, 'architectures is ["LlamaForCausalLM"], and only ["Qwen2For'),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": LLAMA_3 | {"high_freq_factor": 1}}, "high_freq_factor must be greater"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures is"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu", and only "silu"'),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"quantization_config": {"bits": 4}}, "quantization_config.quant_method is null"),
        ({"rope_scaling": {"type": "mrope"}}, 'rope_scaling.type is "mrope"'),
        ({"rope_parameters": {"rope_type": "axial"}}, 'rope_parameters.rope_type is "axial"'),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"hidden_size": ...}, "hidden_size is missing"),
        ({"hidden_size": "64"}, 'hidden_size must be a positive number, not "64"'),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number, not NaN"),
        ({"rope_theta": 1e300}, "rope_theta must be a positive number"),
        ({"num_hidden_layers": 1.5}, "num_hidden_layers must be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be at most 512"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config is"),
        ({"num_key_value_heads": 3}, "num_key_value_heads (3) must divide"),
        ({"head_dim": 15}, "head_dim must be even"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings must be true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id in"),
    ],
)
def test_a_config_that_we_cannot_compute_is_refused_by_key(folder, edit, refusal, change, message):
    edit(folder / "config.json", **change)
    assert message in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_editors_save_them(folder, encoding):
    clean = load_model(folder)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    saved = load_model(folder)
    assert (saved.description, saved.end_tokens) == (clean.description, clean.end_tokens)
    chat = [{"role": "user", "content": "héllo"}]
    assert encode_chat(saved.tokenizer, chat) == encode_chat(clean.tokenizer, chat)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json; use a model as transformers saves it"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", b'{"a": 1,}', "config.json is not valid JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("tokenizer_config.json", b'{"a": "caf\xe9"}', "save it as UTF-8"),
        ("tokenizer.json", b"{}", "tokenizer.json is not a valid tokenizer"),
    ],
)
def test_a_missing_or_broken_file(folder, refusal, name, content, message):
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    assert message in refusal(folder)


def test_end_tokens_come_from_every_file_that_names_one(folder, edit):
    edit(folder / "config.json", eos_token_id=5)
    edit(folder / "generation_config.json", eos_token_id=[6, 7])
    assert load_model(folder).end_tokens == {2, 5, 6, 7}


@pytest.mark.parametrize(
    ("given", "defaults"),
    [
        (
            {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1},
            {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1},
        ),
        ({"top_p": 0.9, "min_p": 0.05, "top_k": None}, {"top_p": 0.9, "min_p": 0.05}),
        ({"do_sample": False, "temperature": 0.6, "max_new_tokens": 9}, {"temperature": 0}),
    ],
)
def test_sampling_defaults(folder, edit, given, defaults):
    edit(folder / "generation_config.json", **given)
    assert load_model(folder).sampling_defaults == defaults


@pytest.mark.parametrize("given", [{"top_p": 7}, {"temperature": "hot"}, {"top_k": 2.5}], ids=str)
def test_a_sampling_default_that_no_request_could_use(folder, edit, refusal, given):
    edit(folder / "generation_config.json", **given)
    assert f"{next(iter(given))} in {folder / 'generation_config.json'} must be a" in refusal(
        folder
    )
