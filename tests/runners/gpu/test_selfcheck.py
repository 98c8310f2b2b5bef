"""A launch on a GPU stops if a kernel is wrong, and only then."""

import importlib.util
from pathlib import Path

import pytest
import torch

from paceline import LLM
from paceline.engine import sizing
from paceline.errors import PacelineError
from paceline.runners.gpu import attention, fused, readouts, runner, sampling
from paceline.runners.gpu.selfcheck import check_kernels
from tests.models.shapes import llama_shape


@pytest.fixture
def miscompile(monkeypatch, tmp_path):
    """Puts in a function's place what its source gives after one small change."""

    def miscompile(module, function, right, wrong):
        source = Path(module.__file__).read_text()
        assert source.count(right) == 1
        path = tmp_path / "broken.py"
        path.write_text(source.replace(right, wrong))
        spec = importlib.util.spec_from_file_location("broken", path)
        broken = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(broken)
        monkeypatch.setattr(module, function, getattr(broken, function))

    return miscompile


@pytest.fixture
def launch(tiny_model, stand_in, monkeypatch):
    monkeypatch.setattr(sizing, "choose_device", lambda *_: "cuda")
    monkeypatch.setattr(runner, "Device", lambda: stand_in)
    return lambda: LLM(tiny_model(), max_num_seqs=1, max_num_batched_tokens=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model",
    [
        llama_shape(9, 3, 64, vocab_size=17_001),
        llama_shape(2, 1, 128, model_type="qwen3"),
        llama_shape(2, 1, 64, model_type="granite"),
    ],
    ids=["llama", "qwen3", "granite"],
)
def test_sound_kernels_pass(gpu, model):
    check_kernels(model, gpu, torch.bfloat16)


FAULTS = [
    ("RMS norm", fused, "_rms_norm", "values, 1) / WIDTH", "values, 1) / COLUMNS"),
    ("SiLU", fused, "_silu_and_mul", "tl.exp(-gate)", "tl.exp2(-gate)"),
    ("rope", fused, "_rope_and_store_kv", "low * cosine - high", "low * cosine + high"),
    ("rope", fused, "_rope_and_store_kv", "HEADS, 0, 2 * HALF", "HEADS, 2 * HALF, 0"),
    ("the KV cache", fused, "_rope_and_store_kv", "cached, turned_low", "cached, low"),
    ("attention in decode", attention, "_paged_attention", "total * rescale +", "total +"),
    ("attention in decode", attention, "_merge_partials", "+= weights[:, None] *", "+="),
    ("attention in prefill", attention, "_paged_attention", "first_position +", "end - 1 + 0 *"),
    ("sampling", sampling, "_process_logits", "score / repetition", "score"),
    ("sampling", sampling, "_process_logits", "tl.where(times > 0", "tl.where(times < 0"),
    ("sampling", sampling, "_process_logits", "score - times *", "score -"),
    ("sampling", sampling, "_process_logits", "0.0) + bias", "0.0) - bias"),
    ("sampling", sampling, "_process_logits", "HAS_MASK) != 0", "HAS_MASK) > 1"),
    ("sampling", sampling, "_pick", "highest) / temperature", "highest)"),
    ("sampling", sampling, "_pick", "if top_k > 0", "if top_k < 0"),
    ("sampling", sampling, "_pick", "if top_p < 1", "if top_p < 0"),
    ("sampling", sampling, "_pick", "MIN_P) > floor", "MIN_P) < 0"),
    ("sampling", sampling, "_pick", "bits >> 40", "bits >> 41"),
    ("logprobs", readouts, "_read_logprobs", "Logprobs(chosen,", "Logprobs(chosen / 2,"),
]  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault[3])
def test_a_broken_kernel_is_named(stand_in, miscompile, fault):
    kernel, *change = fault
    miscompile(*change)
    with pytest.raises(PacelineError, match=f"the kernel for {kernel} disagrees with PyTorch"):
        check_kernels(llama_shape(2, 1, 16, model_type="qwen3"), stand_in, torch.bfloat16)


def test_a_launch_with_a_wrong_kernel_stops_with_one_line(launch, miscompile):
    miscompile(*FAULTS[1][1:])
    with pytest.raises(PacelineError, match=r"^on the stand-in, .* wrong; give --device cpu$"):
        launch()


def test_so_does_one_with_a_kernel_that_does_not_compile(launch, miscompile):
    miscompile(fused, "_silu_and_mul", "tl.exp(-gate)", "tl.unknown(-gate)")
    with pytest.raises(PacelineError, match=r"^the kernels do not run .*; give --device cpu$"):
        launch()
