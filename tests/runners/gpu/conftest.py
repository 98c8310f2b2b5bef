"""A test that takes `gpu` runs on a real one with `pytest --gpu`, and otherwise on a stand-in."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("triton") else ["*"]  # it is made for Linux only


@pytest.fixture
def stand_in(monkeypatch):
    import torch

    from tests.runners.gpu.stand_in import StandIn, harden_the_interpreter

    harden_the_interpreter(monkeypatch)
    torch.use_deterministic_algorithms(True)  # which fills `torch.empty` with NaN
    yield StandIn()
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def gpu(request):
    from paceline.runners.gpu.device import Device

    return Device() if request.config.getoption("--gpu") else request.getfixturevalue("stand_in")


@pytest.fixture
def launch_on(monkeypatch):
    """`launch_on(device, dtype)` makes `--device cuda` find that device, and skip its check."""

    def launch_on(device, dtype):
        from paceline.engine import sizing
        from paceline.runners.gpu import runner

        monkeypatch.setattr(sizing, "choose_device", lambda *_: "cuda")
        monkeypatch.setattr(
            sizing, "open_gpu_runner", lambda *given: runner.GpuRunner(*given, device, dtype)
        )

    return launch_on
