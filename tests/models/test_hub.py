"""Downloads, against a small stand-in for the hub on loopback."""

import os
import pty
import shutil
import subprocess
import sys
import termios

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

from paceline import LLM
from paceline.engine import sizing
from paceline.errors import PacelineError
from paceline.models import load_model
from tests.hub import MODEL
from tests.models.tiny_encoders import add_modules


def test_a_download_takes_what_is_needed_and_nothing_else(hub):
    needed = os.listdir(hub.folder)
    for name in ("pytorch_model.bin", "modeling_llama.py", "consolidated.safetensors"):
        (hub.folder / name).write_text("unwanted")
    model = load_model(MODEL)
    assert sorted(hub.downloads()) == sorted(["tiny", *needed])
    output = model.description.output
    expected = load_model(hub.folder).checkpoint[output].read()
    assert (model.checkpoint[output].read() == expected).all()


def test_a_terminal_shows_progress_and_the_next_launch_needs_no_hub(hub):
    load = f"import sys; from paceline.models import load_model; load_model({MODEL!r})"
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    child = subprocess.Popen([sys.executable, "-c", load], stderr=terminal)
    os.close(terminal)
    shown = b""
    while b".safetensors: 100%" not in shown:
        shown += os.read(screen, 4096)  # fails if the child ends without having shown it
    assert child.wait() == 0
    os.close(screen)

    hub.requests.clear()
    script = f"{load}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert hub.requests == []
    assert not {"huggingface_hub.hf_api", "huggingface_hub.utils", "torch"} & set(modules)


def test_an_interrupted_download_goes_on_with_what_is_missing(hub, refusal):
    last = max(path.name for path in hub.folder.glob("*.safetensors"))
    hub.failures[last] = (404, "EntryNotFound")
    assert "try again" in refusal(MODEL)
    hub.failures.clear()
    hub.requests.clear()
    load_model(MODEL)
    assert hub.downloads() == ["tiny", last]


def test_the_advice_for_cut_off_weights_mends_them(hub, refusal):
    shard = min(load_model(MODEL).folder.glob("*.safetensors"))
    os.truncate(shard, shard.stat().st_size - 1)
    os.remove(refusal(MODEL).partition("; delete ")[2].removesuffix(" and download it again"))
    assert load_model(MODEL).description.hidden_size == 64


def test_an_unknown_id(hub, refusal):
    assert "check the name and HF_TOKEN" in refusal("someone/tinny")


@pytest.mark.parametrize(
    ("name", "failure", "message"),
    [
        ("config.json", (401, "GatedRepo"), "is gated; accept its terms at"),
        ("config.json", (403, "GatedRepo"), "is gated; accept its terms at"),
        ("tiny", (404, "RepoNotFound"), "check the spelling"),
        ("config.json", (403, ""), "answered 403"),
        ("tiny", (500, ""), "answered 500"),
    ],
)
def test_a_hub_that_refuses(hub, refusal, name, failure, message):
    hub.failures[name] = failure
    assert message in refusal(MODEL)


def test_no_network(hub, refusal):
    hub.shutdown()
    hub.server_close()
    assert "check the network and try again" in refusal(MODEL)


def test_offline_mode(hub, refusal, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal(MODEL)
    assert hub.requests == []


def test_a_cache_that_cannot_be_written(hub, refusal, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert "set HF_HOME to a writable folder" in refusal(MODEL)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, edit, refusal):
    edit(hub.folder / "config.json", model_type="mamba")
    assert 'model_type is "mamba"' in refusal(MODEL)
    assert hub.downloads() == ["tiny", "config.json"]


def test_so_is_one_that_is_too_large(hub, edit, monkeypatch):
    monkeypatch.setattr(sizing, "granted_memory_bytes", lambda: 16 * 2**30)
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151_936}
    edit(hub.folder / "config.json", model_type="qwen3_moe", architectures=..., **sizes)
    with pytest.raises(
        PacelineError,
        match=r"about 29.0 GiB .* int8, 18.\d GiB in int4 and 55.4 GiB .* 16.0 GiB is",
    ):
        LLM(MODEL)
    assert hub.downloads() == ["tiny", "config.json"]


def test_names_that_are_no_hub_id_never_reach_the_hub(hub, refusal):
    for name in ("", "./missing", "/no/such/folder", "a/b/c", "llama3:8b"):
        assert "is neither a folder nor a Hugging Face id" in refusal(name)
    assert "is a file; give the folder" in refusal(hub.folder / "config.json")
    assert "there is no file models/tiny.gguf" in refusal("models/tiny.gguf")
    assert hub.requests == []


@pytest.fixture
def filled_by_another_tool(hub, edit):
    """The cache has what transformers needs to load the weights, and no more."""
    edit(hub.folder / "tokenizer_config.json", chat_template=...)
    (hub.folder / "chat_template.jinja").write_text("from its own file")
    for name in {*os.listdir(hub.folder)} - {"chat_template.jinja", "generation_config.json"}:
        hf_hub_download(MODEL, name)
    hub.requests.clear()


def test_a_missing_template_is_fetched_once(hub, filled_by_another_tool):
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    template = load_model(MODEL).tokenizer.template
    assert template.render([], None, {}) == "from its own file"
    assert template.render([], [{}], {}) == "with tools"
    assert hub.downloads()[1:] == [
        "generation_config.json",
        "chat_template.jinja",
        "tool_use.jinja",
    ]
    hub.requests.clear()
    load_model(MODEL)
    assert hub.requests == []


def test_a_model_that_has_no_template_asks_once_too(hub, filled_by_another_tool):
    (hub.folder / "chat_template.jinja").unlink()
    load_model(MODEL)
    hub.requests.clear()
    load_model(MODEL)
    assert hub.requests == []


def test_without_a_network_it_runs_as_it_is(hub, filled_by_another_tool, caplog):
    hub.shutdown()
    hub.server_close()
    assert load_model(MODEL).description.hidden_size == 64
    assert "without any generation_config.json or chat_template.jinja" in caplog.text


@pytest.mark.parametrize(
    ("tag", "fetched"),
    [
        ("Q4_0", ["tiny.q4_0.gguf"]),
        ("tiny.q4_0.gguf", ["tiny.q4_0.gguf"]),
        ("q8_0", ["tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_only_the_chosen_gguf_file_is_downloaded(hub, ggufs, tag, fetched):
    model = load_model(f"{MODEL}:{tag}")
    assert model.checkpoint[model.description.output].dtype.lower() in tag.lower()
    assert hub.downloads() == ["tiny", *fetched]
    hub.requests.clear()
    assert load_model(f"{MODEL}:{tag}").identity.fingerprint == model.identity.fingerprint
    assert hub.requests == []


def test_an_interrupted_download_of_parts_goes_on(hub, ggufs):
    (load_model(f"{MODEL}:Q8_0").folder / "tiny-Q8_0-00002-of-00002.gguf").resolve().unlink()
    hub.requests.clear()
    load_model(f"{MODEL}:Q8_0")
    assert hub.downloads() == ["tiny", "tiny-Q8_0-00002-of-00002.gguf"]


def test_a_quantization_that_is_not_there_gets_the_choices(hub, ggufs, refusal):
    choices = "choose one of Q8_0, other-F16.gguf, BF16, tiny-F16.gguf, UD-Q4_0, Q4_0, as in"
    assert f"holds GGUF files; {choices} {MODEL}:Q8_0" in refusal(MODEL)
    assert f"has no file in Q4_K_M; {choices}" in refusal(f"{MODEL}:Q4_K_M")
    assert "several files in F16; choose one of other-F16.gguf, tiny-F16" in refusal(f"{MODEL}:F16")
    assert f"tiny-BF16.gguf in {MODEL} is not a GGUF file" in refusal(f"{MODEL}:BF16")
    assert set(hub.downloads()) == {"tiny"}


def test_a_gguf_file_that_cannot_run_is_refused_by_its_header(hub, ggufs, refusal, monkeypatch):
    monkeypatch.setattr(sizing, "granted_memory_bytes", lambda: 2**20)
    with pytest.raises(PacelineError, match="this model needs about"):
        LLM(f"{MODEL}:Q8_0")
    ggufs.metadata["general.architecture"] = "mamba"
    ggufs.write(hub.folder / "tiny-F32.gguf")
    assert 'general.architecture is "mamba"' in refusal(f"{MODEL}:F32")
    assert set(hub.downloads()) == {"tiny"}


def test_mxfp4_experts_count_at_their_own_size_before_the_download(hub, edit, monkeypatch):
    monkeypatch.setattr(sizing, "granted_memory_bytes", lambda: 2**30)
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 128}
    quantization = {"quantization_config": {"quant_method": "mxfp4"}}
    edit(
        hub.folder / "config.json", model_type="gpt_oss", architectures=..., **sizes | quantization
    )
    edit(hub.folder / "config.json", attention_bias=True)
    with pytest.raises(PacelineError, match=r"about 3\.\d GiB"):  # int8 would take 6.3
        LLM(MODEL)


@pytest.fixture
def encoder_hub(hub, tiny_encoder):
    shutil.rmtree(hub.folder)
    shutil.copytree(tiny_encoder(), hub.folder)
    dense = [(np.ones((3, 40), "f"), None, {})]
    add_modules(
        hub.folder, {"pooling_mode": "cls"}, dense, sentence_bert_config={"max_seq_length": 9}
    )
    return hub


def test_an_encoder_comes_with_its_modules_and_without_its_exports(encoder_hub):
    hub = encoder_hub
    needed = [path.name for path in hub.folder.rglob("*") if path.is_file()]
    for name in ("model.onnx", "vocab.txt", "2_Dense/pytorch_model.bin"):
        (hub.folder / name).write_text("unwanted")
    assert load_model(MODEL).description.pooling.dense[0].size == 3
    assert sorted(hub.downloads()) == sorted(["tiny", *needed])
    hub.requests.clear()
    load_model(MODEL)
    assert not hub.requests


def test_an_encoder_that_transformers_cached_gets_its_modules(encoder_hub):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(MODEL, name)
    description = load_model(MODEL).description
    assert (description.pooling.mode, description.context_tokens) == ("cls", 9)
