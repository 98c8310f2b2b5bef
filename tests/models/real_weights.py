"""Published checkpoints against transformers. They take gigabytes, so only `make test-models`
collects this file."""

import numpy as np
import pytest

from benchmarks.speed.accuracy import all_logprobs, mean_kl, reference_logprobs
from paceline import LLM, SamplingParams
from paceline.machine import granted_cpus
from paceline.models import load_model
from paceline.runners.cpu.runner import CpuRunner
from tests.chats import encode_chat
from tests.models.pooled import TEXTS, errors_of_a_mean
from tests.runners.cpu.test_reference import STORY

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"


@pytest.mark.timeout(3600)  # it may have to download the model
@pytest.mark.parametrize("name", [GRANITE, SMOLLM3])
def test_a_published_model(name):
    model = load_model(name)
    tokens = model.tokenizer.encode(STORY)
    expected = reference_logprobs(model, tokens)

    def ours(quantization):
        runner = CpuRunner(model, quantization, len(tokens), granted_cpus())
        return all_logprobs(runner, tokens, model.description.vocab_size)

    error, divergence = np.abs(ours("none") - expected).max(), mean_kl(expected, ours("int8"))
    print(f"\n{name}: logprobs within {error:.1e}; int8's mean KL is {divergence:.4f}")
    assert 0 < divergence < 0.01

    question = [{"role": "user", "content": "What is the capital of France? One sentence."}]
    with LLM(name, device="cpu") as llm:
        prompt = encode_chat(model.tokenizer, question, None, {"enable_thinking": False})
        (choice,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=400)).choices
    assert "Paris" in choice.text
    assert choice.finish_reason == "stop"
    assert error < 1e-3


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("name", "max_length", "normalize"),
    [
        ("intfloat/e5-small-v2", 512, True),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128, False),
    ],
)
def test_a_published_embedder(name, max_length, normalize):
    error, cosine = errors_of_a_mean(load_model(name), [*TEXTS, "?", "the"], max_length, normalize)
    print(f"\n{name}: within {error:.1e}; int8's least cosine is {cosine:.5f}")
    assert error < 1e-4
    assert cosine >= 0.999
