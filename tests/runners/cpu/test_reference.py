"""The runner computes what transformers does."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.speed.accuracy import GATE, all_logprobs, mean_kl, reference_logprobs
from paceline import _native
from paceline.models import load_model
from paceline.records import Draw, Row, Step
from paceline.runners.cpu.runner import CpuRunner
from tests.chats import encode_chat

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Summarise this. " + "The ferry leaves at nine, unless the fog is thick. " * 12,
]
STORY = (
    "The lighthouse keeper kept two notebooks. In the first she wrote down the weather, the ships "
    "that passed and the oil that the lamp had burned. In the second, which nobody had asked for, "
    "she described the birds. One winter an inspector came out on the supply boat, read the wrong "
    "notebook from cover to cover, and missed the tide. He stayed for eleven days. By the time he "
    "left he could tell a petrel from a shearwater at four hundred yards, and his report, which is "
    "still in the county archive, says nothing whatever about the lamp."
)
ODD_SIZES = {
    "hidden_size": 90,
    "intermediate_size": 203,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 22,
    "vocab_size": 301,
}


def test_unquantized_greedy_answers_equal_those_of_transformers(smol):
    reference = AutoModelForCausalLM.from_pretrained(smol.folder, dtype=torch.float32)
    runner = CpuRunner(smol, "none", 256, threads=2)
    for question in QUESTIONS:
        tokens = encode_chat(smol.tokenizer, [{"role": "user", "content": question}])
        prompt, start, answers = len(tokens), 0, []
        for _ in range(16):
            row = Row(0, tokens, prompt, start, len(tokens) - start, [*range(16)], Draw(logprobs=5))
            result = runner.run(Step([row]))
            start = len(tokens)
            tokens += result.tokens[0]
            answers += result.logprobs[0]
        with torch.no_grad():
            expected = reference(torch.tensor([tokens])).logits[0, prompt - 1 : -1].log_softmax(-1)
        assert tokens[prompt:] == expected.argmax(-1).tolist()
        for ours, theirs in zip(answers, expected, strict=True):
            assert ours.chosen == pytest.approx(theirs.max().item(), abs=1e-3)
            for token, logprob in ours.top:
                assert logprob == pytest.approx(theirs[token].item(), abs=1e-3)


class Q8Products(torch.overrides.TorchFunctionMode):
    """Rounds both sides of every product as llama.cpp does for a Q8_0 file."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            args = (self.rounded(args[0]), self.rounded(args[1]), *args[2:])
        return function(*args, **kwargs or {})

    @staticmethod
    def rounded(values):
        blocks = values.unflatten(-1, (-1, 32))
        scales = blocks.abs().amax(-1, keepdim=True) / 127
        return ((blocks / scales).nan_to_num().round() * scales.half()).flatten(-2)


def test_int8_stays_within_the_gate(smol):
    tokens = smol.tokenizer.encode(STORY)
    exact = reference_logprobs(smol, tokens)
    with Q8Products():
        q8_0 = reference_logprobs(smol, tokens)
    ours = all_logprobs(CpuRunner(smol, "int8", 256, 2), tokens, smol.description.vocab_size)
    assert 0 < mean_kl(exact, ours) <= GATE * mean_kl(exact, q8_0) < 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "tie_word_embeddings": True},
        {"dtype": "float16", "num_key_value_heads": 4},
        ODD_SIZES,
    ],
    ids=["bf16-tied", "f16-ungrouped", "odd-sizes"],
)
def test_every_instruction_set_matches_on_small_models(tiny_model, monkeypatch, options):
    model = load_model(tiny_model(**options))
    vocab_size = model.description.vocab_size
    tokens = np.random.default_rng(0).integers(vocab_size, size=300).tolist()
    expected = reference_logprobs(model, tokens)
    for name in _native.instruction_sets():
        monkeypatch.setenv("PACELINE_INSTRUCTION_SET", name)
        exact, int8 = (CpuRunner(model, kind, 300, 2) for kind in ("none", "int8"))
        assert exact.instruction_set == name
        np.testing.assert_allclose(all_logprobs(exact, tokens, vocab_size), expected, atol=1e-4)
        assert mean_kl(expected, all_logprobs(int8, tokens, vocab_size)) < 0.002


def test_a_prompt_is_scored_across_chunks(tiny_model):
    model = load_model(tiny_model())
    tokens = np.random.default_rng(1).integers(320, size=150).tolist()
    runner, scores = CpuRunner(model, "none", 160, 2), []
    for start, count, readout in [(0, 100, None), (100, 50, Draw())]:
        row = Row(7, tokens, 150, start, count, [*range(10)], readout, prompt_logprobs=1)
        result = runner.run(Step([row]))
        scores += result.prompt_logprobs[7]
    expected = reference_logprobs(model, tokens)
    np.testing.assert_allclose(
        [score.chosen for score in scores], expected[range(149), tokens[1:]], atol=1e-4
    )
    assert [score.top[0][0] for score in scores] + result.tokens[7] == [*expected.argmax(-1)]
