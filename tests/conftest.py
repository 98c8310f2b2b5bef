"""Models for every test: the real SmolLM2-135M, and tiny ones with random weights."""

import functools
import json
import os
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from paceline.models import load_model
from paceline.settings import CONFIG_VARIABLE, MODEL_VARIABLE, OPTIONS
from tests.models.tiny_encoders import save_tiny_encoder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

TINY_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,  # large enough for the logits to depend clearly on the context
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TINY_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TINY_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests marked gpu on a real GPU")
    parser.addoption("--tiny-model", type=Path, help="what tiny_model() gives, without PyTorch")


def pytest_configure(config):
    """Triton reads its variable when it is first imported, which transformers may do."""
    if config.getoption("--gpu"):
        config.option.markexpr = "gpu"
    else:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session", autouse=True)
def own_environment():
    """Tests, and the servers that they launch, see neither the user's settings nor their files."""
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as cache:
        for name in (MODEL_VARIABLE, CONFIG_VARIABLE, *(it.variable for it in OPTIONS.values())):
            patch.delenv(name, raising=False)
        patch.setenv("PACELINE_CACHE_DIR", cache)
        patch.setenv("XDG_DATA_HOME", cache)
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell makes its background jobs ignore SIGINT, and our children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def smol():
    """The loaded SmolLM2-135M-Instruct, which is downloaded on first use."""
    return load_model(SMOL)


@pytest.fixture(scope="session")
def minilm():
    """The loaded all-MiniLM-L6-v2, which embeds."""
    return load_model(MINILM)


@pytest.fixture(scope="session")
def ms_marco():
    """The loaded ms-marco-MiniLM-L6-v2, which reranks."""
    return load_model(MS_MARCO)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """`tiny_encoder(**options)` gives the folder of a small random encoder, as `tiny_model` does.

    The options are `task` ("embed" or "rerank"), `family`, and any key of its config. It takes 128
    tokens, of which each is a byte, and its vectors have 40 values.
    """
    return functools.cache(
        lambda **options: save_tiny_encoder(tmp_path_factory.mktemp("encoder"), **options)
    )


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, pytestconfig):
    """`tiny_model(**options)` gives the folder of a small random model, saved by transformers.

    The options are `family` (a `model_type`, by default "llama"), `dtype` ("float32", "bfloat16"
    or "float16"), `sharded`, `seed`, and any key of the family's config, such as `hidden_size`.
    The tokenizer has three control tokens and then one token for each byte, so higher ids have
    no text. Equal options give the same folder: copy it before changing it.
    """
    ready_made = pytestconfig.getoption("--tiny-model")
    folders = {"{}": ready_made.absolute()} if ready_made else {}

    def make(**options):
        key = json.dumps(options, sort_keys=True)
        if key not in folders:
            folder = tmp_path_factory.mktemp("tiny")
            save_tiny_weights(folder, **options)
            save_tiny_tokenizer(folder)
            folders[key] = folder
        return folders[key]

    return make


def save_tiny_weights(folder, family="llama", dtype="float32", sharded=False, seed=0, **config):
    import torch  # takes seconds, which tests without a model should not pay
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY_CONFIG | config))
    for name, weight in model.state_dict().items():
        # These start as all ones or all zeros, which would hide a mix-up between them.
        if "norm" in name or name.endswith(("scale", "scalar")):
            ones = weight.mean().item()  # 0 where the norm adds 1 to its weights
            torch.nn.init.uniform_(weight, ones - 0.5, ones + 0.5)
        elif "bias" in name or name.endswith("sinks"):
            torch.nn.init.normal_(weight, std=0.5)
        elif name.endswith("A_log"):  # so that some heads remember the whole text
            torch.nn.init.uniform_(weight, -5, 0)
        elif ".conv" in name and weight.dim() == 3:
            torch.nn.init.normal_(weight, std=0.5)
        assert weight.numel() == 1 or weight.std() > 0, f"{name} is not random"
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size="60KB" if sharded else "5GB"
    )


def save_tiny_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = TINY_CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(TINY_CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": TINY_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
