import pytest

from paceline.scheduling import StepCost, Targets, explain_policy
from paceline.settings import Settings
from tests.scheduling.harness import SMALL_CPU

SLOW = "step=0.01,prompt_token=0.01,decode_token=0.01"


def explained(cost, **settings):
    return " ".join(explain_policy(Settings(**settings).resolved(), StepCost.parse(cost)))


def test_only_default_targets_are_relaxed_and_only_when_the_model_is_too_slow():
    assert Targets.in_force(Settings().resolved(), StepCost.parse(SMALL_CPU)) == Targets(1, 0.1)
    assert Targets.in_force(Settings().resolved(), StepCost.parse(SLOW)) == Targets(2.58, 0.225)
    assert Targets.in_force(Settings(gap="100ms").resolved(), StepCost.parse(SLOW)) == Targets(
        2.58, 0.1
    )
    assert "Relaxed" not in explained(SMALL_CPU)
    assert "Relaxed --gap from 100 ms to 225 ms" in explained(SLOW)
    assert "Relaxed --gap" not in explained(SLOW, gap="100ms")


@pytest.mark.parametrize(
    ("cost", "settings", "words"),
    [
        ("step=0.02", {"policy": "waiting-ratio"}, "at worst 400 ms of waiting, 40% of --ttft"),
        ("step=0.025", {"policy": "waiting-ratio"}, "at worst 500 ms of waiting, 50% of --ttft"),
        (SMALL_CPU, {"policy": "continuous", "preset": "chat"}, "96 tokens takes about 101 ms"),
        ("step=0.01", {"policy": "static"}, "waits up to 1,280 ms"),
        (SMALL_CPU, {}, "about 64 streams, or one stream and 73 prompt tokens"),
        (SMALL_CPU, {"gap": "1ms"}, "this gap cannot be kept"),
        (SMALL_CPU, {"preset": "offline"}, "as full as 1024 tokens allow"),
    ],
)
def test_settings_are_given_in_milliseconds(cost, settings, words):
    assert words in explained(cost, **settings)
