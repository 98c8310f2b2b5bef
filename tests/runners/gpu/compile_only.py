"""Runs the runner with its kernels compiled for a GPU but not launched, and prints what happened.

    python -m tests.runners.gpu.compile_only MODEL_FOLDER COMPUTE_CAPABILITY

It is a process of its own because the interpreter must be off. Tensors live on PyTorch's meta
device, which, like a GPU, neither mixes with the host's tensors nor lets the host read its own.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from paceline.models import load_model
from paceline.records import Draw, Row, Step
from paceline.runners.gpu.runner import GpuRunner
from paceline.runners.gpu.selfcheck import Comparisons
from paceline.settings import Settings
from tests.runners.gpu.stand_in import StandIn


class Meta(StandIn):
    def __init__(self):
        super().__init__(processors=132)
        self.place = torch.device("meta")

    def download(self, tensor):
        assert tensor.is_meta
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def capture(self, works):
        return [(lambda: None, work()) for work in works]


def compile_in_place_of_launching(capability):
    """Returns the compiled kernels, a set that grows."""
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    kernels, run = set(), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        assert all(arg.is_meta for arg in args if isinstance(arg, torch.Tensor))
        kernels.add(run(kernel, *args, warmup=True, **kwargs))

    triton.JITFunction.run = compile_only
    return kernels


def launch_and_serve(model, kernels):
    """Returns how many kernels the launch compiled."""
    limits = Settings(max_num_seqs=4, max_num_batched_tokens=4, max_model_len=64)
    runner = GpuRunner(model, limits.resolved(), Meta())
    for _ in Comparisons(model.description, Meta(), torch.bfloat16).all():
        pass
    checked = len(kernels)
    runner.free_bytes()
    assert len(kernels) == checked, "the check at launch leaves out a kernel that steps use"
    at_launch = len(kernels)
    draw = Draw(temperature=1.0, logprobs=2, labels=(1, 2), logit_bias={3: 1.0})
    for counts in ([1], [1] * 3, [1] * 7, [2, 1], [16], [17, 1, 3]):
        rows = [Row(i, [1] * 40, 40, 9, n, [0, 0], draw, None, 1) for i, n in enumerate(counts)]
        runner.run(Step(rows, copies=[(0, 0)]))
    return at_launch


if __name__ == "__main__":
    compiled = compile_in_place_of_launching(int(sys.argv[2]))
    at_launch = launch_and_serve(load_model(sys.argv[1]), compiled)
    described = [
        {
            "name": kernel.name,
            "shared_bytes": kernel.metadata.shared,
            "binary_bytes": len(kernel.asm["cubin"]),
            "tensor_cores": "mma" in kernel.asm["ptx"],
        }
        for kernel in compiled
    ]
    print(json.dumps({"at_launch": at_launch, "kernels": described}))
