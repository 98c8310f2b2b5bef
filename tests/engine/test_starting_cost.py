from types import SimpleNamespace

import pytest

from paceline.engine import starting_cost
from paceline.records import FULL_ATTENTION
from paceline.scheduling import Work
from tests.models.shapes import llama_shape
from tests.models.test_description import LLAMA_3

CONFIG = SimpleNamespace(quantization="int8", threads=2)
CPU = SimpleNamespace(device="cpu", instruction_set="avx2", layout=FULL_ATTENTION)


def key(**config):
    model = SimpleNamespace(description=llama_shape(4, 2, 8, num_hidden_layers=3, **config))
    return starting_cost.profile_key(model, CONFIG, CPU)


@pytest.mark.parametrize(
    ("config", "saved_as"),
    [
        ({"tie_word_embeddings": True}, "941ee930f8df967c"),
        ({"rope_scaling": LLAMA_3}, "2a67bdb4be8e807e"),
        ({"model_type": "mistral"}, "61074a9ffe93708e"),
        ({"model_type": "qwen2"}, "1e0c8cb136787895"),
        ({"model_type": "qwen3"}, "8332a45859c9a5f7"),
    ],
)
def test_profiles_keep_the_names_that_the_first_release_gave_them(monkeypatch, config, saved_as):
    monkeypatch.setattr(starting_cost.platform, "node", lambda: "host")
    assert key(**config) == saved_as


def test_experts_have_profiles_of_their_own():
    changes = [{}, {"num_local_experts": 9}, {"num_experts_per_tok": 3}, {"model_type": "granite"}]
    assert len({key(**{"model_type": "granitemoe"} | change) for change in changes}) == 4


def test_the_estimate_knows_that_more_tokens_read_more_experts(monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "vocab_size": 49_155}
    experts = {"model_type": "granitemoe", "num_local_experts": 32, "num_experts_per_tok": 8}
    shape = llama_shape(16, 8, 64, num_hidden_layers=24, **sizes, **experts)
    output, expert = 49_155 * 1024, 24 * 3 * 1024 * 512
    shared = shape.active_layer_parameters - 8 * expert
    assert shared == pytest.approx(24 * 3 * 1024**2, rel=0.02)  # attention, and little else

    def seconds(different_tokens, readout):
        """On a machine that only reads memory, at 30 GB/s."""
        used = 32 * (1 - (1 - 8 / 32) ** different_tokens)
        return (shared + used * expert + readout * output) / 30e9

    def time_step(_, step):
        (row,) = step.rows
        return seconds(len(set(row.tokens)), row.readout is not None)

    monkeypatch.setattr(starting_cost, "time_step", time_step)
    cost = starting_cost.starting_cost(SimpleNamespace(description=shape), CONFIG, CPU)
    for streams, error in [(1, 0.05), (2, 0.05), (4, 0.05), (16, 0.05), (24, 0.2)]:
        predicted = cost.seconds(Work().with_decodes(streams, 0))
        assert predicted == pytest.approx(seconds(streams, True), rel=error)
