"""ggml's quantized types, against the `gguf` package's reading of the same random bytes."""

from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from paceline import _native
from paceline.errors import PacelineError
from paceline.models import Tensor
from paceline.models.weights.tensors import Storage
from paceline.runners.cpu.formats import EXACT_TYPES, matrix_formats
from paceline.runners.cpu.matrices import Matrix

TYPES = sorted(EXACT_TYPES)
FASTEST = _native.instruction_sets()[0]
# Where a block has its float16 scales.
HALVES = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "Q3_K": [108], "MXFP4": []}
everywhere = pytest.mark.parametrize("instruction_set", _native.instruction_sets())


@dataclass
class InMemory(Storage):
    dtype: str
    rows: np.ndarray
    path = Path("weights.gguf")

    def fetch(self, rows):
        return self.rows[rows]


def random_tensor(dtype, outputs, columns=None, fill=None, seed=0):
    """Every bit is random, so every code and scale occurs. The last superblock is cut short."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    columns = columns or (512 if weights == 256 else 352)
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (outputs, columns // weights, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for at in HALVES.get(dtype, [0]):
        scales = rng.uniform(-1, 1, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    if dtype == "MXFP4":
        blocks[..., 0] = rng.integers(124, 130, blocks.shape[:2])
    return Tensor(InMemory(dtype, blocks.reshape(outputs, -1)), (outputs, columns))


def packed(*parts, alternate=False):
    matrix = Matrix(parts, matrix_formats([part.dtype for part in parts], "int8"), alternate)
    matrix.place(np.zeros(matrix.size, np.uint8))
    for fill in matrix.fillers(matrix.stored):
        fill()
    return matrix


def product(matrix, rows, instruction_set=FASTEST):
    rows = np.pad(rows, ((0, 0), (0, matrix.inputs - rows.shape[1]))).astype(np.float32)
    result = np.empty((len(rows), matrix.panels * 16), np.float32)
    _native.multiply(matrix, rows, result, instruction_set)
    return result


def whole_rows(count, columns):
    """Activations that 8 bits hold exactly, so that only the weights can be wrong."""
    rows = np.random.default_rng(1).integers(-55, 56, (count, columns))
    rows[:, ::32] = 127
    return rows


def assert_exact(result, rows, weights):
    error = result[:, : len(weights)] - rows @ weights.T.astype(np.float64)
    assert (abs(error) <= 2e-6 * abs(rows).sum(1, keepdims=True) * abs(weights).max()).all()


@everywhere
@pytest.mark.parametrize("dtype", TYPES)
def test_weights_keep_their_values_for_any_number_of_rows(dtype, instruction_set):
    tensor = random_tensor(dtype, 21)
    matrix, rows = packed(tensor), whole_rows(117, tensor.shape[1])
    whole = product(matrix, rows, instruction_set)
    assert_exact(whole, rows, tensor.read())
    assert not whole[:, 21:].any()
    for count in range(1, 20):
        assert (product(matrix, rows[-count:], instruction_set) == whole[-count:]).all()


@everywhere
@pytest.mark.parametrize("dtype", TYPES)
def test_the_largest_codes_do_not_overflow(dtype, instruction_set):
    for fill in (0x00, 0x77, 0x7F, 0x80, 0xFF):
        tensor = random_tensor(dtype, 16, fill=fill)
        rows = np.outer([1, -1] * 9, np.ones(tensor.shape[1]))
        rows[2:] *= np.random.default_rng(3).uniform(0.9, 1, rows[2:].shape)
        error = product(packed(tensor), rows, instruction_set) - rows @ tensor.read().T
        assert (abs(error) <= 0.01 * abs(tensor.read()).sum(1) + 1e-3).all()


def test_an_outlier_costs_only_its_own_block_precision():
    tensor = random_tensor("Q4_K", 16)
    rows = np.random.default_rng(2).normal(size=(4, 512))
    outlier = np.zeros_like(rows)
    rows[:, :32], outlier[:, 5] = 0, 1000
    error = product(packed(tensor), rows + outlier) - (rows + outlier) @ tensor.read().T
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(rows @ tensor.read().T)


@pytest.mark.parametrize("alternate", [False, True])
def test_a_fused_matrix_keeps_each_part_in_its_own_type(alternate):
    parts = [random_tensor(dtype, 32, 256) for dtype in ("Q4_K", "Q6_K", "Q8_0")]
    weights = np.stack([part.read().reshape(2, 16, 256) for part in parts], axis=int(alternate))
    matrix, rows = packed(*parts, alternate=alternate), whole_rows(3, 256)
    assert_exact(product(matrix, rows), rows, weights.reshape(-1, 256))
    assert matrix.size == sum(part.storage.rows.size for part in parts)


def test_a_part_of_another_type_leaves_its_neighbours_exact():
    exact, other = random_tensor("Q4_K", 16), random_tensor("Q3_K", 16)
    rows = whole_rows(3, 512)
    result, expected = product(packed(exact, other), rows), rows @ other.read().T
    assert_exact(result, rows, exact.read())
    assert np.linalg.norm(result[:, 16:] - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_matrix_is_about_the_size_of_its_file(dtype):
    tensor = random_tensor(dtype, 16, 1024)
    assert packed(tensor).size <= 1.02 * tensor.storage.rows.size


@pytest.mark.parametrize("dtype", [*TYPES, "Q3_K"])
def test_a_scale_that_is_not_a_number_is_refused(dtype):
    tensor = random_tensor(dtype, 16, 256)
    damaged = tensor.storage.rows.copy()
    damaged[7] = 0xFF
    with pytest.raises(PacelineError, match="NaN or infinite"):
        packed(random_tensor("Q4_K", 16, 256), replace(tensor, storage=InMemory(dtype, damaged)))


def test_a_panel_must_lie_in_its_matrix():
    matrix = packed(random_tensor("Q4_K", 16), random_tensor("Q6_K", 16))
    matrix.places[1, 0] += 64
    with pytest.raises(ValueError, match="outside its matrix"):
        product(matrix, whole_rows(1, 512))
