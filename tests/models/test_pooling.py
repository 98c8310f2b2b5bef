"""Models that embed or rerank, against transformers."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paceline.models import load_model
from paceline.runners.gpu.support import missing_block
from tests.models.pooled import (
    TEXTS,
    embed,
    errors_of_a_mean,
    reference_logits,
    reference_states,
    rerank,
    started,
    unit,
)
from tests.models.tiny_encoders import add_modules

SHORT = TEXTS[:-1]
IDENTITY = "torch.nn.modules.linear.Identity"
POOLED = {
    "cls": lambda states: states[0],
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.max(0),
    "lasttoken": lambda states: states[-1],
}


@pytest.fixture
def encoder(tiny_encoder, tmp_path):
    return shutil.copytree(tiny_encoder(), tmp_path / "encoder")


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


def rename_tensors(folder, rename):
    tensors = load_file(folder / "model.safetensors")
    save_file({rename(name): each for name, each in tensors.items()}, folder / "model.safetensors")


def test_minilm_matches_transformers(minilm):
    error, cosine = errors_of_a_mean(minilm, [*TEXTS, "?", "the"], 256, normalize=True)
    assert error < 1e-4
    assert 0.999 <= cosine < 1


def test_ms_marco_matches_transformers(ms_marco):
    expected = reference_logits(ms_marco.folder, TEXTS[0], TEXTS, 512)
    with started(ms_marco.name) as exact, started(ms_marco.name, "int8") as rounded:
        assert_close(rerank(exact, TEXTS[0], TEXTS, truncate=True), expected)
        scores = rerank(rounded, TEXTS[0], TEXTS, truncate=True)
        assert_close(exact.texts.relevance([*expected, -1e4]), [*1 / (1 + np.exp(-expected)), 0])
    assert unit(scores) @ unit(expected) >= 0.999
    assert np.abs(scores - expected).max() < 0.2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "xlm-roberta", "dtype": "float16"},
        {"family": "roberta", "dtype": "bfloat16", "hidden_act": "gelu_new"},
        {"hidden_act": "relu", "layer_norm_eps": 0.1, "max_position_embeddings": 600},
    ],
    ids=str,
)
def test_an_encoder_without_modules_takes_the_mean(tiny_encoder, options):
    folder, tokens = tiny_encoder(**options), options.get("max_position_embeddings", 128)
    expected = [states.mean(0) for states in reference_states(folder, TEXTS, tokens)]
    with started(folder) as engine:
        assert_close(embed(engine, TEXTS, truncate=True), expected)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_cross_encoder_cuts_pairs_as_transformers_does(tiny_encoder, family):
    folder = tiny_encoder(task="rerank", family=family)
    texts = [*SHORT, *(TEXTS[-1][:length] for length in (62, 63, 90, 91, 120))]
    with started(folder) as engine:
        for query in ("Why?", TEXTS[-1][5:95]):
            scores = rerank(engine, query, texts, truncate=True)
            assert_close(scores, 1 / (1 + np.exp(-reference_logits(folder, query, texts, 128))))
        assert engine.texts.relevance(scores) == list(scores)


def test_a_cross_encoder_has_the_activation_that_it_was_saved_with(tiny_encoder, tmp_path, edit):
    folder = shutil.copytree(tiny_encoder(task="rerank"), tmp_path / "model")

    def activation():
        return load_model(folder).description.pooling.dense[-1].activation

    edit(folder / "config.json", sentence_transformers={"activation_fn": IDENTITY})
    assert activation() == "identity"
    newest = {"activation_fn": "torch.nn.modules.activation.Sigmoid"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(newest))
    assert activation() == "sigmoid"


@pytest.mark.parametrize(
    ("mode", "config"),
    [
        ("cls", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}),
        ("max", {"pooling_mode_max_tokens": True}),
        ("lasttoken", {"pooling_mode": "lasttoken"}),
    ],
)
def test_each_kind_of_pooling(encoder, mode, config):
    expected = [POOLED[mode](states) for states in reference_states(encoder, SHORT)]
    with started(add_modules(encoder, config)) as engine:
        assert_close(embed(engine, SHORT), expected)


def test_dense_layers_and_then_a_length_of_one(encoder):
    random = np.random.default_rng(0)
    first, bias, second = (random.normal(0, 0.2, s).astype("f") for s in [(70, 40), 70, (19, 70)])
    dense = [(first, bias, {}), (second, None, {"activation_function": IDENTITY})]
    means = np.stack([states.mean(0) for states in reference_states(encoder, SHORT)])
    expected = np.tanh(means @ first.T + bias) @ second.T
    with started(add_modules(encoder, {}, dense, normalize=True)) as engine:
        assert engine.texts.dimensions == 19
        assert_close(embed(engine, SHORT), unit(expected))
        assert_close(embed(engine, SHORT, dimensions=5), unit(expected[:, :5]))
        before = engine.model.identity
        assert "3_Dense/model.safetensors" in before.file_hashes
    save_file({"linear.weight": -second}, encoder / "3_Dense/model.safetensors")
    with started(encoder) as engine:  # and not from the weights that were packed before
        assert_close(embed(engine, SHORT), -unit(expected))
        assert engine.model.identity.job_digests != before.job_digests


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_lower_case_and_length(encoder, include_prompt):
    prompts = {"query": "Ask: ", "passage": "read: ", "title": "t: "}
    add_modules(
        encoder,
        {"include_prompt": include_prompt},
        sentence_bert_config={"max_seq_length": 20, "do_lower_case": True},
        config_sentence_transformers={"prompts": prompts, "default_prompt_name": "title"},
    )
    with started(encoder) as engine:
        for name, prompt in [("query", "ask: "), ("document", "read: "), (None, "t: ")]:
            (states,) = reference_states(encoder, [prompt + TEXTS[0].lower()], 20)
            expected = states[0 if include_prompt else 1 + len(prompt) :].mean(0)
            assert_close(embed(engine, TEXTS[:1], prompt_name=name, truncate=True), [expected])


def test_older_names_and_a_head_that_predicts_tokens(encoder, edit):
    with started(encoder) as engine:
        expected = embed(engine, SHORT)

    def older(name):
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        return f"cls.{name}" if "pooler" in name else f"bert.{name}"

    rename_tensors(encoder, older)
    edit(encoder / "config.json", architectures=["BertForMaskedLM"])
    with started(encoder) as engine:
        assert (embed(engine, SHORT) == expected).all()


@pytest.mark.parametrize("architecture", ["Qwen3ForCausalLM", "Qwen3Model"])
def test_a_decoder_embeds_with_its_last_token(tiny_model, tmp_path, edit, architecture):
    """Qwen3-Embedding is published under the first name, with tensors that have no prefix."""
    folder = shutil.copytree(tiny_model(family="qwen3"), tmp_path / "model")
    texts = [TEXTS[1], TEXTS[1] + " More.", "a"]
    expected = unit(np.stack([states[-1] for states in reference_states(folder, texts)]))
    rename_tensors(folder, lambda name: name.removeprefix("model."))
    edit(folder / "config.json", architectures=[architecture])
    add_modules(folder, {"pooling_mode_lasttoken": True}, normalize=True)
    with started(folder) as whole, started(folder, max_num_batched_tokens=7, threads=3) as cut:
        vectors = embed(whole, texts)
        assert_close(vectors, expected)
        assert (embed(cut, texts) == vectors).all()
        assert (embed(whole, texts) == vectors).all()
        assert whole.stats.cached_tokens > 0
        assert "embeds or reranks" in missing_block(whole.model.description)


def test_a_decoder_whose_modules_do_not_pool_still_generates(folder):
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    assert load_model(folder).task == "generate"


def test_a_decoder_has_no_mean(folder, refusal):
    assert 'is "mean", and only "lasttoken"' in refusal(add_modules(folder, {}))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config", {"model_type": "mpnet"}, 'model_type is "mpnet"'),
        ("config", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config", {"auto_map": {"AutoModel": "own.Model"}}, "code of the model's own"),
        ("config", {"architectures": ["BertForTokenClassification"]}, "architectures"),
        (
            "config",
            {"architectures": ["BertForSequenceClassification"], "id2label": ...},
            "2 labels",
        ),
        ("config", {"num_attention_heads": 3}, "must divide hidden_size"),
        ("config", {"num_hidden_layers": 1}, "its weights hold"),
        ("1_Pooling/config", {"pooling_mode_weightedmean_tokens": True}, '"weightedmean"'),
        ("1_Pooling/config", {"pooling_mode": ["cls", "max"]}, "in 1_Pooling/config.json"),
        ("2_Dense/config", {"use_residual": True}, "use_residual"),
        ("2_Dense/config", {"activation_function": "os.system"}, "activation_function"),
        ("2_Dense/config", {"out_features": 4}, "has the shape [3, 40]"),
        ("sentence_bert_config", {"max_seq_length": "long"}, "max_seq_length"),
        ("config_sentence_transformers", {"prompts": {"query": 1}}, "an object of strings"),
        ("config_sentence_transformers", {"default_prompt_name": "query"}, "default_prompt_name"),
    ],
)
def test_what_would_give_other_vectors_is_refused(encoder, edit, refusal, name, changes, cause):
    dense = [(np.ones((3, 40), "f"), None, {})]
    add_modules(encoder, {}, dense, sentence_bert_config={}, config_sentence_transformers={})
    edit(encoder / f"{name}.json", **changes)
    assert cause in refusal(encoder)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("models.Pooling", "models.SpladePooling", "lists Transformer, SpladePooling"),
        ("sentence_transformers.models.Pooling", "own.Pooling", "lists Transformer, own.Pooling"),
        ("1_Pooling", "../1_Pooling", "a folder beside that file"),
        ("1_Pooling", "elsewhere", "elsewhere/config.json is missing"),
    ],
)
def test_a_wrong_list_of_modules_is_refused(encoder, refusal, before, after, cause):
    path = add_modules(encoder, {}) / "modules.json"
    path.write_text(path.read_text().replace(before, after))
    assert cause in refusal(encoder)
