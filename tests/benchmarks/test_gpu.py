"""The GPU benchmark's own logic, with a tiny model on the CPU."""

import pytest

from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu.engines import save_random_model
from tests.models.shapes import llama_shape

TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "vocab_size": 256,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    save_random_model(folder, TINY, "cpu")
    return folder


def test_the_check_tells_right_answers_from_wrong_ones(folder):
    answers = gpu.answer_for_checking(folder, "cpu", longest_prompt=30)
    assert gpu.error_of(answers, folder, "cpu") < gpu.MOST_ERROR
    prompt, tokens, logprobs = answers[-1]
    wrong = (prompt[::-1], tokens[::-1], logprobs)
    assert gpu.error_of([*answers, wrong], folder, "cpu") > gpu.MOST_ERROR


@pytest.mark.parametrize("engine", ["Paceline", "transformers generate"])
def test_an_engine_answers_every_request_in_full(folder, engine):
    load = gpu.Load(requests=(1, 3), prompt_tokens=4, output_tokens=3, repeats=1)
    assert [*gpu.time_engine(engine, folder, "cpu", load)] == [1, 3]  # it raises if one does not


def test_the_report_names_the_targets_that_were_missed(capsys):
    model = llama_shape(
        32,
        8,
        128,
        num_hidden_layers=32,
        hidden_size=4096,
        intermediate_size=14_336,
        vocab_size=128_256,
    )

    def missed(step_seconds, tokens_per_second):
        speeds = {
            name: dict.fromkeys((1, 32, 256), gpu.Speed(speed, step_seconds))
            for name, speed in [
                ("Paceline", tokens_per_second),
                ("transformers generate", 100),
                ("transformers continuous", 400),
                ("vLLM", 9000),
            ]
        }
        return gpu.report("8b", model, speeds, 3e12, gpu.Load())

    assert missed(step_seconds=0.00625, tokens_per_second=800) == []
    assert "| 1 | 800 (80%) |" in capsys.readouterr().out  # 15 GB in 6.25 ms
    assert len(missed(step_seconds=0.008, tokens_per_second=799)) == 2
