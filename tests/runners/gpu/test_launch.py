"""Choosing the device, sizing the cache and calibrating."""

import logging
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import typer
from typer.testing import CliRunner

from paceline import simulate
from paceline.capacity.calibration import steps as calibration
from paceline.cluster.ray.shares import prepare_locally
from paceline.engine.launch import launch, summary
from paceline.engine.sizing import open_fitted, size_check
from paceline.errors import PacelineError
from paceline.models import load_model
from paceline.runners import choose_device, open_gpu_runner
from paceline.runners.gpu import choice, readouts
from paceline.runners.gpu.decoder import Decoder
from paceline.runners.gpu.support import gpu_context_tokens
from paceline.settings import Settings
from tests.models.shapes import llama_shape
from tests.models.tiny_families import FAMILIES, SIZES

MIB = 2**20
TOKEN_BYTES = 2 * 2 * 2 * 16 * 2
FEW = {"device": "cuda", "max_num_seqs": 2, "max_num_batched_tokens": 3}


@pytest.fixture
def machine(monkeypatch):
    """One with a GPU that works, until the test breaks something."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(choice, "_DRIVER_FILES", [__file__])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    return monkeypatch


def test_auto_takes_a_gpu_unless_told_otherwise(machine):
    assert [choose_device(Settings(device=name)) for name in ("auto", "cuda", "cpu")] == [
        *("cuda", "cuda", "cpu")
    ]
    assert choose_device(Settings(quantization="int8")) == "cpu"
    with pytest.raises(PacelineError, match="--quantization int8 is for the CPU"):
        choose_device(Settings(device="cuda", quantization="int8"))
    machine.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(Settings()) == "cpu"


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ((choice, "_DRIVER_FILES", []), "no NVIDIA GPU is visible"),
        ((choice, "find_spec", lambda name: None), 'pip install ".[gpu]"'),
        ((torch.version, "cuda", None), "built without CUDA"),
        ((torch.cuda, "is_available", lambda: False), "update the NVIDIA driver"),
        ((torch.cuda, "get_device_capability", lambda: (7, 5)), "Tesla T4 has no bfloat16"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_one_line(machine, caplog, fault, advice):
    machine.setattr(*fault)
    with pytest.raises(PacelineError) as caught:
        choose_device(Settings(device="cuda"))
    assert advice in str(caught.value)
    assert "\n" not in str(caught.value)
    with caplog.at_level(logging.INFO, "paceline"):
        assert choose_device(Settings()) == "cpu"
    assert (advice in caplog.text) == ("visible" not in advice)


PLAIN = llama_shape(2, 1, 16)


@pytest.mark.parametrize(
    ("model", "block"),
    [
        (llama_shape(2, 1, 16, model_type="granitemoe"), "experts"),
        (llama_shape(2, 1, 16, model_type="phi3", partial_rotary_factor=0.5), "rope on part of a"),
        (llama_shape(1, 1, 512), "heads of more than 256 values"),
        (llama_shape(65, 1, 16), "groups of more than 64 heads"),
        (replace(PLAIN, layers=PLAIN.layers + llama_shape(2, 1, 32).layers), "layers with differ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_block_that_the_gpu_lacks_is_named(machine, model, block):
    assert choose_device(Settings(), PLAIN) == "cuda"
    assert choose_device(Settings(), model) == "cpu"
    with pytest.raises(PacelineError, match=f"this model has {block}.*give --device cpu"):
        choose_device(Settings(device="cuda"), model)


@pytest.mark.parametrize(
    ("family", "blocks"),
    [
        ("qwen3_5", ["the gated delta rule", "gated attention", "norms that add 1"]),
        ("gemma3", ["an activation other than SiLU", "norms after a block", "norms that add 1"]),
        ("gemma4_e", ["per-layer embeddings", "reuse keys and values", "capped logits"]),
        ("gemma4_unified", ["keys that serve as values", "norms on values", "a scale on each"]),
        ("gpt_oss", ["attention sinks", "a bias on attention's output", "experts"]),
        ("lfm2", ["short convolutions"]),
        ("ministral3", ["queries that grow with their position"]),
    ],
)
def test_so_is_each_one_that_a_family_needs(machine, tiny_model, family, blocks):
    model = load_model(tiny_model(**SIZES | FAMILIES[family])).description
    assert choose_device(Settings(), model) == "cpu"
    with pytest.raises(PacelineError) as caught:
        choose_device(Settings(device="cuda"), model)
    assert [block for block in blocks if block not in str(caught.value)] == []


def test_a_sliding_model_runs_on_the_gpu_as_far_as_its_window(machine):
    sliding = llama_shape(2, 1, 16, model_type="mistral", num_key_value_heads=1, sliding_window=99)
    assert choose_device(Settings(), sliding) == "cuda"
    assert (gpu_context_tokens(sliding), gpu_context_tokens(PLAIN)) == (99, PLAIN.context_tokens)


def test_auto_runs_experts_on_the_cpu_and_says_so(machine, tiny_model, caplog):
    model = load_model(tiny_model(**SIZES, **FAMILIES["granitemoe"]))
    with caplog.at_level(logging.INFO, "paceline"):
        config, runner = open_fitted(model, Settings())
    assert (config.device, config.quantization, runner.device) == ("cpu", "int8", "cpu")
    assert "Running on the CPU: this model has experts, which the GPU runner lacks" in caplog.text
    assert prepare_locally(model.name, Settings(replicas=2)).device == "cpu"
    with pytest.raises(PacelineError, match="this model has experts"):
        open_gpu_runner(model, Settings(**FEW).resolved())


def test_the_check_before_a_download_asks_the_device_that_would_run_the_model(machine, stand_in):
    machine.setattr("paceline.runners.gpu.runner.Device", lambda: stand_in)
    stand_in.free = 1000
    with pytest.raises(PacelineError, match=r"the stand-in has 0\.0 GiB free"):
        size_check(Settings())(PLAIN)
    size_check(Settings(device="cpu"))(PLAIN)


def test_weights_that_change_on_their_way_to_the_gpu_are_refused(
    tiny_model, tmp_path, stand_in, monkeypatch
):
    monkeypatch.setattr("paceline.runners.gpu.runner.Device", lambda: stand_in)
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    model = load_model(folder)
    shutil.copyfile(tiny_model(seed=1) / "model.safetensors", folder / "model.safetensors")
    with pytest.raises(PacelineError, match="changed while it was being loaded"):
        open_gpu_runner(model, Settings(**FEW).resolved())


def test_without_a_gpu_nothing_imports_torch(tiny_model):
    program = (
        "import sys, paceline, paceline.cli.main, paceline.server.process;"
        "paceline.LLM(sys.argv[1]).close(); print({'torch', 'triton'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tiny_model()], text=True)
    assert printed == "set()\n"


def test_defaults_suit_the_device():
    def limits(**given):
        settings = Settings(device="cuda", **given).resolved()
        return settings.max_num_seqs, settings.max_num_batched_tokens

    assert limits() == (256, 3072)
    assert limits(preset="offline", max_num_seqs=7) == (7, 8192)


@pytest.fixture
def idle(stand_in, launch_on, monkeypatch):
    """A stand-in that skips the kernels, and lists the tokens of each pass through the model."""
    stand_in.passes = []

    def forward(decoder, inputs, cache):
        stand_in.passes.append(len(inputs.tokens))
        return decoder.weights.output.new_zeros(len(inputs.tokens), 64)

    monkeypatch.setattr(Decoder, "forward", forward)
    monkeypatch.setattr(readouts, "sample", lambda logits, records: records.new_zeros(len(logits)))
    launch_on(stand_in, torch.bfloat16)
    return stand_in


def test_the_cache_takes_most_of_what_the_largest_step_leaves(tiny_model, idle):
    idle.free_bytes = lambda: 256 * MIB + 1000 * TOKEN_BYTES if 3072 in idle.passes else 2**40
    engine = launch(tiny_model(), Settings(device="cuda"))
    lines = " ".join(summary(engine))
    engine.close()
    assert (engine.config.kv_cache_tokens, engine.max_model_len) == (896, 896)
    assert engine.config.quantization == "none"
    assert "on the GPU (stand-in) in bfloat16. The batch has 256 seats" in lines


@pytest.mark.parametrize(
    ("free_bytes", "given", "message"),
    [
        (1000, {}, "weights take 0.0 GiB, and the stand-in has 0.0 GiB free; use a smaller model"),
        (256 * MIB, {}, "leave 256 MiB of the GPU's memory, too little for a cache"),
        (257 * MIB, {"kv_cache_tokens": 5000}, "of the GPU's memory; give at most 4096"),
    ],
)
def test_too_little_memory_gets_one_line(tiny_model, idle, free_bytes, given, message):
    idle.free = free_bytes
    with pytest.raises(PacelineError, match=message):
        open_fitted(load_model(tiny_model()), Settings(**FEW, **given))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_step_that_does_not_fit_gets_one_line(tiny_model, idle, monkeypatch, error):
    def run_out(*_, **__):
        raise error

    monkeypatch.setattr(Decoder, "forward", run_out)
    with pytest.raises(PacelineError, match="a step of 3 tokens; lower --max-num-batched-tokens"):
        open_fitted(load_model(tiny_model()), Settings(**FEW))


def test_calibrate_writes_a_profile_with_which_simulation_has_a_gpus_limits(
    tiny_model, idle, tmp_path, monkeypatch
):
    from paceline.cli.calibrate import calibrate

    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "_MOST_STEPS", 40)
    app = typer.Typer()
    app.command()(calibrate)
    profile, workload = tmp_path / "profile.json", tmp_path / "workload.csv"
    arguments = [str(tiny_model()), "--device", "cuda", "--ctx", "256", "-o", str(profile)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "(bfloat16, stand-in)" in result.output
    workload.write_text("arrival,prompt_tokens,output_tokens\n" + "0,4,50\n" * 300)
    assert simulate(workload, cost=profile, policy="continuous").summary.peak_running == 256
