"""Weights that are stored transposed, interleaved, in FP8 or in MXFP4."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from paceline.errors import PacelineError
from paceline.models.weights.layouts import as_ordinary, transposed
from paceline.models.weights.safetensors import read_tensors


@pytest.fixture
def saved(tmp_path):
    def save(tensors, **quantization):
        save_file(tensors, tmp_path / "weights")
        stored = read_tensors(tmp_path / "weights")
        return as_ordinary(stored, {"quantization_config": quantization})

    torch.manual_seed(0)
    return save


@pytest.mark.parametrize("rows", [range(70, 140, 2), range(1, 210, 2), range(0, 210, 50)], ids=str)
@pytest.mark.parametrize("swapped", [False, True])
def test_rows_with_a_step(saved, rows, swapped):
    values = torch.randn(3, 70, 300).bfloat16()
    tensor = saved({"w": values.mT.contiguous() if swapped else values})["w"]
    part = (transposed("w", tensor) if swapped else tensor).part(rows)
    expected = values.flatten(0, 1)[list(rows)]
    np.testing.assert_array_equal(part.read(), expected.float())
    np.testing.assert_array_equal(part.stored_rows(slice(1, 4)), expected[1:4].view(torch.uint8))


def test_part_of_a_vector(saved):
    assert saved({"w": torch.arange(7.0)})["w"].part(range(1, 7, 2)).read().tolist() == [1, 3, 5]


BLOCKS = {"config_groups": {"group_0": {"weights": {"block_structure": [16, 32]}}}}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize(
    ("suffix", "grid", "block", "quantization"),
    [
        ("_scale_inv", (), (24, 48), {}),
        ("_scale", (1,), (24, 48), {}),
        ("_scale", (24, 1), (1, 48), {}),
        ("_scale_inv", (3, 6), (8, 8), {}),
        ("_scale_inv", (2, 2), (16, 32), {"weight_block_size": [16, 32]}),
        ("_scale", (2, 2), (16, 32), BLOCKS),
    ],
)
def test_fp8(saved, dtype, suffix, grid, block, quantization):
    codes = (torch.arange(24 * 48) % 256).to(torch.uint8).view(dtype).reshape(24, 48)
    scales = torch.rand(grid)
    stored = {"a.weight": codes, f"a.weight{suffix}": scales, "a.input_scale": torch.ones(())}
    ((name, tensor),) = saved(stored, **quantization).items()
    expected = codes.float() * torch.kron(torch.atleast_2d(scales), torch.ones(block))[:24, :48]
    assert name == "a.weight"
    np.testing.assert_array_equal(tensor.read(), expected)
    np.testing.assert_array_equal(tensor.read(slice(15, 18)), expected[15:18])


def test_fp8_experts_have_scales_of_their_own(saved):
    codes, scales = torch.randn(3, 8, 4).to(torch.float8_e4m3fn), torch.rand(3, 2, 1)
    tensor = saved({"w": codes, "w_scale_inv": scales})["w"]
    expected = codes.float() * scales.repeat_interleave(4, dim=1)
    np.testing.assert_array_equal(tensor.part(range(8, 16)).read(), expected[1])
    with pytest.raises(PacelineError, match=r"its scales \(F32, \[3, 3, 1\]\) do not fit"):
        saved({"w": codes, "w_scale_inv": torch.rand(3, 3, 1)})


def test_mxfp4(saved):
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, 10, 2), dtype=torch.uint8)
    (tensor,) = saved({"w_blocks": blocks, "w_scales": scales}).values()
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert (tensor.dtype, tensor.shape) == ("MXFP4", (3, 10, 64))
    np.testing.assert_array_equal(tensor.read(), expected)
    stored = tensor.part(range(11, 20, 2)).stored_rows()
    decoded = gguf.dequantize(stored, gguf.GGMLQuantizationType.MXFP4)
    np.testing.assert_array_equal(decoded, expected[1, 1::2])
