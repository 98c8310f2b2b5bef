import numpy as np
import pytest

from benchmarks.speed import reference
from benchmarks.speed.accuracy import above_gate, mean_kl
from benchmarks.speed.reference import Reference, Score


def normalized(logits):
    return (logits - np.logaddexp.reduce(logits, -1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("vocab_size", [300, 301])
def test_a_stored_reference_gives_the_exact_divergence(tmp_path, vocab_size):
    random, tokens = np.random.default_rng(0), list(range(64))
    logits = random.normal(0, 5, (len(reference.scored_positions(64)), vocab_size))
    exact, ours = normalized(logits), normalized(logits + random.normal(0, 0.5, logits.shape))
    reference.write(tmp_path / "logits", tokens, exact)
    stored = Reference(tmp_path / "logits")
    assert stored.tokens == tokens
    assert stored.score(exact) == Score(pytest.approx(0, abs=3e-5), 1)
    assert stored.score(ours).mean_kl == pytest.approx(mean_kl(exact, ours), abs=3e-5)
    assert stored.score(ours).same_likeliest == (exact.argmax(-1) == ours.argmax(-1)).mean() < 1


def test_the_gate_is_relative_to_q8_0_on_each_text():
    divergences = {
        ("Paceline int8", "harsh"): 0.0120,
        ("llama.cpp Q8_0", "harsh"): 0.0100,
        ("Paceline int8", "mild"): 0.0013,
        ("llama.cpp Q8_0", "mild"): 0.0010,
        ("Paceline int4", "harsh"): 0.2,
    }
    assert above_gate({key: Score(kl, 1) for key, kl in divergences.items()}) == ["mild"]
